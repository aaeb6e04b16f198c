"""Follows what a job counts as it trains, and what a count would gain in skipped iterations."""

import dataclasses
import math
import numbers
from typing import Any

from .prediction import Trend
from .rounds import Rounds

Counts = dict[object, float]  # by a counter's key
LARGEST = 2**63  # No count is as large. A hash or a seed may be.
_EVEN = 1e-6  # Rises that differ by less are the same, but for rounding.


def number_in(value: Any) -> float | None:
    """Returns an int or a float for a number, and for a tensor that holds one outside autograd."""
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < LARGEST else None
    if isinstance(value, numbers.Real):
        return float(value)
    if not hasattr(type(value), "grad_fn"):
        return None
    from trainer_plugins._sanity.rules.values import single_value

    return number_in(single_value(value))


def count_in(value: object) -> float | None:
    """A tensor with a fraction is no count. It may be a weight that the job updates by hand."""
    number = number_in(value)
    if number is None or not math.isfinite(number):
        return None
    return number if isinstance(value, numbers.Real) or number % 1 == 0 else None


@dataclasses.dataclass
class Counter:
    """A number that `+=` raises, the length of a list of numbers, or a library's count of calls.

    A jump adds to `owed`, and the line that counts adds that to the variable when it next runs. A
    float is owed something only while it `is_even`, since a sum of losses or times is no count.
    """

    value: float
    rise: float = 0  # the latest
    owed: float = 0
    is_even: bool = False

    def count(self, value: float) -> bool:
        """Returns whether it has been reset, which cancels what it is owed."""
        rise, self.value = value - self.value, value
        self.is_even = math.isclose(rise, self.rise, rel_tol=_EVEN)
        is_irregular = type(value) is float and self.rise != 0 and not self.is_even
        if is_reset := rise * self.rise < 0 or is_irregular:
            self.owed = 0
        else:
            self.rise = rise
        return is_reset

    def owe(self, rise: float, strides: int) -> None:
        if type(self.value) is int:
            # A mean such as 37.6 is rounded down, so that no schedule is ticked past its end.
            # A count that rises by fives stays a multiple of five.
            owed = round((int(round(rise, 6)) or rise) * strides)
            self.owed += owed - owed % self.rise if self.is_even and self.rise else owed
        elif self.is_even:
            self.owed += rise * strides

    def catch_up(self) -> Any:
        owed, self.owed = self.owed, 0
        self.value += owed
        return owed


@dataclasses.dataclass
class Pace:
    """What one loop of the source has been seen to do, in any of its runs."""

    length: float = 1  # in iterations
    true_length: float = math.inf  # of the latest run whose real end we know
    is_fed: bool = False  # by a loader
    holds_a_loop: bool = False  # that trains
    renews: bool = False  # An iteration after its first has brought a new optimizer.
    stride: int = 0  # the iterations of one optimizer step or round, once that is known
    rounds: Rounds = dataclasses.field(default_factory=Rounds)
    index: Trend = dataclasses.field(default_factory=lambda: Trend({}))  # what a `for` sets
    rises: dict[object, float] = dataclasses.field(default_factory=dict)  # the mean in one stride
    _strides: dict[object, float] = dataclasses.field(default_factory=dict)  # behind each mean

    def forget_the_stride(self) -> None:
        self.stride, self.rises, self._strides = 0, {}, {}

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
