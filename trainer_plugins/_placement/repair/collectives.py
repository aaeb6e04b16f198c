"""Decides which tensors of a collective have to travel to this rank's device."""

import functools
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.frames import frames, layers_of, package_of
from trainer_plugins._core.groups import backends
from trainer_plugins._core.torch_compat import (
    address_of,
    functional_collectives,
    group_named,
    map_tensors,
)

from .call import Call, Plan, Slot

# Each collective, and the position of the argument that it writes to.
WRITTEN: dict[str, int | None] = {
    **dict.fromkeys(("send", "isend")),
    **dict.fromkeys(("recv", "irecv", "broadcast", "reduce", "scatter"), 0),
    **dict.fromkeys(("all_reduce", "all_reduce_coalesced", "all_to_all", "all_to_all_single"), 0),
    **dict.fromkeys(("all_gather", "all_gather_single", "all_gather_into_tensor"), 0),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"), 0),
    **dict.fromkeys(("gather", "gather_single", "gather_into_tensor"), 1),
}
# The mode is handed the outermost decorator's function in some versions, an inner one in others.
COLLECTIVES = {
    layer: name
    for name in WRITTEN
    if hasattr(dist, name)
    for layer in layers_of(getattr(dist, name))
}
# The operators behind torch.distributed._functional_collectives, which return their result.
_RETURNING = """
    all_reduce all_gather_into_tensor reduce_scatter_tensor all_to_all_single broadcast
    gather reduce scatter
    all_reduce_coalesced all_gather_into_tensor_coalesced reduce_scatter_tensor_coalesced
"""
_FUNCTIONAL = {
    getattr(functional_collectives, name): name
    for name in _RETURNING.split()
    if hasattr(functional_collectives, name)
}
COLLECTIVES |= _FUNCTIONAL


def takes_host_tensors(group: Any = None) -> bool:
    return "cpu" in backends(group)


def has_one_backend_for_all(group: Any = None) -> bool:
    """True for gloo. On `cuda:nccl,cpu:gloo`, ranks that disagree on the device would hang."""
    return takes_host_tensors(group) and len(set(backends(group).values())) == 1


@functools.cache
def _parameters(func: Method) -> list[str]:
    return list(inspect.signature(func).parameters)


def plan_collective(call: Call, device_of_type: Callable[[str], torch.device]) -> Plan | None:
    """`device_of_type` gives this rank's device, for the type that the group works on."""
    operands, is_functional = call.tensors(), call.func in _FUNCTIONAL
    name = COLLECTIVES[call.func]
    if is_functional:
        group = group_named(call.args[-1]) if isinstance(call.args[-1], str) else call.args[-1]
    else:
        arguments = dict(zip(_parameters(call.func), call.args, strict=False)) | call.kwargs
        group = arguments.get("group")
    if group == dist.GroupMember.NON_GROUP_MEMBER or any(t.is_meta for t in operands.values()):
        return None
    if has_one_backend_for_all(group):
        if len({tensor.device for tensor in operands.values()}) == 1:
            return None
        device = torch.device("cpu")
    elif takes_host_tensors(group) and not _must_meet_on_the_device():
        return None
    else:
        device = device_of_type(next(kind for kind in backends(group) if kind != "cpu"))
    if not (moves := {slot: device for slot, t in operands.items() if t.device != device}):
        return None
    if is_functional:
        # The edit that we propose brings a single result back. A list has no device.
        back = getattr(call.args[0], "device", None)
        return Plan(Kind.COLLECTIVE, name, operands, moves, result_device=back)
    position = WRITTEN[name]
    written = () if position is None else (position, _parameters(call.func)[position])
    return Plan(Kind.COLLECTIVE, name, operands, moves, tuple(s for s in moves if s.key in written))


def sends_objects(frame: FrameType) -> bool:
    """Whether it runs one of torch's collectives for pickles, such as `all_gather_object`."""
    return package_of(frame.f_code.co_filename) == "torch" and "object" in frame.f_code.co_name


def _must_meet_on_the_device() -> bool:
    """Ranks call accelerate's collectives with tensors from wherever, and must still meet."""
    for frame in frames():
        package = package_of(frame.f_code.co_filename)
        if sends_objects(frame):
            return False  # torch sends pickles through the host, on every rank alike
        if package not in ("trainer_plugins", "torch", "python"):
            return package == "accelerate"
    return False


def run_plan(call: Call, plan: Plan, receiving: "PendingReceives") -> Any:
    moved = plan.move()
    result = call.replacing(moved).run()
    if call.func in _FUNCTIONAL:
        sources = iter(plan.operands.values())  # Each result goes to where its input was.
        wait = functional_collectives.wait_tensor
        return map_tensors(lambda tensor: wait(tensor).to(next(sources).device), result)
    if not (plan.copy_back and hasattr(result, "wait")):
        plan.write_back(moved)
        return result
    receiving.append(handle := Handle(result, plan, moved, receiving))
    # The caller may never wait for this handle. But two ranks that both receive first would hang.
    if plan.operation != "irecv":
        handle.wait()
    return handle


class PendingReceives(list["Handle"]):
    """The receives that have not reached the caller's tensor yet."""

    def deliver_to(self, call: Call) -> None:
        """Waits for each receive whose memory `call` uses."""
        used = {_memory(t) for t in call.tensors().values() if t.layout == torch.strided}
        for receipt in [receipt for receipt in self if receipt.memory in used]:
            receipt.wait()


def _memory(tensor: torch.Tensor) -> int:
    return address_of(tensor.untyped_storage())


class Handle:
    """Wraps the work of an asynchronous call that writes to copies of the caller's tensors.

    `wait` copies them back. The work's results are the caller's own tensors, since a callback
    may go on to change them in place.
    """

    def __init__(
        self, work: Any, plan: Plan, moved: dict[Slot, torch.Tensor], pending: PendingReceives
    ) -> None:
        self._work, self._plan, self._moved, self._pending = work, plan, moved, pending
        self.memory = _memory(plan.operands[plan.copy_back[0]])

    def wait(self, *args: object, **kwargs: object) -> Any:
        if self not in self._pending:
            return True
        result = self._work.wait(*args, **kwargs)
        self._pending.remove(self)
        self._plan.write_back(self._moved)
        return result

    def is_completed(self) -> bool:
        return self not in self._pending or bool(self._work.is_completed() and self.wait())

    def result(self) -> object:
        return self._delivered(self._work.result())

    def get_future(self) -> Any:
        return self._work.get_future().then(lambda future: self._delivered(future.value()))

    def _delivered(self, results: object) -> object:
        self.wait()
        own = {id(self._moved[slot]): self._plan.operands[slot] for slot in self._plan.copy_back}
        return map_tensors(lambda tensor: own.get(id(tensor), tensor), results)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
