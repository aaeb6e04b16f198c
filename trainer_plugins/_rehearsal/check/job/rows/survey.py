"""Remembers which batches of an epoch go beyond those that have run, and in what."""

import math
from collections import defaultdict
from collections.abc import Collection

from trainer_plugins._core.notes import note

from .traits import Measure, Trait, Traits, beyond, by_weight

MAX_PICKS = 16
_MAX_REMEMBERED = 10_000  # batches for each trait, besides those that set a record


class Survey:
    """Keeps the record holder for each trait, among the batches that go beyond those that have run.

    A position is a batch's number in the epoch, from 0. `ran` has the traits that have run.
    """

    def __init__(self, ran: Traits) -> None:
        self._ran = ran
        self._values: dict[Trait, dict[int, float]] = defaultdict(dict)
        self._records: dict[Trait, tuple[float, int]] = {}
        self._holders: dict[int, Traits] = {}

    @property
    def holders(self) -> set[int]:
        """The positions of the most unusual batches so far."""
        return {position for _, position in self._records.values()}

    def add(self, position: int, traits: Traits) -> bool:
        """Whether that batch sets a record."""
        sets_a_record = False
        for trait, value in (unusual := beyond(traits, self._ran)).items():
            if is_record := value > self._records.get(trait, (-math.inf,))[0]:
                self._records[trait], sets_a_record = (value, position), True
            if is_record or len(self._values[trait]) < _MAX_REMEMBERED:
                self._values[trait][position] = value
        if sets_a_record:
            self._holders = {held: self._holders.get(held, unusual) for held in self.holders}
        return sets_a_record

    def picks(self, measures: Collection[Measure]) -> dict[int, Traits]:
        """Few positions that between them hold every record, each with those that it holds."""
        picks: dict[int, Traits] = {}
        for trait in by_weight(t for t in self._records if t.measure in measures):
            value, first = self._records[trait]
            position = next((p for p in picks if self._holders[p].get(trait) == value), first)
            if position in picks or len(picks) < MAX_PICKS:
                picks.setdefault(position, {})[trait] = value
            else:
                note(f"the batches differ in many ways, and only {MAX_PICKS} unusual ones run")
        return picks

    def positions_from(self, trait: Trait, least: float) -> list[int]:
        return sorted(position for position, value in self._values[trait].items() if value >= least)
