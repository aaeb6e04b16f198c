"""Says how far the batches of the full-size run can be trusted, and which row makes the longest."""

from typing import NamedTuple

from trainer_plugins._core.findings.finding import counted

from ..rows.blame import faulty_rows, moment_of, name_rows
from ..rows.passes import Pass
from ..rows.traits import Measure, Trait


class LongestRow(NamedTuple):
    """The unusual batch of a pass whose rows are the longest."""

    current: Pass
    trait: Trait
    length: int

    def advice(self, fitting: int) -> str | None:
        """`fitting` is the longest that a row of such a batch may be."""
        longest = faulty_rows(self.current, self.trait, self.length)
        too_long = faulty_rows(self.current, self.trait, fitting + 1)
        if not (longest and too_long and fitting):
            return None
        row, what = name_rows(self.current, longest.rows), self.trait.describe(self.length)
        first = self.current.traits_before(int(self.current.head))[self.trait]
        about = "" if too_long.is_exact and first <= fitting else "at least "
        return (
            f"the cause is {row}, which {what}, {moment_of(self.current, longest.position)}: "
            f"truncate to {fitting:,}, which cuts {about}{counted(too_long.total, 'row')}"
        )


def longest_row(current: Pass) -> LongestRow | None:
    """None unless a later batch is longer than the first ones."""
    first = current.traits_before(int(current.head)) if current.survey else {}
    picked = (each for d in current.delivered if d.is_picked for each in d.traits.items())
    longer = [
        (value / first[trait], trait, int(value))
        for trait, value in picked
        if trait.measure is Measure.LONGEST and value > first.get(trait, value) > 0
    ]
    return LongestRow(current, *max(longer, key=lambda item: item[0])[1:]) if longer else None
