"""Holds what the full-size run has measured, and puts it into words and JSON."""

import dataclasses

from trainer_plugins._core.cards import GIB, Card, in_gib
from trainer_plugins._core.findings.finding import Finding, short_path

_BAR = 32  # characters


@dataclasses.dataclass
class GpuPeak:
    """One GPU at its fullest. docs/report.md describes the fields."""

    index: int
    peak_bytes: int
    slack_bytes: int
    parts: dict[str, int]
    during: str
    file: str
    line: int
    user_file: str | None
    user_line: int | None

    def describe(self, name: str) -> str:
        place = f"{short_path(self.file)}:{self.line}"
        if self.user_file:
            place += f", called from {short_path(self.user_file)}:{self.user_line}"
        lines = [f"{name}: a peak of {in_gib(self.peak_bytes)} in {self.during}, at {place}"]
        for part, size in self.parts.items():
            if size >= self.peak_bytes / 1000 > 0:
                bar = "#" * round(_BAR * size / max(self.parts.values()))
                lines.append(f"  {part.replace('_', ' '):<15} {in_gib(size):>10}  {bar}".rstrip())
        return "\n".join(lines)


@dataclasses.dataclass
class Measurement:
    """A job's memory. `finding` says that it does not fit."""

    card: Card
    ranks: int
    context_bytes: int
    gpus: list[GpuPeak]
    lengths: list[int]
    has_unseen_rows: bool
    uncertain: list[str]
    largest_batch_size: int | None = None
    savings: dict[str, int] = dataclasses.field(default_factory=dict)
    finding: Finding | None = None
    can_be_shrunk: bool = True  # whether most of its weights are in models of transformers

    @property
    def peak_bytes(self) -> int:
        return max(gpu.peak_bytes for gpu in self.gpus)

    @property
    def is_affordable(self) -> bool:
        """Whether a laptop can run the job at this size with values."""
        return self.peak_bytes <= 2 * GIB

    @property
    def fullest(self) -> GpuPeak:
        return max(self.gpus, key=lambda gpu: gpu.peak_bytes + gpu.slack_bytes)

    @property
    def needed_bytes(self) -> int:
        return self.fullest.peak_bytes + self.fullest.slack_bytes + self.context_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.card.memory

    def describe_need(self) -> str:
        """With as many digits as it takes to tell the two sizes apart."""
        sizes = self.needed_bytes, self.card.memory
        needed, has = map(in_gib, sizes)
        for digits in range(2, 11):
            if needed == has and not self.fits:
                needed, has = (f"{size / GIB:.{digits}f} GiB" for size in sizes)
        if needed == has:
            return f"needs just under the {has} that the {self.card.name} has"
        return f"needs {needed}, and the {self.card.name} has {has}"

    def __str__(self) -> str:
        is_mirrored = self.ranks > 1 and len(self.gpus) == 1
        lines = [
            gpu.describe(f"Each of {self.ranks} GPUs" if is_mirrored else f"GPU {gpu.index}")
            for gpu in self.gpus
        ]
        lines.append(
            f"With {in_gib(self.context_bytes)} for the CUDA context and "
            f"{in_gib(self.fullest.slack_bytes)} of allocator slack, it {self.describe_need()}."
        )
        if self.lengths:
            span = " to ".join(dict.fromkeys(f"{n:,}" for n in (self.lengths[0], self.lengths[-1])))
            unseen = "Later batches may be longer: not every row was read."
            seen = "They include the dataset's longest rows."
            lines.append(f"Lengths seen: {span} tokens. {unseen if self.has_unseen_rows else seen}")
        return "\n".join([*lines, *(f"Uncertain: {reason}." for reason in self.uncertain)])

    def as_json(self) -> dict[str, object]:
        return {
            "gpu": self.card.name,
            "total_bytes": self.card.memory,
            "peak_bytes": self.peak_bytes,
            "context_bytes": self.context_bytes,
            "slack_bytes": self.fullest.slack_bytes,
            "fits": self.fits,
            "ranks": self.ranks,
            "gpus": list(map(dataclasses.asdict, self.gpus)),
            "lengths": self.lengths,
            "largest_batch_size": self.largest_batch_size,
            "savings": self.savings,
            "uncertain": self.uncertain,
        }

    @staticmethod
    def of_all(parts: list["Measurement"]) -> "Measurement | None":
        """That of the process that needs the most, with the GPUs of the others."""
        parts = sorted(parts, key=lambda part: part.needed_bytes)
        gpus = sorted({gpu.index: gpu for part in parts for gpu in part.gpus}.items())
        return dataclasses.replace(parts[-1], gpus=[gpu for _, gpu in gpus]) if parts else None
