"""Tells a loop over settings, folds or files from a loop over epochs.

Each item of such a series trains for itself, and may fail where no other does. A jump would skip
those items, so the loop runs them all while they are affordable.
"""

import math
from collections.abc import Callable

from ...messages import SOME_ITEMS, Branches
from .loop import Loop

_MAX_ITEMS = 64


class Series:
    """A series holds a training loop, and either its items are no index or each makes an optimizer.

    Whoever cuts the job's loops sets `is_affordable`. A series that is cut all the same is named in
    the coverage, unless another of its runs was whole.
    """

    def __init__(self, branches: Branches) -> None:
        self.is_affordable: Callable[[], bool] = bool
        self._branches = branches

    def includes(self, loop: Loop) -> bool:
        if not (loop.pace and loop.pace.holds_a_loop) or loop.pace.is_fed:
            return False
        is_uneven = math.isnan(loop.pace.index.paces.get(loop.site, 1))
        renews = loop.pace.renews and loop.length <= _MAX_ITEMS
        is_by_position = "range(len(" in loop.site.head
        return loop.has_own_items or is_by_position or is_uneven or renews

    def goes_on(self, loop: Loop) -> bool:
        return self.includes(loop) and loop.iteration < _MAX_ITEMS and self.is_affordable()

    def on_cut(self, loop: Loop) -> None:
        if self.includes(loop):
            self._branches.reached[_name_of(loop)] = 0

    def on_leave(self, loop: Loop) -> None:
        if loop.is_exhausted and not loop.ahead and self.includes(loop):
            self._branches.taken.add(_name_of(loop))


def _name_of(loop: Loop) -> str:
    return f"{SOME_ITEMS}`{loop.site.head}` at {loop.site.place}"
