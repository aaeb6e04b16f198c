"""Lets DDP's own reducer run on the simulator, with its own errors.

To search for unused parameters, the reducer of torch 2.13 pins a buffer in C++. A backend that is
written in Python has no allocator for that, so here the reducer gets an ordinary buffer.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from trainer_plugins._core.foreign import Method
from trainer_plugins._core.patching import Patches

from .. import _private as private
from .._faults import noticing

_NAMES = "_names_in_the_reducer"


def stand_in_for_the_reducer(patches: Patches) -> None:
    patches.wrap(*private.BUILD_REDUCER, _build_reducer)
    patches.wrap(*private.REDUCE_A_STATIC_GRAPH, _without_pinning)
    patches.wrap(DistributedDataParallel, "forward", noticing)
    # DDP's logger has no timer for our device, and would warn of that on each rank.
    patches.set(dist.Logger, "set_runtime_stats_and_log", lambda logger: None)


def names_in_the_reducer(ddp: DistributedDataParallel) -> list[str]:
    """Its errors count the parameters that were trainable when it was built, in this order."""
    return vars(ddp)[_NAMES]


class _Unpinned(private.DispatchMode):
    """Makes ordinary memory pass for pinned."""

    def __torch_dispatch__(
        self, operator: private.Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if operator is private.aten.is_pinned.default:
            return True
        return operator(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def _build_reducer(
    original: Method, ddp: DistributedDataParallel, parameters: list[Tensor], *args: object
) -> None:
    original(ddp, parameters, *args)
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    vars(ddp)[_NAMES] = [names.get(id(parameter), "one with no name") for parameter in parameters]
    if ddp.find_unused_parameters:
        for parameter in parameters:  # The reducer works in the hooks of these nodes.
            private.enter_for_one_node(get_gradient_edge(parameter).node, _Unpinned())


def _without_pinning(original: Method, reducer: object) -> None:
    with _Unpinned():
        original(reducer)
