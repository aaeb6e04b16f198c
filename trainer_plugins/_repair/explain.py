"""Puts a planned repair into words."""

import inspect
from typing import NamedTuple

import torch

from .._report import Operand
from .call import Call, Plan, Slot
from .operations import destination
from .source import Site, device_holder

_MAX_ROWS = 6
_PUBLIC_NAMES = {
    "__getitem__": "index",
    "__setitem__": "index_put",
    "__array__": "np.asarray",
    "_pack_padded_sequence": "pack_padded_sequence",
    "_pad_packed_sequence": "pad_packed_sequence",
}
_ARGUMENT_NAMES = {
    "__getitem__": ("tensor", "index"),
    "__setitem__": ("tensor", "index", "value"),
    "_pack_padded_sequence": ("input", "lengths"),
    "_pad_packed_sequence": ("data", "batch_sizes"),
    "set_grad": ("tensor", "gradient"),
    "numpy": ("tensor",),
    "__array__": ("tensor",),
}
device_names: dict[str, str] = {}  # device types to show under another name


class Explanation(NamedTuple):
    problem: str
    operands: list[Operand]
    fix: str


def public_name(name: str) -> str:
    return _PUBLIC_NAMES.get(name) or (name.strip("_") if name.startswith("__") else name)


def show(device: torch.device) -> str:
    return str(device).replace(device.type, device_names.get(device.type, device.type))


def describe(name: str, tensor: torch.Tensor, target: torch.device | None = None) -> Operand:
    dtype = str(tensor.dtype).removeprefix("torch.")
    shape = [] if tensor.is_nested else list(tensor.shape)
    return Operand(name, dtype, shape, show(tensor.device), show(target) if target else None)


def explain_collective(name: str, operands: list[Operand], edit: str) -> Explanation:
    return Explanation(
        f"{name}() got a tensor that is not on this rank's device",
        operands,
        f"create it on this rank's device, or move it first: {edit}",
    )


def explain(call: Call, plan: Plan, site: Site) -> Explanation:
    name = public_name(plan.operation)
    code, is_operator = site.expressions(call, plan.operation)
    # A module has no `.device`, so it can be named only as what moves.
    code = code or site.names(plan.operands, holders_of=plan.moves)
    labels = {slot: _label(call, plan, slot, is_operator) for slot in plan.operands}
    moved = list(plan.moves)[:_MAX_ROWS]
    staying = [slot for slot in plan.operands if slot not in plan.moves][:_MAX_ROWS]
    operands = [
        describe(labels[slot], tensor, plan.moves.get(slot))
        for slot, tensor in plan.operands.items()
        if slot in moved or slot in staying
    ]

    def edits(suffix: str) -> str:
        unnamed = f"call {suffix} on the tensor that it comes from"
        return ", ".join(dict.fromkeys(code[s] + suffix if s in code else unnamed for s in moved))

    if plan.kind == "host":
        fix = f"bring it to the host first: {edits('.cpu()')}"
        return Explanation(f"{name}() needs a tensor on the host", operands, fix)
    if plan.kind == "collective":
        return explain_collective(name, operands, edits(".to(accelerator.device)"))

    which = " and ".join(labels[slot] for slot in moved)
    which = f"the {which} operand" if is_operator else f"`{which}`" if len(moved) == 1 else which
    anchor = staying and staying[0] in code and device_holder(code[staying[0]])
    target = f"{anchor or 'accelerator'}.device"
    fix = f"move {which}: {edits(f'.to({target})')}"
    written = destination(plan.operation, plan.operands)
    if plan.result_device is not None:
        fix += ", and move the result back"
    elif written is not None and plan.operands[written].is_cpu:
        fix = f"create {code.get(written, 'the destination')} on the device, or {fix}"
    return Explanation(f"{name}() got tensors on different devices", operands, fix)


def _label(call: Call, plan: Plan, slot: Slot, is_operator: bool) -> str:
    if isinstance(slot.key, str):
        name = slot.key
    else:
        names = ("left", "right") if is_operator else _positional_names(call, plan.operation)
        name = names[slot.key] if slot.key < len(names) else f"args[{slot.key}]"
    return name if slot.index is None else f"{name}[{slot.index}]"


def _positional_names(call: Call, name: str) -> tuple[str, ...]:
    if name in _ARGUMENT_NAMES:
        return _ARGUMENT_NAMES[name]
    if inspect.isfunction(call.func):
        parameters = inspect.signature(call.func).parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    packet = getattr(torch.ops.aten, name.strip("_"), None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name == "where":
        return ()
    tensors = {slot.key for slot in call.tensors() if isinstance(slot.key, int)}
    for overload in packet.overloads():
        arguments = getattr(packet, overload)._schema.arguments
        if all(k < len(arguments) and "Tensor" in str(arguments[k].type) for k in tensors):
            return tuple("input" if a.name == "self" else a.name for a in arguments)
    return ()
