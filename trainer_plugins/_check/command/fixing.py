"""`check --fix`: applies the safe edits, and keeps those that another run proves."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ..._base.frames import package_of
from ..._findings.edit import Edit
from ..._findings.finding import Finding, short_path
from . import source_files
from .verdict import Verdict

_MOST_ROUNDS = 4  # an edit can uncover another finding
Say = Callable[[str], None]


@dataclasses.dataclass
class Change:
    """New contents for some files, and the findings that they are to end."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    old: dict[Path, bytes] = dataclasses.field(default_factory=dict)
    new: dict[Path, bytes] = dataclasses.field(default_factory=dict)

    def patch(self) -> bytes:
        parts = (
            source_files.patch(short_path(str(p)), self.old[p], new) for p, new in self.new.items()
        )
        return b"".join(parts)


def plan_change(
    findings: list[Finding], since: float, say: Say, old: dict[Path, bytes] | None = None
) -> Change:
    """`since` is when the run began that saw the files. `old` is their content then, if known."""
    change = Change(old=dict(old or {}))
    chosen: dict[Path, list[Edit]] = defaultdict(list)
    for finding in findings:
        edits: list[Edit] = []
        for edit in finding.edits:  # of two that overlap, the second waits for the next run
            others = (*chosen[source_files.path_of(edit)], *edits)
            if edit.safe and not any(source_files.overlap(edit, other) for other in others):
                edits.append(edit)
        contents = {}
        try:
            for path in {source_files.path_of(edit) for edit in edits}:
                if path not in change.old:
                    change.old[path] = _content(path, since)
                own = [edit for edit in edits if source_files.path_of(edit) == path]
                contents[path] = (
                    source_files.edited(path, change.old[path], chosen[path] + own),
                    own,
                )
        except (OSError, ValueError, SyntaxError) as error:
            say(f"not changed: {finding._place}: {error}")
            continue
        for path, (content, own) in contents.items():
            change.new[path] = content
            chosen[path] += own
        if edits:
            change.findings.append(finding)
    return change


def _content(path: Path, since: float) -> bytes:
    if package_of(str(path)) is not None:
        raise ValueError("it is in an installed package")
    if not os.access(path, os.W_OK):
        raise ValueError("the file is read-only")
    content = path.read_bytes()
    if path.stat().st_ctime >= since:
        raise ValueError("the file has changed since the check began")
    return content


def fix(run: Callable[[], Verdict], say: Say) -> Verdict:
    """Returns the verdict of the last run, which is of the files as they are left."""
    said: list[str] = []
    failed: set[Edit] = set()
    since, verdict = time.time(), run()
    for _ in range(_MOST_ROUNDS):
        findings = [f for f in verdict.report.findings if not failed.intersection(f.edits)]
        change = plan_change(findings, since, said.append)
        if not change.findings or not _write(change.old, change.new, said.append):
            break
        say(f"checking again, with {len(change.findings)} of the findings edited")
        try:
            since, after = time.time(), run()
        except BaseException:
            _write(change.new, change.old, say)
            raise
        wrong = _not_ended(change.findings, verdict, after)
        said += [f"undone, since it did not end the finding: {f._place}" for f in wrong]
        kept = [finding for finding in change.findings if finding not in wrong]
        said += [
            f"changed {short_path(e.file)}:{e.line}: {' '.join(e.replacement.split())}"
            for f in kept
            for e in f.edits
        ]
        verdict = after
        if wrong:
            failed.update(edit for finding in wrong for edit in finding.edits)
            _write(
                change.new, change.old | plan_change(kept, since, say, change.old).new, said.append
            )
            if after.is_interrupted:
                break
            since, verdict = time.time(), run()
    for line in dict.fromkeys(said):
        say(line)
    return verdict


def _write(expected: dict[Path, bytes], contents: dict[Path, bytes], say: Say) -> bool:
    """Whether any file was written."""
    written = False
    for path in contents.keys() & expected.keys():
        try:
            source_files.replace_content(path, expected[path], contents[path])
            written = True
        except OSError as error:
            say(f"{short_path(str(path))} is left alone: {error}")
    time.sleep(0.02)  # so that the file's time, which is coarse, is before the next run's
    return written


def _not_ended(edited: list[Finding], before: Verdict, after: Verdict) -> list[Finding]:
    """Edits keep every line's number, so a finding that remains has the same key."""
    endings = [f and (f.cause, f.status, f.lines[-1:]) for f in (before.failure, after.failure)]
    if after.failure and endings[0] != endings[1]:  # the run may not have reached their lines
        lines = after.failure.lines
        blamed = [f for f in edited if any((e.file, e.line) in lines for e in f.edits)]
        return blamed or edited
    counts = {finding._key: finding.count for finding in after.report.findings}
    return [finding for finding in edited if counts.get(finding._key, 0) >= finding.count]
