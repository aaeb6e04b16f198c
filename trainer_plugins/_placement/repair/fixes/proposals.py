"""Chooses what to edit for each kind of repair."""

import ast
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.frames import frames, package_of

from .. import modules, rules
from ..call import Call, Plan, Slot
from . import edits, flow, syntax
from .expression import Expression, node_running_in
from .other_paths import can_be_moved
from .values import Scope

_MOST_SEARCHED = 64  # operands, each of which is looked for in all that the line passes
_ARRAY_WRITERS = ("shuffle", "copyto", "putmask", "fill_diagonal", "place", "put", "from_numpy")


class UsersLine:
    """The user's nearest running line, through which every edit is found."""

    def __init__(self, below: Any = None) -> None:
        frame = next((f for f in frames(below) if package_of(f.f_code.co_filename) is None), None)
        self.node: Any = frame and node_running_in(frame)
        self.scope: Any = Scope(frame) if frame and self.node else None

    def advice(self) -> str:
        """Follows the fix, once its edits have been chosen."""
        places = self.scope.better_places[:1] if self.scope else []
        words = ". If no other use needs it on the host, the better place is line {}: {}"
        return "".join(words.format(e.line, " ".join(e.replacement.split())) for e in places)

    def for_plan(self, call: Call, plan: Plan, is_direct: bool) -> list[Edit]:
        """All the edits that the repair stands for, or none."""
        if self.node is None:
            return []
        direct = (
            syntax.direct_arguments(self.scope, self.node, call, plan.operation)
            if is_direct
            else {}
        )
        near = [*(code for slot, code in direct.items() if slot not in plan.moves), self.node]
        if self.updates_by_index(plan):
            if Slot(0) not in direct:
                return []
            moves = {s: plan.operands[Slot(0)].device for s in plan.operands if s.key == 1}
            plan, near = plan._replace(moves=moves, result_device=None), [direct[Slot(0)]]
        made: dict[int, Edit | None] = {}
        for slot, device in plan.moves.items():
            if id(direct.get(slot)) in made:  # another item of the same list
                continue
            is_searchable = slot in direct or len(plan.moves) <= _MOST_SEARCHED
            found = self._source_of(call, plan, slot, direct) if is_searchable else None
            if found is None:
                return []
            if id(found[0]) not in made:
                made[id(found[0])] = self._edit(plan, slot, *found, device, near)
        if plan.result_device is not None:
            made[0] = self._bringing_back(plan.result_device)
        return list(dict.fromkeys(filter(None, made.values()))) if all(made.values()) else []

    def updates_by_index(self, plan: Plan) -> bool:
        """As in `counts[labels] += 1`, where a moved table would take the write with it."""
        is_stored = isinstance(getattr(self.node, "ctx", None), ast.Store)
        return plan.operation == "__getitem__" and (
            is_stored or isinstance(self.node, ast.AugAssign)
        )

    def _source_of(
        self, call: Call, plan: Plan, slot: Slot, direct: dict[Slot, ast.expr]
    ) -> tuple[ast.expr, object] | None:
        tensor = plan.operands[slot]
        if slot not in direct:
            only = self._only_argument() if plan.kind is Kind.HOST else None
            return (
                (only, tensor) if only else syntax.indirect_argument(self.scope, self.node, tensor)
            )
        code = direct[slot]
        is_the_list = slot.index is not None and not _is_an_item(code)
        if not is_the_list:
            return code, tensor
        if len(set(plan.moves.values())) > 1 or plan.operation.startswith("_foreach"):
            return None  # its items may belong on several devices
        return code, call.args[slot.key] if isinstance(slot.key, int) else call.kwargs[slot.key]

    def _only_argument(self) -> ast.expr | None:
        """As in `np.mean(x * 2)`, where NumPy asks the tensor for an array."""
        node = self.node
        is_numpy = isinstance(node, ast.Call) and ast.unparse(node.func).startswith(
            ("np.", "numpy.")
        )
        is_one = (
            is_numpy
            and len(node.args) == 1
            and not isinstance(self.scope.value(node.args[0]), list | tuple)
        )
        return (
            node.args[0]
            if is_one
            and not isinstance(node.args[0], ast.List | ast.ListComp | ast.Tuple | ast.Starred)
            else None
        )

    def _edit(
        self,
        plan: Plan,
        slot: Slot,
        code: ast.expr,
        value: Any,
        device: torch.device,
        near: list[Any],
    ) -> Edit | None:
        if plan.kind is Kind.HOST:
            is_lost = plan.operation in rules.ARRAYS and _may_be_written(self.node)
            return (
                None
                if is_lost or not (isinstance(value, Tensor) and can_be_moved(self.scope, code))
                else Expression(self.scope.file, code).followed_by(".cpu()")
            )
        if isinstance(value, nn.Module) and not modules.can_follow_its_inputs(value):
            return None
        is_written = slot in plan.copy_back or slot.key == "out"
        is_written |= plan.operation == "set_grad" and isinstance(code, ast.Name | ast.Attribute)
        is_written &= not isinstance(value, nn.Module)
        return edits.move(self.scope, code, value, device, near, is_written=is_written)

    def _bringing_back(self, device: torch.device) -> Edit | None:
        node = self.node
        target = isinstance(node, ast.Call | ast.Subscript) and edits.device_code(
            self.scope, node, device, [node]
        )
        return Expression(self.scope.file, node).appending(f".to({target})") if target else None

    def code_of(self, module: nn.Module) -> ast.expr | None:
        """The expression by which the line calls it."""
        node = self.node
        called = (
            [node.func, getattr(node.func, "value", None)] if isinstance(node, ast.Call) else []
        )
        return next((c for c in called if c and self.scope.value(c) is module), None)

    def for_module(self, module: nn.Module, device: torch.device) -> list[Edit]:
        node, code = self.node, self.code_of(module)
        edit = code and edits.move(self.scope, code, module, device, [*node.args, *node.keywords])
        return [edit] if edit else []

    def for_first_argument(
        self, prefixes: tuple[str, ...], value: object, device: torch.device
    ) -> list[Edit]:
        """For a method such as `gather_for_metrics`, if the line calls it itself."""
        match self.node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [first, *_]) if (
                name.startswith(prefixes) and not isinstance(first, ast.Starred)
            ):
                if isinstance(value, Tensor | list | tuple | dict):
                    edit = edits.move(self.scope, first, value, device, [])
                    return [edit] if edit else []
        return []


def _is_an_item(code: Any) -> bool:
    return isinstance(code.parent, ast.List | ast.Tuple)


def _may_be_written(array: Any) -> bool:
    """Whether the code writes to the array that this node gives, or to the name that it gets."""
    arrays, parent = [array], array.parent
    if isinstance(parent, ast.Assign):
        file, names = flow.file_of(array), {ast.unparse(target) for target in parent.targets}
        keys = (f".{name.rpartition('.')[2]}" if "." in name else name for name in names)
        found = (node for key in keys for node in flow.mentions(file, key))
        arrays = [node for node in found if ast.unparse(node) in names]
    for node in arrays:
        user: Any = node.parent
        is_stored = (
            isinstance(user, ast.Subscript)
            and user.value is node
            and not isinstance(user.ctx, ast.Load)
        )
        is_updated = isinstance(user, ast.AugAssign) and user.target is node
        is_filled = (
            getattr(user, "attr", None) in ("fill", "sort", "put")
            or getattr(user, "arg", None) == "out"
        )
        is_handed_over = isinstance(user, ast.Call) and ast.unparse(user.func).endswith(
            _ARRAY_WRITERS
        )
        if is_stored or is_updated or is_filled or is_handed_over:
            return True
    return False
