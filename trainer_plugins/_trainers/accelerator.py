"""Repairs accelerate's own collectives, and keeps the mode out of its optimizer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._frames import is_stock, is_stock_class
from .._groups import is_distributed
from .._repair.collectives import has_one_backend_for_all
from .._repair.compiled import is_tracing
from .._repair.explain import Explanation, describe, explain_collective
from .._repair.mode import active_mode, run_under, swap_mode
from .._repair.repairer import Repairer
from .._repair.source import Site

_clean_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def run_collective(
    name: str, original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any
) -> Any:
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
    from accelerate import state

    if not is_distributed():
        return False
    shared = getattr(state, "PartialState", state.AcceleratorState)._shared_state
    return shared.get("distributed_type", "NO") != "NO" and not has_one_backend_for_all()


def _on_device(repairer: Repairer, name: str, collective: Callable[[Any], Any], data: Any) -> Any:
    from accelerate.utils import recursively_apply

    home = repairer.home
    tensors: list[torch.Tensor] = []
    recursively_apply(tensors.append, data)
    strays = [tensor for tensor in tensors if tensor.device != home]
    if not strays:
        return collective(data)
    site = Site.of_caller()

    def explanation() -> Explanation:
        called, argument = site.first_argument(("gather", "reduce", "pad_across")) or (
            name,
            "tensor",
        )
        edit = f"{argument}.to(accelerator.device)"
        if not isinstance(data, torch.Tensor):
            edit = f"place({argument}, accelerator.device)"
        operands = [describe("tensor", tensor, home) for tensor in strays[:6]]
        return explain_collective(called, operands, edit)

    repairer.record("collective", name, site, explanation)
    result = collective(recursively_apply(lambda tensor: tensor.to(home), data))
    origins = iter(tensors)
    return recursively_apply(lambda tensor: tensor.to(next(origins).device), result)


def step_optimizer(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Watch a stock optimizer until one step has needed no repair, and a user's for ever."""
    optimizer = wrapper.optimizer
    if is_tracing() or (mode := active_mode()) is None:
        return original(wrapper, *args, **kwargs)
    has_closure = any((*args, *kwargs.values()))
    hooks = (getattr(optimizer, f"_optimizer_step_{when}_hooks", 0) for when in ("pre", "post"))
    if optimizer in _clean_optimizers and not has_closure and not any(hooks):
        return run_under(None, original, wrapper, *args, **kwargs)
    before = mode.repairer.interventions
    result = original(wrapper, *args, **kwargs)
    is_library_code = is_stock_class(type(optimizer)) and is_stock(optimizer.step)
    if (
        is_library_code
        and wrapper.gradient_state.sync_gradients
        and before == mode.repairer.interventions
    ):
        _clean_optimizers.add(optimizer)
    return result
