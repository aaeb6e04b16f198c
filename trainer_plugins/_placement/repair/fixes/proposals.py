"""Chooses what to edit for each kind of repair."""

import ast
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.frames import users_frame
from trainer_plugins._core.syntax import node_running_in

from .. import modules, rules
from ..call import Call, Plan, Slot
from . import edits, flow, syntax
from .expression import Expression
from .other_paths import can_be_moved
from .values import Scope

_MAX_SEARCHED = 64  # operands, each of which is looked for in all that the line passes
_ARRAY_WRITERS = ("shuffle", "copyto", "putmask", "fill_diagonal", "place", "put", "from_numpy")


class UsersLine:
    """Proposes edits for the user's nearest running line. `node` is None if its source is gone."""

    def __init__(self, below: Any = None) -> None:
        frame = users_frame(below)
        self.node: Any = frame and node_running_in(frame)
        self.scope: Any = Scope(frame) if frame and self.node else None

    def advice(self) -> str:
        """Returns a sentence on a better place for the move, if the edits have found one."""
        places = self.scope.better_places[:1] if self.scope else []
        words = ". If no other use needs it on the host, the better place is line {}: {}"
        return "".join(words.format(e.line, " ".join(e.replacement.split())) for e in places)

    def for_plan(self, call: Call, plan: Plan, is_direct: bool) -> list[Edit]:
        """All the edits that the repair stands for, or none."""
        if self.node is None:
            return []
        direct = {}
        if is_direct:
            direct = syntax.direct_arguments(self.scope, self.node, call, plan.operation)
        near = [*(code for slot, code in direct.items() if slot not in plan.moves), self.node]
        if self.updates_by_index(plan):
            if Slot(0) not in direct:
                return []
            moves = {s: plan.operands[Slot(0)].device for s in plan.operands if s.key == 1}
            plan, near = plan._replace(moves=moves, result_device=None), [direct[Slot(0)]]
        made: dict[int, Edit | None] = {}
        for slot in plan.moves:
            if id(direct.get(slot)) in made:  # another item of the same list
                continue
            is_searchable = slot in direct or len(plan.moves) <= _MAX_SEARCHED
            found = self._source_of(call, plan, slot, direct) if is_searchable else None
            if found is None:
                return []
            if id(found[0]) not in made:
                made[id(found[0])] = self._edit(plan, slot, *found, near)
        if plan.result_device is not None:
            made[0] = self._bringing_back(plan.result_device)
        return list(dict.fromkeys(filter(None, made.values()))) if all(made.values()) else []

    def updates_by_index(self, plan: Plan) -> bool:
        """Whether it is like `counts[labels] += 1`, where moving the table loses the write."""
        is_stored = isinstance(getattr(self.node, "ctx", None), ast.Store)
        is_updated = is_stored or isinstance(self.node, ast.AugAssign)
        return plan.operation == "__getitem__" and is_updated

    def _source_of(
        self, call: Call, plan: Plan, slot: Slot, direct: dict[Slot, ast.expr]
    ) -> tuple[ast.expr, object] | None:
        tensor = plan.operands[slot]
        if slot not in direct:
            if plan.kind is Kind.HOST and (only := self._only_argument()):
                return only, tensor
            return syntax.indirect_argument(self.scope, self.node, tensor)
        code = direct[slot]
        if slot.index is None or isinstance(code.parent, ast.List | ast.Tuple):  # type: ignore[attr-defined]
            return code, tensor
        if len(set(plan.moves.values())) > 1 or plan.operation.startswith("_foreach"):
            return None  # its items may belong on several devices
        return code, call.args[slot.key] if isinstance(slot.key, int) else call.kwargs[slot.key]

    def _only_argument(self) -> ast.expr | None:
        """Returns the argument of a call like `np.mean(x * 2)`, where NumPy converts a tensor."""
        match self.node:
            case ast.Call(func, [only]) if ast.unparse(func).startswith(("np.", "numpy.")):
                is_a_list = isinstance(only, ast.List | ast.ListComp | ast.Tuple | ast.Starred)
                if not (is_a_list or isinstance(self.scope.value(only), list | tuple)):
                    return only
        return None

    def _edit(
        self, plan: Plan, slot: Slot, code: ast.expr, value: Any, near: list[Any]
    ) -> Edit | None:
        if plan.kind is Kind.HOST:
            is_lost = plan.operation in rules.ARRAYS and _may_be_written(self.node)
            if is_lost or not (isinstance(value, Tensor) and can_be_moved(self.scope, code)):
                return None
            return Expression(self.scope.file, code).followed_by(".cpu()")
        if isinstance(value, nn.Module) and not modules.can_follow_its_inputs(value):
            return None
        is_written = slot in plan.copy_back or slot.key == "out"
        is_written |= plan.operation == "set_grad" and isinstance(code, ast.Name | ast.Attribute)
        is_written &= not isinstance(value, nn.Module)
        return edits.move(self.scope, code, value, plan.moves[slot], near, is_written=is_written)

    def _bringing_back(self, device: torch.device) -> Edit | None:
        if not isinstance(node := self.node, ast.Call | ast.Subscript):
            return None
        target = edits.device_code(self.scope, node, device, [node])
        return Expression(self.scope.file, node).appending(f".to({target})") if target else None

    def code_of(self, module: nn.Module) -> ast.expr | None:
        """Returns the expression by which the line calls the module."""
        if not isinstance(self.node, ast.Call):
            return None
        callees = self.node.func, getattr(self.node.func, "value", None)
        return next((c for c in callees if c and self.scope.value(c) is module), None)

    def for_module(self, module: nn.Module, device: torch.device) -> list[Edit]:
        node, code = self.node, self.code_of(module)
        edit = code and edits.move(self.scope, code, module, device, [*node.args, *node.keywords])
        return [edit] if edit else []

    def for_first_argument(
        self, prefixes: tuple[str, ...], value: object, device: torch.device
    ) -> list[Edit]:
        """Moves the first argument, if the line itself calls a method like `gather_for_metrics`."""
        match self.node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [first, *_]) if (
                name.startswith(prefixes) and not isinstance(first, ast.Starred)
            ):
                if isinstance(value, Tensor | list | tuple | dict):
                    edit = edits.move(self.scope, first, value, device, [])
                    return [edit] if edit else []
        return []


def _may_be_written(array: Any) -> bool:
    """Whether the code writes to the array that this node gives, or to the name that it gets."""
    arrays, parent = [array], array.parent
    if isinstance(parent, ast.Assign):
        file, names = flow.file_of(array), {ast.unparse(target) for target in parent.targets}
        keys = (f".{name.rpartition('.')[2]}" if "." in name else name for name in names)
        found = (node for key in keys for node in flow.mentions(file, key))
        arrays = [node for node in found if ast.unparse(node) in names]
    return any(map(_is_written, arrays))


def _is_written(array: Any) -> bool:
    match array.parent:
        case ast.Subscript(target, _, ast.Store() | ast.Del()) | ast.AugAssign(target):
            return target is array
        case ast.Attribute(attr="fill" | "sort" | "put") | ast.keyword("out"):
            return True
        case ast.Call(function):
            return ast.unparse(function).endswith(_ARRAY_WRITERS)
    return False
