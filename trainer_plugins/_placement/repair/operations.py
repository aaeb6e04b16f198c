"""Decides, before an operation runs, which of its operands have to move and where."""

from collections import defaultdict

import torch
from torch import Tensor

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.groups import is_distributed
from trainer_plugins._core.torch_compat import base_of

from . import recorded, rules
from .call import Call, Plan, Slot, size_in_bytes
from .home import Home

HOST = torch.device("cpu")
Operands = dict[Slot, Tensor]
_PUTTING_A_SCALAR = "index_put_", "indices input values()", "values()"  # in the records


def plan_operation(call: Call, home: Home) -> Plan | None:
    """The repair for `call`, or None if the device accepts it."""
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
        return _plan_indexing(call, name, operands, home)
    if name.startswith("_foreach_"):
        return _plan_lists(call, name, operands, home)

    operands = _checked_operands(call, name, operands)
    if len({tensor.device for tensor in operands.values()}) < 2:
        return None
    if name in rules.LOOKUPS and (plan := _plan_lookup(call, name, operands, home)):
        return plan
    plan = _towards(_target_device(name, operands, home), Kind.OPERATION, name, operands)
    if plan and name in rules.NORMALISING:
        first = next(iter(operands))
        statistics = [s for s in plan.moves if s != first and not operands[s].requires_grad]
        return plan._replace(copy_back=tuple(statistics))
    return plan


def doubtful_scalars(call: Call) -> Operands:
    """Returns the 0-dim host operands, moved, on a device that may be stricter than CUDA.

    We have recorded what CUDA and Ascend accept. Any other device gets these moves to be safe.
    """
    operands = call.tensors()
    device = next((t.device for t in operands.values() if not (t.is_cpu or t.is_meta)), None)
    if device is None or recorded.knows(device.type):
        return {}
    name = rules.operation_name(call.func)
    if name is None or not recorded.has(name) or name in (*rules.HOST_ARGUMENTS, *rules.INDEXING):
        return {}
    written = destination(name, operands)
    if written is not None and operands[written].is_cpu:
        return {}
    lacking = torch.float64 if device.type == "mps" else None
    scalars = {s: t for s, t in operands.items() if _is_host_scalar(t) and t.dtype != lacking}
    return {slot: scalar.to(device) for slot, scalar in scalars.items()}


def _towards(device: torch.device, kind: Kind, name: str, operands: Operands) -> Plan | None:
    moves = {slot: device for slot, tensor in operands.items() if tensor.device != device}
    return Plan(kind, name, operands, moves) if moves else None


def destination(name: str, operands: Operands) -> Slot | None:
    """The slot that the operation writes its result to."""
    for slot in operands:
        if slot.key == "out":
            return slot
    return next(iter(operands), None) if rules.writes_first_argument(name) else None


def _checked_operands(call: Call, name: str, operands: Operands) -> Operands:
    """The operands whose device matters."""
    written = destination(name, operands)
    inputs = {slot: tensor for slot, tensor in operands.items() if slot.key != "out"}
    labels = recorded.labels(call, name, inputs)
    context, first = recorded.context(labels), next(iter(operands), None)
    kind = next((t.device.type for t in operands.values() if not t.is_cpu), "cpu")

    def may_stray(slot: Slot, tensor: Tensor, from_device: str) -> bool:
        if slot.key == "out" or (slot == written and name not in rules.LEGAL):
            return False
        places = recorded.other_places(kind, name, context, labels[slot])
        if places is not None:
            return (recorded.HOST if tensor.is_cpu else from_device) in places
        is_batch_sizes = name in rules.RECURRENT and slot.key == 1 and tensor.dtype == torch.int64
        is_number = slot != first and rules.takes_one_tensor(name)
        return name in rules.LEGAL or is_batch_sizes or is_number or _is_host_scalar(tensor)

    for from_device in (recorded.OTHER_DEVICE, recorded.ONLY_ONE_ON_A_DEVICE):
        checked = {s: t for s, t in operands.items() if not may_stray(s, t, from_device)}
        deciding = [operands[written]] if written in checked else checked.values()
        if not deciding or not all(tensor.is_cpu for tensor in deciding):
            break  # else the call runs on the host, where fewer operands may be on a device
    return checked


def _is_host_scalar(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 0


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(base_of(tensor), torch.nn.Parameter)


def _target_device(name: str, operands: Operands, home: Home) -> torch.device:
    if (written := destination(name, operands)) is not None:
        return operands[written].device
    on_devices = [tensor for tensor in operands.values() if not tensor.is_cpu]
    if not on_devices:
        return HOST
    if home.is_replica:
        return home.device
    for tensor in on_devices:
        if is_weight(tensor):  # in a split model, parameters stay and activations move
            return tensor.device
    largest = max(on_devices, key=size_in_bytes)
    is_ours = any(tensor.device == home.device for tensor in on_devices) or is_distributed()
    return home.device if is_ours and size_in_bytes(largest) <= home.limit else largest.device


def _plan_lookup(call: Call, name: str, operands: Operands, home: Home) -> Plan | None:
    """Send the indices to a table that is large, or that the lookup renormalises in place."""
    table = next((tensor for tensor in operands.values() if tensor.is_floating_point()), None)
    if table is None:
        return None
    stays = call.kwargs.get("max_norm") is not None or call.kwargs.get("sparse")
    is_away = table.is_cpu or (home.is_replica and table.device != home.device)
    if is_away and (stays or is_weight(table) or size_in_bytes(table) > home.limit):
        return _visit_table(table, name, operands)
    return None if is_away else _towards(table.device, Kind.OPERATION, name, operands)


def _visit_table(table: Tensor, name: str, operands: Operands) -> Plan | None:
    asker = next(tensor.device for tensor in operands.values() if tensor.device != table.device)
    plan = _towards(table.device, Kind.OPERATION, name, operands)
    return plan and plan._replace(result_device=asker)


def _plan_indexing(call: Call, name: str, operands: Operands, home: Home) -> Plan | None:
    first = next(iter(operands))
    table = operands[first]
    value = next((slot for slot in operands if slot.key in (2, "values")), None)
    checked = {first: table}
    # A write takes indices from any device, but the value's gradient is a read with the same ones.
    has_gradient = value is not None and operands[value].requires_grad and torch.is_grad_enabled()
    if name == "__getitem__" or has_gradient:
        for slot, tensor in operands.items():
            # Brackets read a 0-dim index as a Python number, from any device.
            if slot not in (first, value) and not tensor.is_cpu and tensor.dim():
                checked[slot] = tensor
    is_advanced = not name.startswith("__") or _is_advanced(call.args[1])
    places = recorded.other_places(table.device.type, *_PUTTING_A_SCALAR) or ()
    is_checked = value is not None and (operands[value].dim() or recorded.HOST not in places)
    if value is not None and is_checked and is_advanced:  # else it is a copy_
        checked[value] = operands[value]

    others = [tensor.device for tensor in checked.values() if tensor.device != table.device]
    if not others:
        return None
    is_pinned_elsewhere = home.is_replica and table.device != home.device
    if rules.writes_first_argument(name) or not (table.is_cpu or is_pinned_elsewhere):
        return _towards(table.device, Kind.OPERATION, name, checked)
    if size_in_bytes(table) > home.limit and value is None:
        return _visit_table(table, name, checked)
    return _towards(others[0], Kind.OPERATION, name, checked)


def _is_advanced(index: object) -> bool:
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


def _plan_lists(call: Call, name: str, operands: Operands, home: Home) -> Plan | None:
    """A `_foreach` operation is one operation for each index, and each may have its own device."""
    rows: dict[int | None, Operands] = defaultdict(dict)
    for slot, tensor in operands.items():
        rows[slot.index][slot] = tensor
    shared = rows.pop(None, {})
    checked: Operands = {}
    moves: dict[Slot, torch.device] = {}
    devices = set()
    for row in rows.values():
        row = _checked_operands(call, name.removeprefix("_foreach_"), row) or row
        devices.add(device := _target_device(name, row, home._replace(limit=float("inf"))))
        if strays := {slot: device for slot, tensor in row.items() if tensor.device != device}:
            checked |= row
            moves |= strays
    for slot, tensor in shared.items():
        if (device := _place_of_shared(call, name, tensor, devices)) != tensor.device:
            checked |= rows.get(0, {}) | {slot: tensor}
            moves[slot] = device
    return Plan(Kind.OPERATION, name, checked, moves) if moves else None


def _place_of_shared(
    call: Call, name: str, tensor: Tensor, devices: set[torch.device]
) -> torch.device:
    """Returns the device for the one tensor that a `_foreach` call applies to all its rows.

    These rules are not in the recording, because PyTorch's own samples have no such call.
    """
    family = name.removeprefix("_foreach_").removesuffix("_")
    if family in ("addcmul", "addcdiv"):  # it holds a factor for each row
        return HOST
    if family not in ("add", "mul", "div"):  # it is read as a number
        return tensor.device
    if len(devices) != 1:
        return HOST
    return HOST if tensor.is_cpu and "alpha" not in call.kwargs else next(iter(devices))
