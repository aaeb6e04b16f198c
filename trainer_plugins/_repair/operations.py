"""Decides, before an operation runs, which of its operands have to move and where."""

from typing import Any

import torch
from torch import Tensor

from .._base.groups import is_distributed
from .._findings.finding import Kind
from .._torch_compat import base_of
from . import rules
from .call import Call, Plan, Slot, size_in_bytes

HOST = torch.device("cpu")
Operands = dict[Slot, Tensor]


def plan_operation(call: Call, own_device: torch.device, limit: float) -> Plan | None:
    """The repair for `call`, or None if the device accepts it.

    `own_device` is this rank's device, and `limit` the size in bytes above which a copy is avoided.
    """
    name = rules.operation_name(call.func)
    operands = call.tensors()
    if name is None or call.kwargs.get("device") is not None:
        return None
    if any(tensor.is_meta for tensor in operands.values()):
        return None
    if name in rules.HOST_ARGUMENTS:
        needed = {s: t for s, t in operands.items() if s.key in rules.HOST_ARGUMENTS[name]}
        return None if call.kwargs.get("force") else _towards(HOST, Kind.HOST, name, needed)
    if name in rules.GRADIENT_ARGUMENTS:
        return _plan_gradients(name, operands)
    if name in rules.INDEXING:
        return _plan_indexing(call, name, operands, limit)
    if name.startswith("_foreach_"):
        return _plan_lists(name, operands, own_device)

    operands = _checked_operands(name, operands)
    if len({tensor.device for tensor in operands.values()}) < 2:
        return None
    if name in rules.LOOKUPS and (plan := _plan_lookup(call, name, operands, limit)):
        return plan
    plan = _towards(
        _target_device(name, operands, own_device, limit), Kind.OPERATION, name, operands
    )
    if plan and name in rules.NORMALISING:
        first = next(iter(operands))
        statistics = [s for s in plan.moves if s != first and not operands[s].requires_grad]
        return plan._replace(copy_back=tuple(statistics))
    return plan


def _towards(device: torch.device, kind: Kind, name: str, operands: Operands) -> Plan | None:
    moves = {slot: device for slot, tensor in operands.items() if tensor.device != device}
    return Plan(kind, name, operands, moves) if moves else None


def destination(name: str, operands: Operands) -> Slot | None:
    """The slot that the operation writes its result to."""
    for slot in operands:
        if slot.key == "out":
            return slot
    return next(iter(operands), None) if rules.writes_first_argument(name) else None


def _checked_operands(name: str, operands: Operands) -> Operands:
    """The operands whose device matters."""
    written, family = destination(name, operands), name.removesuffix("_")
    slots = list(operands)
    if (
        name in rules.RECURRENT
        and Slot(1) in operands
        and not operands[Slot(1)].is_floating_point()
    ):
        slots.remove(Slot(1))
    if family == "index_fill":
        slots = slots[:2]
    if rules.takes_one_tensor(name):
        slots = [slot for slot in slots if slot in (slots[0], written) or slot.key == "out"]
    if family in rules.NO_SCALARS:
        return {slot: operands[slot] for slot in slots}
    exact = [written, *slots[:2]] if family in rules.FILLS else [written]
    if name in rules.EXPANDING and any(tensor.dim() for tensor in operands.values()):
        exact = [*slots]
    return {s: operands[s] for s in slots if s in exact or not _is_number(operands[s])}


def _is_number(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 0


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(base_of(tensor), torch.nn.Parameter)


def _target_device(
    name: str, operands: Operands, own_device: torch.device, limit: float
) -> torch.device:
    if (written := destination(name, operands)) is not None:
        return operands[written].device
    on_devices = [tensor for tensor in operands.values() if not tensor.is_cpu]
    for tensor in on_devices:
        if _is_weight(tensor):  # in a split model, parameters stay and activations move
            return tensor.device
    largest = max(on_devices, key=size_in_bytes)
    is_ours = any(tensor.device == own_device for tensor in on_devices) or is_distributed()
    return own_device if is_ours and size_in_bytes(largest) <= limit else largest.device


def _plan_lookup(call: Call, name: str, operands: Operands, limit: float) -> Plan | None:
    """Send the indices to a table that is large, or that the lookup renormalises in place."""
    table = next((tensor for tensor in operands.values() if tensor.is_floating_point()), None)
    if table is None:
        return None
    stays = call.kwargs.get("max_norm") is not None or call.kwargs.get("sparse")
    if table.is_cpu and (stays or _is_weight(table) or size_in_bytes(table) > limit):
        return _visit_table(table, name, operands)
    return _towards(table.device, Kind.OPERATION, name, operands) if not table.is_cpu else None


def _visit_table(table: Tensor, name: str, operands: Operands) -> Plan | None:
    asker = next(tensor.device for tensor in operands.values() if tensor.device != table.device)
    plan = _towards(table.device, Kind.OPERATION, name, operands)
    return plan and plan._replace(result_device=asker)


def _plan_indexing(call: Call, name: str, operands: Operands, limit: float) -> Plan | None:
    first = next(iter(operands))
    table = operands[first]
    value = next((slot for slot in operands if slot.key in (2, "values")), None)
    checked = {first: table}
    for slot, tensor in operands.items():
        # Brackets read a 0-dim index as a Python number, from any device.
        is_number = tensor.dim() == 0 and name.startswith("__")
        if slot not in (first, value) and not tensor.is_cpu and not is_number:
            checked[slot] = tensor
    is_advanced = not name.startswith("__") or _is_advanced(call.args[1])
    if value is not None and operands[value].dim() > 0 and is_advanced:  # else it is a copy_
        checked[value] = operands[value]

    others = [tensor.device for tensor in checked.values() if tensor.device != table.device]
    if not others:
        return None
    if rules.writes_first_argument(name) or not table.is_cpu:
        return _towards(table.device, Kind.OPERATION, name, checked)
    if size_in_bytes(table) > limit and value is None:
        return _visit_table(table, name, checked)
    return _towards(others[0], Kind.OPERATION, name, checked)


def _is_advanced(index: Any) -> bool:
    """Whether brackets select by tensor, list or array, and so do not give a view."""
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            return True
        if isinstance(part, bool | list | tuple | range) or getattr(part, "ndim", 0) > 0:
            return True
    return False


def _plan_gradients(name: str, operands: Operands) -> Plan | None:
    """Each gradient goes to its tensor. Autograd itself moves only one with no dimensions."""
    owners = {slot.index or 0: slot for slot in operands if slot.key == 0}
    checked: Operands = {}
    moves: dict[Slot, torch.device] = {}
    for slot, gradient in operands.items():
        owner = owners.get(slot.index or 0)
        if owner is None or slot.key not in rules.GRADIENT_ARGUMENTS[name]:
            continue
        if gradient.device != operands[owner].device and (gradient.dim() or name == "set_grad"):
            checked |= {owner: operands[owner], slot: gradient}
            moves[slot] = operands[owner].device
    return Plan(Kind.OPERATION, name, checked, moves) if moves else None


def _plan_lists(name: str, operands: Operands, own_device: torch.device) -> Plan | None:
    """A `_foreach` operation is one operation for each index, and each may have its own device."""
    checked: Operands = {}
    moves: dict[Slot, torch.device] = {}
    for index in sorted({slot.index for slot in operands if slot.index is not None}):
        row = _checked_operands(name, {s: t for s, t in operands.items() if s.index == index})
        if len({tensor.device for tensor in row.values()}) > 1:
            device = _target_device(name, row, own_device, float("inf"))
            checked |= row
            moves |= {slot: device for slot, tensor in row.items() if tensor.device != device}
    return Plan(Kind.OPERATION, name, checked, moves) if moves else None
