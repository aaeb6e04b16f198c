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
    rises: dict[object, float] = dataclasses.field(default_factory=dict)  # the mean in one stride
    _strides: dict[object, float] = dataclasses.field(default_factory=dict)  # behind each mean

    def measure(self, iterations: int, before: Counts, after: Counts) -> None:
        """Only a counter that rises with every step is moved, so no count of bad batches."""
        self.stride = self.stride or iterations
        strides = iterations / self.stride
        for key in before:
            rise = after[key] - before[key]
            mean = self.rises.setdefault(key, rise / strides)
            self._strides[key] = self._strides.get(key, 0) + strides
            miss = rise - mean * strides
            self.rises[key] = mean + miss / self._strides[key] if mean * rise > 0 else 0
