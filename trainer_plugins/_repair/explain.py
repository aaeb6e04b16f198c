"""Puts a planned repair into words."""

import ast
import inspect

import torch

from .._findings.edit import Edit
from .._findings.expression import running_node
from .._findings.finding import MAX_OPERANDS, Kind, Operand, describe
from .._findings.ledger import Explanation
from .._findings.site import Site
from .._torch_compat import OverloadPacket, schema_of
from . import source
from .call import Call, Plan, Slot
from .names import names
from .operations import destination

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


def public_name(name: str) -> str:
    return _PUBLIC_NAMES.get(name) or (name.strip("_") if name.startswith("__") else name)


def explain_collective(
    name: str, operands: list[Operand], code: str, edits: list[Edit]
) -> Explanation:
    return Explanation(
        f"{name}() got a tensor that is not on this rank's device",
        operands,
        f"create it on this rank's device, or move it first: {code}",
        edits,
    )


def explain(call: Call, plan: Plan, site: Site) -> Explanation:
    name, node = public_name(plan.operation), running_node(site)
    moved = list(plan.moves)[:MAX_OPERANDS]
    staying = [slot for slot in plan.operands if slot not in plan.moves][:MAX_OPERANDS]
    shown = {slot: t for slot, t in plan.operands.items() if slot in moved or slot in staying}
    arguments = source.expressions(site.code.co_filename, node, call, plan.operation)
    is_operator = bool(arguments) and source.is_operator(node)
    # A module has no `.device`, so it can be named only as what moves.
    code = arguments or names(site, node, shown, holders_of=plan.moves)
    labels = {slot: _label(call, plan, slot, is_operator) for slot in shown}
    operands = [describe(labels[slot], t, plan.moves.get(slot)) for slot, t in shown.items()]

    def appending(suffix: str, *, safe: bool) -> tuple[str, list[Edit]]:
        unnamed = f"call {suffix} on the tensor that it comes from"
        texts = [f"{code[slot]}{suffix}" if slot in code else unnamed for slot in moved]
        safe = safe and not plan.copy_back and all(slot in arguments for slot in plan.moves)
        edits = [code[slot].followed_by(suffix, safe=safe) for slot in moved if slot in code]
        return ", ".join(dict.fromkeys(texts)), list(dict.fromkeys(edits))

    if plan.kind is Kind.HOST:
        # An array from .numpy() may be written to, and then .cpu() would lose the write.
        text, edits = appending(".cpu()", safe=name not in ("numpy", "np.asarray"))
        fix = f"bring it to the host first: {text}"
        return Explanation(f"{name}() needs a tensor on the host", operands, fix, edits)
    if plan.kind is Kind.COLLECTIVE:
        return explain_collective(name, operands, *appending(".to(accelerator.device)", safe=False))

    which = " and ".join(labels[slot] for slot in moved)
    which = f"the {which} operand" if is_operator else f"`{which}`" if len(moved) == 1 else which
    anchor = staying and staying[0] in code and source.device_holder(code[staying[0]])
    written = destination(plan.operation, plan.operands)
    is_written_on_host = written is not None and plan.operands[written].is_cpu
    is_whole_fix = bool(anchor) and plan.result_device is None and not is_written_on_host
    # Python hands `host == parameter` to the parameter, with the operands swapped.
    is_safe = is_whole_fix and not isinstance(node, ast.Compare)
    text, edits = appending(f".to({anchor or 'accelerator'}.device)", safe=is_safe)
    fix = f"move {which}: {text}"
    if plan.result_device is not None:
        fix += ", and move the result back"
    elif written is not None and is_written_on_host:
        fix = f"create {code.get(written, 'the destination')} on the device, or {fix}"
    return Explanation(f"{name}() got tensors on different devices", operands, fix, edits)


def _label(call: Call, plan: Plan, slot: Slot, is_operator: bool) -> str:
    if isinstance(slot.key, str):
        name = slot.key
    else:
        known = ("left", "right") if is_operator else _positional_names(call, plan.operation)
        name = known[slot.key] if slot.key < len(known) else f"args[{slot.key}]"
    return name if slot.index is None else f"{name}[{slot.index}]"


def _positional_names(call: Call, name: str) -> tuple[str, ...]:
    if name in _ARGUMENT_NAMES:
        return _ARGUMENT_NAMES[name]
    if inspect.isfunction(call.func):
        parameters = inspect.signature(call.func).parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    packet = getattr(torch.ops.aten, name.strip("_"), None)
    if not isinstance(packet, OverloadPacket) or name == "where":
        return ()
    tensors = {slot.key for slot in call.tensors() if isinstance(slot.key, int)}
    for overload in packet.overloads():
        arguments = schema_of(getattr(packet, overload)).arguments
        if all(k < len(arguments) and "Tensor" in str(arguments[k].type) for k in tensors):
            return tuple("input" if a.name == "self" else a.name for a in arguments)
    return ()
