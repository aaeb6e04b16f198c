"""Tells which edits a trial run has not borne out."""

from collections.abc import Collection

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.finding import Finding

from ..messages import LOSSES, Line, Numbers
from .verdict import Verdict

_TOLERANCE = 1e-4  # of the sum of a result's magnitudes


def not_ended(edited: list[Finding], before: Verdict, after: Verdict) -> list[Finding]:
    """Returns the edited findings that are still there. Edits keep line numbers, and so keys."""
    endings = [f and (f.cause, f.status, f.lines[-1:]) for f in (before.failure, after.failure)]
    if after.failure and endings[0] != endings[1]:  # the run may not have reached their lines
        lines = after.failure.lines
        blamed = [f for f in edited if any((e.file, e.line) in lines for e in f.edits)]
        return blamed or _suspects(edited)
    counts = {finding._key: finding.count for finding in after.report.findings}
    return [finding for finding in edited if counts.get(finding._key, 0) >= finding.count]


def with_other_numbers(edited: list[Finding], before: Verdict, after: Verdict) -> list[Finding]:
    """Returns the findings of the line where the two runs' numbers first differ."""
    lines = {line for finding in edited for line in _lines_of(finding)}
    if (first := _first_difference(before.numbers, after.numbers, {LOSSES, *lines})) is None:
        return []
    there = [finding for finding in edited if first in _lines_of(finding)]
    return there if any(map(edits_elsewhere, there)) else _suspects(edited, there)


def _suspects(edited: list[Finding], likeliest: Collection[Finding] = ()) -> list[Finding]:
    """An edit on the faulty line does what the repair did, so the others are suspected first."""
    return list(filter(edits_elsewhere, edited)) or list(likeliest) or edited


def edits_elsewhere(finding: Finding) -> list[Edit]:
    """Returns the finding's edits that are not on its faulty line."""
    file, line = finding._users_line
    return [e for e in finding.edits if e.fallback or e.file != file or e.end_line < line]


def _lines_of(finding: Finding) -> set[Line]:
    return {finding._users_line, *((edit.file, edit.line) for edit in finding.edits)}


def _first_difference(before: Numbers, after: Numbers, lines: Collection[Line]) -> Line | None:
    differences = [
        (old.moment, key[0])
        for key, samples in before.samples.items()
        if key[0] in lines
        for old, new in zip(samples, after.samples.get(key, ()), strict=False)
        if max(abs(old.total - new.total), abs(old.size - new.size)) > _TOLERANCE * old.size
    ]
    return min(differences)[1] if differences else None
