"""Repairs accelerate's own collectives, and keeps the mode out of its optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainer_plugins._core.findings.finding import MAX_OPERANDS, Kind, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.groups import is_distributed
from trainer_plugins._core.upstream import accelerate_state

from ..repair.collectives import has_one_backend_for_all
from ..repair.explain import explain_collective, users_line
from ..repair.repairer import Repairer
from ..repair.watching.mode import swap_mode
from ..repair.watching.stepping import run_step

_CALLERS = ("gather", "reduce", "pad_across")  # how their names start


def run_collective(
    name: str, original: Function, tensor: torch.Tensor, *args: object, **kwargs: object
) -> object:
    """Run `gather` or `reduce` on this rank's device, with results where the inputs were.

    The mode alone would leave them on the device, where `gather` makes its output.
    """
    previous = swap_mode(None)
    try:
        mode = previous[0]
        if mode is None or not mode.repairer.is_on or not _needs_the_device():
            return original(tensor, *args, **kwargs)
        return _on_device(mode.repairer, name, lambda data: original(data, *args, **kwargs), tensor)
    finally:
        swap_mode(*previous)


def _needs_the_device() -> bool:
    is_parallel = is_distributed() and accelerate_state().get("distributed_type", "NO") != "NO"
    return is_parallel and not has_one_backend_for_all()


def _on_device(
    repairer: Repairer, name: str, collective: Callable[[object], object], data: object
) -> object:
    from accelerate.utils import recursively_apply

    own_device = torch.empty(0, device=accelerate_state()["device"]).device
    tensors: list[torch.Tensor] = []
    recursively_apply(tensors.append, data)
    strays = [tensor for tensor in tensors if tensor.device != own_device]
    if not strays:
        return collective(data)
    site = Site.of_caller()

    def explanation() -> Explanation:
        operands = [describe("tensor", tensor, own_device) for tensor in strays[:MAX_OPERANDS]]
        line = users_line()
        called = getattr(getattr(line.node, "func", None), "attr", "")
        edits = line.for_first_argument(_CALLERS, data, own_device) if site.user is None else []
        shown = called if called.startswith(_CALLERS) else name
        return explain_collective(shown, operands, edits, site)

    repairer.record(Kind.COLLECTIVE, name, site, explanation, error_type=ValueError)
    result = collective(recursively_apply(lambda tensor: tensor.to(own_device), data))
    origins = iter(tensors)
    return recursively_apply(lambda tensor: tensor.to(next(origins).device), result)


def step_optimizer(original: Function, wrapper: Any, *args: object, **kwargs: object) -> object:
    if not wrapper.gradient_state.sync_gradients:
        return original(wrapper, *args, **kwargs)
    return run_step(wrapper.optimizer, functools.partial(original, wrapper), *args, **kwargs)
