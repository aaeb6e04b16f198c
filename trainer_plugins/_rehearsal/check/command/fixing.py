"""Implements `check --fix`: it tries the safe edits in another run, and writes the proven ones."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.finding import Finding, short_path
from trainer_plugins._core.frames import package_of

from . import proof, source_files
from .verdict import Verdict

_MAX_TRIALS = 8  # an edit can fail, or uncover another finding
_UNREPEATABLE = (
    "the job's numbers differ from run to run, so only edits on the faulty lines are made, which "
    "do what the repairs did. Seed all its generators for more"
)
Say = Callable[[str], None]


@dataclasses.dataclass
class Change:
    """New contents for some files, and the findings that they are to end."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    old: dict[Path, bytes] = dataclasses.field(default_factory=dict)
    new: dict[Path, bytes] = dataclasses.field(default_factory=dict)

    def patch(self) -> bytes:
        files = ((short_path(str(path)), self.old[path], new) for path, new in self.new.items())
        return b"".join(source_files.patch(*file) for file in files)


def plan_change(
    findings: list[Finding], since: float, say: Say, known: dict[Path, bytes] | None = None
) -> Change:
    """`since` is when the check began. `known` has the content of each file that we wrote."""
    change, old = Change(), dict(known or {})
    by_line: dict[tuple[str, int], list[Edit]] = defaultdict(list)
    chosen: dict[Path, list[tuple[Finding, Edit]]] = defaultdict(list)
    for finding in findings:
        for edit in finding.edits:  # of two that overlap, the second waits for the next run
            lines = [by_line[edit.file, line] for line in range(edit.line, edit.end_line + 1)]
            if edit.safe and not any(source_files.overlap(edit, e) for on in lines for e in on):
                chosen[source_files.path_of(edit)].append((finding, edit))
                for edits in lines:
                    edits.append(edit)
    taken = set()
    for path, pairs in chosen.items():
        try:
            content = old[path] if path in old else _content(path, since)
        except (OSError, ValueError) as error:
            say(f"{short_path(str(path))} is not changed: {error}")
            continue
        if pairs := _fitting(path, content, pairs, say):
            change.old[path] = content
            change.new[path] = source_files.edited(path, content, [edit for _, edit in pairs])
            taken |= {id(finding) for finding, _ in pairs}
    change.findings = [finding for finding in findings if id(finding) in taken]
    return change


def _fitting(
    path: Path, content: bytes, pairs: list[tuple[Finding, Edit]], say: Say
) -> list[tuple[Finding, Edit]]:
    """Returns the edits with which the file still compiles. It searches by halves, for speed."""
    try:
        source_files.edited(path, content, [edit for _, edit in pairs])
    except (ValueError, SyntaxError) as error:
        if len(pairs) == 1:
            say(f"not changed: {pairs[0][0]._place}: {error}")
            return []
        halves = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        return [pair for half in halves for pair in _fitting(path, content, half, say)]
    return pairs


def _content(path: Path, since: float) -> bytes:
    if package_of(str(path)) is not None:
        raise ValueError("it is in an installed package")
    if not os.access(path, os.W_OK):
        raise ValueError("the file is read-only")
    content = path.read_bytes()
    if path.stat().st_ctime >= since:
        raise ValueError("the file has changed since the check began")
    return content


def fix(run: Callable[[dict[Path, bytes]], Verdict], say: Say) -> Verdict:
    """`run` checks the job with those contents. Returns the verdict on the files as left."""
    said: list[str] = []
    failed: set[Edit] = set()
    written: dict[Path, bytes] = {}
    since, verdict = time.time(), run({})
    control: Verdict | None = None  # a second run of the same files
    for _ in range(_MAX_TRIALS):
        findings = [f for old in verdict.report.findings if (f := _without(old, failed))]
        change = plan_change(findings, since, said.append, written)
        if verdict.is_interrupted or not change.findings:
            break
        say(f"checking again, with {len(change.findings)} of the findings edited")
        if (trial := run(written | change.new)).is_interrupted:
            verdict = dataclasses.replace(verdict, failure=trial.failure)
            break
        wrong, reason = proof.not_ended(change.findings, verdict, trial), "did not end the finding"
        if not wrong and (wrong := proof.with_other_numbers(change.findings, verdict, trial)):
            say("checking whether the job gives the same numbers twice")
            control, reason = control or run(written), "changed the numbers"
            if proof.with_other_numbers(change.findings, verdict, control):
                said.append(_UNREPEATABLE)
                wrong = list(filter(proof.edits_elsewhere, change.findings))
                reason = "could not be proved"
        undone = [edit for f in wrong for edit in proof.edits_elsewhere(f) or f.edits]
        said += [f"undone, since it {reason}: {_shown(edit)}" for edit in undone]
        failed.update(undone)
        if wrong:
            continue
        if not _write(change, said.append):
            break
        said += [f"changed {_shown(edit)}" for f in change.findings for edit in f.edits]
        verdict, control, written = trial, None, written | change.new
    for line in dict.fromkeys(said):
        say(line)
    return verdict


def _without(finding: Finding, failed: set[Edit]) -> Finding | None:
    """Returns the finding with the fallback of each failed edit, or None if one has no fallback."""
    edits = [edit.fallback if edit in failed else edit for edit in finding.edits]
    is_left = edits and all(edit and edit not in failed for edit in edits)
    return dataclasses.replace(finding, edits=list(filter(None, edits))) if is_left else None


def _shown(edit: Edit) -> str:
    return f"{short_path(edit.file)}:{edit.line}: {' '.join(edit.replacement.split())}"


def _write(change: Change, say: Say) -> bool:
    """Whether all files were written."""
    for path, content in change.new.items():
        try:
            source_files.replace_content(path, change.old[path], content)
        except OSError as error:
            say(f"{short_path(str(path))} is left alone: {error}")
            return False
    return True
