"""Defines a finding, its kinds and outcomes, and the text in which the user reads it."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..pickles import pickled_by_public_name
from .edit import Edit

MAX_OPERANDS = 6  # the rows shown of a list of tensors

RANK_GONE = "wait for a finished rank"  # the operation of such a hang
NOT_FINITE, UNTRACED = "not finite", "not finite, untraced"  # the operations of such a weight


class Outcome(str, enum.Enum):
    """What becomes of a run at a finding. Each value is how the finding says so."""

    REPAIRED = "repaired"
    REFUSED = "not repaired"
    CRASH = "would crash"
    HANG = "would hang"
    SILENT = "would not learn"


class Kind(str, enum.Enum):
    """The kinds of fault, each with its outcome if it is not repaired. See docs/report.md."""

    outcome: Outcome

    def __new__(cls, name: str, outcome: Outcome = Outcome.REFUSED) -> "Kind":
        kind = str.__new__(cls, name)
        kind._value_, kind.outcome = name, outcome
        return kind

    OPERATION = "operation"
    HOST = "host"
    COLLECTIVE = "collective"
    MODULE = "module"
    BATCH = "batch"
    LOSS = "loss"
    GENERATOR = "generator"
    DTYPE = "dtype", Outcome.CRASH
    INDEX = "index", Outcome.CRASH
    DDP = "ddp", Outcome.CRASH
    HANG = "hang", Outcome.HANG
    SETUP = "setup", Outcome.CRASH
    MEMORY = "memory", Outcome.CRASH
    CRASH = "crash", Outcome.CRASH
    LEARNING = "learning", Outcome.SILENT

    @property
    def is_a_mismatch(self) -> bool:
        """Only a mismatch of devices is ever repaired, or refused."""
        return self.outcome is Outcome.REFUSED


@pickled_by_public_name
@dataclasses.dataclass(frozen=True)
class Operand:
    """One tensor of a faulty call. `moved_to` is the device that it had to be on."""

    name: str
    dtype: str
    shape: list[int]
    device: str
    moved_to: str | None = None


@pickled_by_public_name
@dataclasses.dataclass
class Finding:
    """One fault: of a source line, or of its `subject`. docs/report.md describes the fields."""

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
    edits: Sequence[Edit] = ()
    subject: str | None = None  # such as "parameter lm_head.weight" or "row 17"

    @property
    def outcome(self) -> Outcome:
        return Outcome.REPAIRED if self.repaired else Kind(self.kind).outcome

    @property
    def _line_key(self) -> tuple[object, ...]:
        key = self.kind, self.file, self.line, self.user_file, self.user_line
        # Several tests of learning may point at one line, such as `trainer.train()`.
        return (*key, self.operation) if self.kind == Kind.LEARNING else key

    @property
    def _key(self) -> tuple[object, ...]:
        return self._line_key if self.subject is None else (*self._line_key, self.subject)

    @property
    def _users_line(self) -> tuple[str, int]:
        return self.user_file or self.file, self.user_line or self.line

    @property
    def _place(self) -> str:
        file, line = self._users_line
        return f"{short_path(file)}:{line}"

    def _headline(self) -> str:
        outcome = f"repaired {counted(self.count, 'time')}" if self.repaired else self.outcome.value
        if self.ranks:
            noun = "ranks" if len(self.ranks) > 1 else "rank"
            outcome += f", on {noun} {', '.join(map(str, self.ranks))}"
        return f"{short_path(self.file)}:{self.line} in {self.function}: {self.problem} ({outcome})"

    def _summary(self) -> str:
        outcome = counted(self.count, "repair") if self.repaired else self.outcome.value
        return f"{short_path(self.file)}:{self.line}  {self.operation}  {outcome}"

    def __str__(self) -> str:
        rows = [(o.name, f"{o.dtype}{o.shape}", o.device, self._move(o)) for o in self.operands]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines = [self._headline(), *(f"    {line}" for line in (self.source, *table) if line)]
        if self.library:
            caller = f", called from {self._place}" if self.user_file else ""
            lines.append(f"  In {self.library}{caller}")
        is_code = any(edit.safe for edit in self.edits)
        if self.fix:
            lines.append(f"  Fix: {self.fix}{'' if is_code else ' (advice: no edit)'}")
        return "\n".join(lines)

    def _move(self, operand: Operand) -> str:
        if operand.moved_to is None:
            return ""
        return f"{'moved to' if self.repaired else 'needed on'} {operand.moved_to}"


def describe(name: str, tensor: Any, target: object = None) -> Operand:
    dtype = str(tensor.dtype).removeprefix("torch.")
    shape = [] if tensor.is_nested else list(tensor.shape)
    return Operand(name, dtype, shape, str(tensor.device), str(target) if target else None)


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural}"


def listed(names: Iterable[str], most: int = 3) -> str:
    shown = list(names)
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def short_path(file: str) -> str:
    path = Path(file)
    if "site-packages" in path.parts:
        return str(Path(*path.parts[path.parts.index("site-packages") + 1 :]))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
