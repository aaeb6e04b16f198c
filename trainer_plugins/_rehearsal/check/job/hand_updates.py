"""Notices a step that no optimizer takes, as with `p.data.add_(p.grad, alpha=-rate)`."""

import itertools
import weakref
from collections.abc import Iterable

from torch import Tensor

from trainer_plugins._core.torch_compat import nodes_behind
from trainer_plugins._sanity.rules.values import fingerprints, inspecting
from trainer_plugins.simulator._interface import has_blanks

_WATCHED = 4  # of the tensors that get a gradient


class HandUpdates:
    """Compares a few weights' values between passes, since a write to `.data` leaves no mark."""

    def __init__(self) -> None:
        self._watched: list[weakref.ref[Tensor]] = []
        self._before: dict[int, int] = {}

    def has_stepped(self, roots: Iterable[object]) -> bool:
        """Whether a weight has changed since the last pass. The next one starts from `roots`."""
        if has_blanks():
            return False
        with inspecting():
            tensors = [tensor for each in self._watched if (tensor := each()) is not None]
            now = fingerprints(tensors)
            has_changed = any(self._before.get(key, value) != value for key, value in now.items())
            nodes = nodes_behind([root for root in roots if isinstance(root, Tensor)])
            leaves = (node.variable for node in nodes if hasattr(node, "variable"))
            tensors = list(itertools.islice(leaves, _WATCHED))
            self._watched, self._before = [*map(weakref.ref, tensors)], fingerprints(tensors)
        return has_changed
