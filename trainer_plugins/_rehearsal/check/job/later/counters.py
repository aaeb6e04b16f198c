"""Follows what a job counts as it trains, and what a count would gain in skipped iterations."""

import dataclasses

from .prediction import Trend

Counts = dict[object, int]  # by a counter's key


@dataclasses.dataclass
class Counter:
    """An integer that `+=` raises, the length of a list of numbers, or a scheduler's ticks.

    A jump adds to `owed`, and the line that counts adds that to the variable when it next runs.
    """

    value: int
    rise: int = 0  # the latest
    owed: int = 0

    def count(self, value: int) -> bool:
        """Returns whether it has been reset, which cancels what it is owed."""
        rise, self.value = value - self.value, value
        if is_reset := rise * self.rise < 0 or not rise:
            self.owed = 0
        else:
            self.rise = rise
        return is_reset

    def catch_up(self) -> int:
        owed, self.owed = self.owed, 0
        self.value += owed
        return owed


@dataclasses.dataclass
class Pace:
    """What one loop of the source has been seen to do, in any of its runs."""

    length: float = 1  # in iterations
    is_fed: bool = False  # by a loader
    stride: int = 0  # the iterations from one optimizer step to the next, once that is known
    index: Trend = dataclasses.field(default_factory=lambda: Trend({}))  # what a `for` sets
    rises: Counts = dataclasses.field(default_factory=dict)  # in one stride, or 0 if uneven

    def measure(self, iterations: int, before: Counts, after: Counts) -> None:
        """Only a counter that rises alike in each stride is moved, so no count of bad batches."""
        self.stride = self.stride or iterations
        if iterations == self.stride:
            for key in before:
                if self.rises.setdefault(key, rise := after[key] - before[key]) != rise:
                    self.rises[key] = 0
