"""DDP's search for unused parameters pins memory in C++, so here it is done in Python.

All else is torch's own reducer, with its own errors.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import plays_all_ranks
from trainer_plugins._core.torch_compat import nodes_behind

from .. import _private as private
from .._faults import noticing
from .._state import NAME

_OPTIONS = "_simulated_options"


def stand_in_for_the_reducer(patches: Patches) -> None:
    patches.wrap(DistributedDataParallel, "__init__", _construct)
    patches.wrap(DistributedDataParallel, "forward", _forward)
    # DDP's logger has no timer for our device, and would warn of that on each rank.
    patches.set(dist.Logger, "set_runtime_stats_and_log", lambda logger: None)


def _construct(
    original: Callable[..., None], ddp: DistributedDataParallel, *args: object, **kwargs: object
) -> None:
    call = inspect.signature(original).bind(ddp, *args, **kwargs)
    is_ours = any(p.device.type == NAME for p in call.arguments["module"].parameters())
    names = ("static_graph", "find_unused_parameters") if is_ours else ()
    options = [name for name in names if call.arguments.pop(name, False)]
    original(*call.args, **call.kwargs)
    vars(ddp)[_OPTIONS] = options


def _forward(
    original: Method, ddp: DistributedDataParallel, *args: object, **kwargs: object
) -> Any:
    options = vars(ddp).get(_OPTIONS, ())
    syncs = torch.is_grad_enabled() and ddp.require_backward_grad_sync
    if "static_graph" in options:  # a parameter may get several gradients
        with ddp.no_sync():
            output = original(ddp, *args, **kwargs)
        if not syncs or plays_all_ranks():
            return output
        return _tied(output, [], lambda _: average_gradients(_trainable(ddp), ddp.process_group))
    output = noticing(original, ddp, *args, **kwargs)
    if not (options and syncs):
        return output
    parameters, reached = _trainable(ddp), set(nodes_behind(output))
    unused = [p for p in parameters if get_gradient_edge(p).node not in reached]
    if private.is_joining(ddp):  # A finished rank would not answer our count of the users.
        return _tied(output, unused, lambda _: None)
    return _tied(output, unused, functools.partial(_forget_unused, ddp, {id(p) for p in unused}))


def _trainable(ddp: DistributedDataParallel) -> list[Tensor]:
    return [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]


def _on_any_rank(
    flags: list[bool], like: list[Tensor], group: dist.ProcessGroup | None
) -> list[int]:
    counts = torch.tensor(flags, dtype=torch.int32, device=like[0].device)
    dist.all_reduce(counts, group=group)
    return counts.tolist()


def _forget_unused(ddp: DistributedDataParallel, unused: set[int], had_gradient: set[int]) -> None:
    """DDP leaves alone the gradient of a parameter that no rank has used."""
    parameters = _trainable(ddp)
    is_used = [id(p) not in unused or id(p) in had_gradient for p in parameters]
    counts = _on_any_rank(is_used, parameters, ddp.process_group)
    for parameter, users in zip(parameters, counts, strict=True):
        parameter.grad = parameter.grad if users else None


@torch.no_grad()
def average_gradients(parameters: list[Tensor], group: dist.ProcessGroup | None) -> None:
    users = _on_any_rank([p.grad is not None for p in parameters], parameters, group)
    used = [parameter for parameter, count in zip(parameters, users, strict=True) if count]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in used]
    if used:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat.div_(dist.get_world_size(group)), group=group)
        for parameter, part in zip(used, flat.split([p.numel() for p in used]), strict=True):
            parameter.grad = part.view_as(parameter).to(parameter.dtype)


def _tied(output: object, unused: list[Tensor], finish: Callable[[set[int]], None]) -> Any:
    """`output`, such that backward gives zeros to `unused`, and calls `finish` once at its end."""
    calls = [finish]

    def at_backward() -> None:
        if calls:
            had_gradient = {id(parameter) for parameter in unused if parameter.grad is not None}
            private.after_backward(functools.partial(calls.pop(), had_gradient))

    return private.map_tensors(
        lambda t: _Tie.apply(at_backward, t, *unused) if t.requires_grad else t, output
    )


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, at_backward: Function, output: Tensor, *unused: Tensor) -> Tensor:
        ctx.at_backward, ctx.unused = at_backward, unused
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.at_backward()
        return None, gradient, *map(torch.zeros_like, ctx.unused)
