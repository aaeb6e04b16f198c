"""Puts a planned repair into words."""

import ast
from types import FrameType

import torch
from torch import nn

from .._findings.edit import Edit
from .._findings.expression import called_function, running_node
from .._findings.finding import MAX_OPERANDS, Kind, Operand, describe
from .._findings.ledger import Explanation
from .._findings.site import Site
from . import rules, source
from .call import Call, Plan, Slot
from .modules import named_tensors_of
from .names import names
from .operations import destination
from .parameters import parameter_names

_PUBLIC_NAMES = {
    "__getitem__": "index",
    "__setitem__": "index_put",
    "__array__": "np.asarray",
    "_pack_padded_sequence": "pack_padded_sequence",
    "_pad_packed_sequence": "pad_packed_sequence",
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
        text, edits = appending(".cpu()", safe=plan.operation not in rules.ARRAYS)
        problem = f"{name}() needs a tensor on the host"
        if plan.operation in rules.ARRAYS:
            problem += ", and a copy is read-only"
        return Explanation(problem, operands, f"bring it to the host first: {text}", edits)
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
    elif plan.is_in_replica:
        advice = "make it a buffer with register_buffer(), so that each replica has its own, or"
        fix = f"under nn.DataParallel, {advice} {fix}"
    return Explanation(f"{name}() got tensors on different devices", operands, fix, edits)


def explain_module(
    module: nn.Module, entry: FrameType, site: Site, device: torch.device, fix: str | None
) -> Explanation:
    """`entry` is the module's outermost frame, and `site` the line that called it."""
    called = called_function(site)
    if called and getattr(called.node, "attr", None) == entry.f_code.co_name:
        called = called._replace(node=called.node.value)  # type: ignore[attr-defined]
    suffix = ".to(accelerator.device)"
    return Explanation(
        f"{type(module).__name__} is on the host and got inputs on {device}",
        [describe(*next(named_tensors_of(module)), device)],
        fix or f"move it once, where it is created: {called or 'module'}{suffix}",
        [called.followed_by(suffix, safe=False)] if called and not fix else [],
    )


def _label(call: Call, plan: Plan, slot: Slot, is_operator: bool) -> str:
    if is_operator and slot.key in (0, 1):
        name = "right" if slot.key else "left"
    else:
        keys = frozenset(key for key, _ in call.tensors())
        name = parameter_names(call.func, plan.operation, keys)[slot.key]
    return name if slot.index is None else f"{name}[{slot.index}]"
