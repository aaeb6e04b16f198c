"""Says how far the batches of the full-size run can be trusted, and which row makes the longest."""

from typing import NamedTuple

from trainer_plugins._core.findings.finding import counted

from ..rows.blame import culprits_of, moment_of, name_rows
from ..rows.passes import Pass
from ..rows.traits import Measure, Trait


class LongestRow(NamedTuple):
    """The unusual batch of a pass whose rows are the longest."""

    current: Pass
    trait: Trait
    length: int

    def advice(self, fitting: int) -> str | None:
        """`fitting` is the longest that a row of such a batch may be."""
        longest = culprits_of(self.current, self.trait, self.length)
        too_long = culprits_of(self.current, self.trait, fitting + 1)
        if not (longest and too_long and fitting):
            return None
        words = (
            f"the cause is {name_rows(self.current, longest.rows)}, which "
            f"{self.trait.describe(self.length)}, {moment_of(self.current, longest.position)}: "
            f"truncate to {fitting:,}"
        )
        is_exact = (
            too_long.is_exact
            and self.current.traits_before(int(self.current.head))[self.trait] <= fitting
        )
        return (
            f"{words}, which cuts {'' if is_exact else 'at least '}{counted(too_long.total, 'row')}"
        )


def longest_row(current: Pass) -> LongestRow | None:
    """None unless a later batch is longer than the first ones."""
    first = current.traits_before(int(current.head)) if current.survey else {}
    longer = [
        (value / first[trait], trait, int(value))
        for given in current.delivered
        for trait, value in given.traits.items()
        if given.is_picked
        and trait.measure is Measure.LONGEST
        and value > first.get(trait, value) > 0
    ]
    return LongestRow(current, *max(longer, key=lambda item: item[0])[1:]) if longer else None
