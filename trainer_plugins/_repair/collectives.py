"""Decides which tensors of a collective have to travel to this rank's device."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._base.frames import layers_of
from .._base.groups import backends, is_distributed
from .._findings.finding import Kind
from .._torch_compat import functional_collectives, group_named
from .call import Call, Plan, Slot

# Each collective, and the position of the argument that it writes to.
WRITTEN: dict[str, int | None] = {
    **dict.fromkeys(("send", "isend")),
    **dict.fromkeys(("recv", "irecv", "broadcast", "reduce", "scatter"), 0),
    **dict.fromkeys(("all_reduce", "all_reduce_coalesced", "all_to_all", "all_to_all_single"), 0),
    **dict.fromkeys(("all_gather", "all_gather_single", "all_gather_into_tensor"), 0),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"), 0),
    "gather": 1,
}
# The mode is handed the outermost decorator's function in some versions, an inner one in others.
COLLECTIVES = {
    layer: name
    for name in WRITTEN
    if hasattr(dist, name)
    for layer in layers_of(getattr(dist, name))
}
# The operators behind torch.distributed._functional_collectives, which return their result.
_FUNCTIONAL = {
    getattr(functional_collectives, name): name
    for name in (
        "all_reduce",
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "all_to_all_single",
        "broadcast",
    )
    if hasattr(functional_collectives, name)
}
COLLECTIVES |= _FUNCTIONAL


def takes_host_tensors(group: Any = None) -> bool:
    return "cpu" in backends(group)


def has_one_backend_for_all(group: Any = None) -> bool:
    """True for gloo. On `cuda:nccl,cpu:gloo`, ranks that disagree on the device would hang."""
    return takes_host_tensors(group) and len(set(backends(group).values())) == 1


@functools.cache
def _parameters(func: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(func).parameters)


def plan_collective(call: Call, own_device: torch.device, *, always_device: bool) -> Plan | None:
    operands = call.tensors()
    if all(tensor.device == own_device for tensor in operands.values()) or not is_distributed():
        return None
    if call.func in _FUNCTIONAL:
        return _plan_functional(call, own_device)
    name, parameters = COLLECTIVES[call.func], _parameters(call.func)
    group = (dict(zip(parameters, call.args, strict=False)) | call.kwargs).get("group")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if has_one_backend_for_all(group):
        if len({tensor.device for tensor in operands.values()}) == 1:
            return None
        own_device = torch.device("cpu")
    elif takes_host_tensors(group) and not always_device:
        return None
    moves = {slot: own_device for slot, tensor in operands.items() if tensor.device != own_device}
    position = WRITTEN[name]
    written = () if position is None else (position, parameters[position])
    return Plan(Kind.COLLECTIVE, name, operands, moves, tuple(s for s in moves if s.key in written))


def _plan_functional(call: Call, own_device: torch.device) -> Plan | None:
    tensor, group = call.args[0], call.args[-1]
    if isinstance(group, str):
        group = group_named(group)
    if takes_host_tensors(group) or tensor.is_meta:
        return None
    name = _FUNCTIONAL[call.func]
    return Plan(
        Kind.COLLECTIVE, name, {Slot(0): tensor}, {Slot(0): own_device}, result_device=tensor.device
    )


class PendingWork:
    """An asynchronous collective whose results are still to be copied back to the caller."""

    def __init__(self, work: Any, write_back: Callable[[], None]) -> None:
        self._work, self._write_back = work, functools.cache(write_back)

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        result = self._work.wait(*args, **kwargs)
        self._write_back()
        return result

    def is_completed(self) -> bool:
        return bool(self._work.is_completed() and self.wait() is not False)

    def get_future(self) -> Any:
        def finish(future: Any) -> Any:
            value = future.wait()
            self._write_back()
            return value

        return self._work.get_future().then(finish)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
