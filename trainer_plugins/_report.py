"""Findings: how they read, and how they are stored."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


class DeviceMismatchError(RuntimeError):
    """A device mismatch that was not repaired. The message explains it and gives the fix."""


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    shape: list[int]
    device: str
    moved_to: str | None = None


@dataclasses.dataclass
class Finding:
    """One faulty source line. docs/report.md describes the fields."""

    kind: str
    file: str
    line: int
    operation: str
    count: int
    fix: str
    problem: str
    function: str
    source: str
    operands: list[Operand] = dataclasses.field(default_factory=list)
    repaired: bool = True
    library: str | None = None
    user_file: str | None = None
    user_line: int | None = None
    ranks: list[int] = dataclasses.field(default_factory=list)

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.kind, self.file, self.line, self.user_file, self.user_line

    def _headline(self) -> str:
        outcome = f"repaired {counted(self.count, 'time')}" if self.repaired else "not repaired"
        if self.ranks:
            outcome += f", on rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}"
        return f"{_short(self.file)}:{self.line} in {self.function}: {self.problem} ({outcome})"

    def _summary(self) -> str:
        outcome = counted(self.count, "repair") if self.repaired else "not repaired"
        return f"{_short(self.file)}:{self.line}  {self.operation}  {outcome}"

    def __str__(self) -> str:
        rows = [(o.name, f"{o.dtype}{o.shape}", o.device, self._move(o)) for o in self.operands]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines = [self._headline(), *(f"    {line}" for line in (self.source, *table) if line)]
        if self.library:
            caller = (
                f", called from {_short(self.user_file)}:{self.user_line}" if self.user_file else ""
            )
            lines.append(f"  In {self.library}{caller}")
        return "\n".join([*lines, f"  Fix: {self.fix}"])

    def _move(self, operand: Operand) -> str:
        if operand.moved_to is None:
            return ""
        return f"{'moved to' if self.repaired else 'needed on'} {operand.moved_to}"


class Report:
    """The findings of one run, in the order in which they first occurred."""

    def __init__(self) -> None:
        self._findings: dict[tuple[Any, ...], Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    @property
    def repairs(self) -> int:
        """How many times anything was repaired."""
        return sum(finding.count for finding in self._findings.values() if finding.repaired)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings)) or "No device mismatches."

    def _add(self, finding: Finding) -> Finding:
        """Add a finding, or merge it into its line's. Returns the one that the report holds."""
        held = self._findings.setdefault(finding._key, finding)
        if held is not finding:
            held.count += finding.count
            held.repaired &= finding.repaired
            held.ranks = sorted({*held.ranks, *finding.ranks})
            if finding.fix not in held.fix:
                held.fix += f"; and {finding.fix}"
        return held

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. A reader sees the old file or the new one, never a part."""
        path = Path(path)
        findings = list(map(dataclasses.asdict, self.findings))
        text = json.dumps({"version": FORMAT_VERSION, "findings": findings}, indent=2)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(text + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def _load(cls, path: Path) -> "Report":
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {stored['version']}: upgrade trainer-plugins"
            )
        report = cls()
        for fields in stored["findings"]:
            report._add(
                Finding(**fields | {"operands": [Operand(**o) for o in fields["operands"]]})
            )
        return report


def own_ranks() -> list[int]:
    """This process's rank, as a finding is tagged with it: not at all if it is the only one."""
    return [int(os.environ.get("RANK", 0))] if int(os.environ.get("WORLD_SIZE", 1)) > 1 else []


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural}"


def _short(file: str) -> str:
    path = Path(file)
    if "site-packages" in path.parts:
        return str(Path(*path.parts[path.parts.index("site-packages") + 1 :]))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
