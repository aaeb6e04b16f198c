"""Prints a verdict as GitHub's workflow annotations."""

import os
import re
from pathlib import Path

from trainer_plugins._rehearsal.check.command import wording
from trainer_plugins._rehearsal.check.command.verdict import Status, Verdict
from trainer_plugins._rehearsal.launch.notebook import notebook_of


def present(verdict: Verdict, notes: list[str]) -> None:
    for finding in verdict.report.findings:
        file, line = finding._users_line
        if notebook := notebook_of(file):  # a cell's lines are not the file's
            file, line = notebook, 1
        title = f"trainer-plugins: {finding.kind}"
        _annotate("error", str(finding), file=_in_repository(file), line=str(line), title=title)
    level = "error" if verdict.status is Status.UNCHECKED else "notice"
    lines = [wording.conclusion(verdict), f"covered {wording.coverage(verdict)}"]
    lines += notes
    lines += [str(verdict.memory)] if verdict.memory else []
    details = [verdict.failure.details] if verdict.failure and verdict.failure.details else []
    _annotate(level, "\n".join([*lines, *details]), title="trainer-plugins")


def _in_repository(file: str) -> str:
    root, path = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve(), Path(file).resolve()
    return str(path.relative_to(root)) if path.is_relative_to(root) else file


def _annotate(level: str, message: str, **properties: str) -> None:
    listed = ",".join(f"{key}={_escaped(value, ':,')}" for key, value in properties.items())
    print(f"::{level} {listed}::{_escaped(message)}", flush=True)


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\r\n{more}]", lambda match: f"%{ord(match[0]):02X}", text)
