"""Puts a planned repair into words."""

import ast
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import nn

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.finding import MAX_OPERANDS, Kind, Operand, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames, locals_of, package_of
from trainer_plugins._core.groups import is_distributed

from . import rules
from .call import Call, Plan, Slot
from .collectives import sends_objects
from .modules import named_tensors_of
from .operations import destination, is_weight
from .parameters import parameter_names

if TYPE_CHECKING:
    from .fixes.proposals import UsersLine

_PUBLIC_NAMES = {
    "__getitem__": "index",
    "__setitem__": "index_put",
    "__array__": "np.asarray",
    "_pack_padded_sequence": "pack_padded_sequence",
    "_pad_packed_sequence": "pad_packed_sequence",
}
_SPLIT = (
    ". A device_map has split the model, as TRL does by default with one that it loads. If it fits "
    'on one GPU, load it with device_map={"": 0}, which for TRL goes in model_init_kwargs'
)


def users_line(below: FrameType | None = None) -> "UsersLine":
    """A healthy run never comes here, and so never loads the code that writes edits."""
    from .fixes.proposals import UsersLine

    return UsersLine(below)


def public_name(name: str) -> str:
    return _PUBLIC_NAMES.get(name, name.strip("_") if name.startswith("__") else name)


def fix_text(action: str, edits: Sequence[Edit], site: Site, advice: str) -> str:
    """`action` with the edited code, or `advice` if there is no edit."""
    line = site.user[1] if site.user else site.line
    shown = []
    for edit in edits[:MAX_OPERANDS]:
        code = " ".join(edit.replacement.split())
        shown.append(code if edit.line <= line <= edit.end_line else f"{code} on line {edit.line}")
    return f"{action}: {', '.join(shown)}" if edits else advice


def explain_collective(
    name: str, operands: list[Operand], edits: list[Edit], site: Site
) -> Explanation:
    advice = "create it on this rank's device, or move it there first"
    if any(map(sends_objects, frames())):
        advice = "objects go through the current device: call torch.cuda.set_device(local_rank)"
    fix = fix_text("put it on this rank's device", edits, site, advice)
    problem = f"{name}() got a tensor that is not on this rank's device"
    return Explanation(problem, operands, fix, edits)


def explain(call: Call, plan: Plan, site: Site, own_device: torch.device) -> Explanation:
    name, line = public_name(plan.operation), users_line()
    moved = list(plan.moves)[:MAX_OPERANDS]
    staying = [slot for slot in plan.operands if slot not in plan.moves][:MAX_OPERANDS]
    is_direct = package_of(site.code.co_filename) is None
    is_an_operator = isinstance(line.node, ast.BinOp | ast.AugAssign | ast.Compare)
    has_sides = is_direct and is_an_operator and plan.operation not in rules.INDEXING
    # Python swaps `host == parameter`, and then the call's order is not the line's.
    has_sides &= not isinstance(line.node, ast.Compare) or len(set(map(type, call.args))) == 1
    shown = [slot for slot in plan.operands if slot in moved or slot in staying]
    labels = {slot: _label(call, plan, slot, has_sides) for slot in shown}
    operands = [describe(labels[s], plan.operands[s], plan.moves.get(s)) for s in shown]
    problem = f"{name}() got tensors on different devices"
    weights = [t for s in staying if is_weight(t := plan.operands[s]) and not t.is_cpu]
    if is_distributed() and any(weight.device != own_device for weight in weights):
        advice = (
            "the model is on another rank's GPU: where it is loaded, use this rank's device and no "
            "fixed index"
        )
        return Explanation(problem, operands, advice)

    edits = line.for_plan(call, plan, is_direct)
    if plan.kind is Kind.HOST:
        problem = f"{name}() needs a tensor on the host"
        advice = "bring it to the host first, with .cpu()"
        if plan.operation in rules.ARRAYS:
            problem += ", and a copy is read-only"
            advice += ". If the array is written to, write to the tensor itself"
        fix = fix_text("bring it to the host first", edits, site, advice)
        return Explanation(problem, operands, fix, edits)
    if plan.kind is Kind.COLLECTIVE:
        return explain_collective(name, operands, edits, site)

    which = " and ".join(labels[slot] for slot in moved)
    if has_sides:
        which = f"the {which} operand"
    elif len(moved) == 1:
        which = f"`{which}`"
    written = destination(plan.operation, plan.operands)
    if plan.copy_back or (written is not None and plan.operands[written].is_cpu):
        advice = "create what this call writes to on the device of its other operands"
    elif plan.is_in_replica:
        advice = "make it a buffer with register_buffer(), so that each replica has its own"
    else:
        advice = f"move {which} to the device of the other operands, where it is made"
    action = "move the index" if line.updates_by_index(plan) else f"move {which}"
    if plan.is_in_replica:
        action = f"so that each replica has its own, use register_buffer() or {action}"
    fix = fix_text(action, edits, site, advice) + line.advice()
    is_between_gpus = not any(tensor.is_cpu for tensor in plan.operands.values())
    if is_between_gpus and not (is_direct or edits) and _runs_a_split_model():
        fix += _SPLIT
    return Explanation(problem, operands, fix, edits)


def explain_module(
    module: nn.Module, entry: FrameType, site: Site, device: torch.device, advice: str | None
) -> Explanation:
    """`entry` is the module's outermost frame, and `site` the line that called it."""
    line, name = users_line(entry.f_back), type(module).__name__
    edits = [] if advice else line.for_module(module, device)
    if (code := line.code_of(module)) is not None:
        name = f"`{ast.unparse(code)}`, a {name},"
    advice = advice or "move it to this rank's device once, where it is created"
    return Explanation(
        f"{name} is on the host and got inputs on {device}",
        [describe(*next(named_tensors_of(module)), device)],
        fix_text("move it", edits, site, advice) + line.advice(),
        edits,
    )


def _runs_a_split_model() -> bool:
    values = (value for frame in frames() for value in locals_of(frame).values())
    models = (value for value in values if issubclass(type(value), nn.Module))
    return any(len({*getattr(model, "hf_device_map", {}).values()}) > 1 for model in models)


def _label(call: Call, plan: Plan, slot: Slot, has_sides: bool) -> str:
    if has_sides and slot.key in (0, 1):
        name = "right" if slot.key else "left"
    else:
        keys = frozenset(key for key, _ in call.tensors())
        name = parameter_names(call.func, plan.operation, keys)[slot.key]
    return name if slot.index is None else f"{name}[{slot.index}]"
