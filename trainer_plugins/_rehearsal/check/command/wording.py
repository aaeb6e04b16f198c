"""Puts a verdict into words, and into its stored form."""

import dataclasses
from pathlib import Path

from trainer_plugins._core.findings.finding import Kind, counted, listed
from trainer_plugins._core.notes import Note

from ..messages import SOME_ITEMS, Branches, Coverage
from .verdict import Status, Verdict

_MAX_BRANCHES = 12  # in the note. The stored report has them all.


def conclusion(verdict: Verdict) -> str:
    """A job may train in a way that we do not follow, and a clean verdict must then say so."""
    ran, words = verdict.coverage, _outcome(verdict)
    if verdict.status is not Status.CLEAN or not ran.trained:
        return words
    unseen = (
        not ran.steps and "no step was counted",
        not ran.rows and "no DataLoader's row was seen",
    )
    return _joined("; but ", (words, _joined(", and ", unseen)))


def _outcome(verdict: Verdict) -> str:
    findings, failure = verdict.report.findings, verdict.failure
    found = counted(len(findings), "fault")
    if all(Kind(finding.kind).is_a_mismatch for finding in findings):
        found = counted(len(findings), "device mismatch", "es")
    if failure is None:
        words = f"{found} found" if findings else "no device mismatches found, and no other fault"
        if not (verdict.memory and verdict.memory.fits):
            return words
        limit = " for the rows that were seen" if verdict.memory.has_unseen_rows else ""
        return f"{words}; it fits{limit}"
    if verdict.status is Status.FOUND:
        return f"{found} found; {failure.message}"
    if verdict.doubt:
        return failure.message
    earlier = f" ({found} found before that)" if findings else ""
    return f"could not check: {failure.message}{earlier}"


def coverage(verdict: Verdict) -> str:
    ran = verdict.coverage
    steps = counted(ran.steps, "step")
    if ran.planned_steps >= ran.steps > 0:
        steps = f"{ran.steps:,} of {ran.planned_steps:,} steps"
    if ran.later_steps:
        steps += f" and {ran.later_steps:,} later"
    facts = (
        steps,
        bool(ran.rows) and _rows(ran),
        counted(ran.ranks, "rank"),
        ran.shrunk and ("shrunk to few layers" if ran.is_shallow else "shrunk"),
        "evaluated" if ran.evaluated else "not evaluated",
        "resumed" if ran.resumed else "not resumed",
    )
    names = _branches_not_run(verdict)
    loops = [Branches.place_of(name) for name in names if name.startswith(SOME_ITEMS)]
    places = dict.fromkeys(Branches.place_of(n) for n in names if not n.startswith(SOME_ITEMS))
    parts = (
        _joined(", ", facts),
        bool(loops) and f"some items never ran in the loop at {listed(loops)}",
        bool(places) and f"a branch never ran at {listed(places)}",
        ran.stopped and "nothing after the endless loop",
        "memory at full size" if verdict.memory else "memory not checked",
        bool(verdict.stand_ins) and f"{', '.join(verdict.stand_ins)} stood in",
        bool(verdict.not_installed)
        and f"not installed here, and needed on the GPU: {', '.join(verdict.not_installed)}",
    )
    flags = (
        (ran.is_short or ran.stopped) and "--steps N",
        ran.has_unseen_rows and "--rows all",
        ran.saved and not (ran.resumed or ran.relaunched) and "--resume",
        ran.ranks == 1 and "--ranks 2",
        ran.shrunk and not verdict.memory and "no --shrink",
    )
    more = not verdict.failure and _joined(", ", flags)
    return _joined(". For more: ", (_joined("; ", parts), more))


def _branches_not_run(verdict: Verdict) -> list[str]:
    """Those of the loop itself come first. A model's are deeper, and mostly wait for a setting."""

    def place(name: str) -> tuple[int, str, int, str]:
        file, _, line = Branches.place_of(name).rpartition(":")
        return verdict.branches.reached[name], file, int(line), name

    return sorted(verdict.branches.not_taken, key=place)


def _rows(ran: Coverage) -> str:
    if ran.total_rows:
        return f"{ran.rows:,} of {ran.total_rows:,} rows"
    return f"{ran.rows:,} rows of an unknown number"


def _joined(separator: str, parts: tuple[str | bool, ...]) -> str:
    return separator.join(part for part in parts if isinstance(part, str) and part)


def notes(verdict: Verdict, *, with_details: bool) -> list[str]:
    """Without the details, these are the notes that the user can act on."""
    all_notes = [*verdict.notes, *verdict.effects.notes()]
    if branches := _branches_not_run(verdict):
        all_notes.append(Note(f"not reached: {listed(branches, _MAX_BRANCHES)}", is_a_detail=True))
    return [note.message for note in all_notes if with_details or not note.is_a_detail]


def save(verdict: Verdict, path: Path) -> None:
    covered = dataclasses.asdict(verdict.coverage) | {
        "branches_not_run": _branches_not_run(verdict),
        "stand_ins": verdict.stand_ins,
        "not_installed": verdict.not_installed,
        "diverted": verdict.effects.discarded,
        "guard": verdict.effects.guard and verdict.effects.guard.name.lower(),
        "withheld": [withheld.what for withheld in verdict.effects.withheld],
        "summary": coverage(verdict),
    }
    for private in ("trained", "rows_being_read", "is_shallow", "is_uneven", "is_apart"):
        del covered[private]
    verdict.report._save(
        path,
        status=verdict.status.name.lower(),
        reason=verdict.failure and verdict.failure.message,
        cause=verdict.failure and verdict.failure.cause.name.lower(),
        coverage=covered,
        notes=notes(verdict, with_details=True),
        **{"memory": verdict.memory.as_json()} if verdict.memory else {},
    )
