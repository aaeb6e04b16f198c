"""Writes the edit that brings one expression's value to a device."""

import ast
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.syntax import ancestors

from ..aliases import is_aliased
from .creation import Creation, creation_of
from .expression import Expression
from .other_paths import can_be_moved, gives_the_device
from .values import Scope, entries_of

# A random factory is not here: on another device it would draw other numbers.
_FACTORIES = ("zeros", "ones", "full", "empty", "eye", "arange", "linspace", "tensor", "as_tensor")
_MAKES_A_TENSOR = re.compile(r"(zeros|ones|full|empty|rand\w*)(_like)?|eye|arange|\w+space|tensor")


def move(
    scope: Scope,
    node: ast.expr,
    value: object,
    device: torch.device,
    near: Iterable[ast.AST],
    *,
    is_written: bool = False,
) -> Edit | None:
    """Returns the edit that brings the value of `node` to `device`, or None if none is safe.

    The device is named after a tensor in `near`, if there is one. A value that the call writes to
    cannot be copied on the faulty line, so it must be made on the device.
    """
    while isinstance(node, ast.UnaryOp):  # `-logps` is on the device of `logps`
        node = node.operand
    if isinstance(value, Tensor | nn.Module) and not can_be_moved(scope, node):
        return None
    here = None if is_written else _on_the_line(scope, node, value, device, near)
    creation = creation_of(scope, node, device) if isinstance(value, Tensor | nn.Module) else None
    there = _where_it_is_made(scope, creation, value) if creation and device.type != "cpu" else None
    if creation is None or there is None:
        return here
    # Another use may lie on a path that has not run, and may need the value on the host.
    if creation.is_used_elsewhere:
        if is_written or isinstance(value, nn.Module):
            scope.better_places.append(there)
        return here
    return dataclasses.replace(there, fallback=here)


def _where_it_is_made(scope: Scope, creation: Creation, value: object) -> Edit | None:
    made = creation.assignment.value
    # A copy of a view, of an array's tensor or of a second name would miss later updates.
    if isinstance(value, Tensor) and (is_aliased(value) or not _is_fresh(made)):
        return None
    if creation.device is None:
        return _as_buffer(scope.file, creation.assignment)
    is_leaf = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    edit = _with_device_argument(scope, made, creation.device)
    return edit or (None if is_leaf else _with_to(scope.file, made, creation.device))


def _on_the_line(
    scope: Scope, node: ast.expr, value: object, device: torch.device, near: Iterable[ast.AST]
) -> Edit | None:
    if (target := device_code(scope, node, device, near)) is None:
        return None
    if isinstance(value, nn.Module):
        # Weights that are moved in inference mode could never be trained again.
        return None if torch.is_inference_mode_enabled() else _with_to(scope.file, node, target)
    if isinstance(value, Tensor):
        return _with_device_argument(scope, node, target) or _with_to(scope.file, node, target)
    return _each_item(scope.file, node, value, target)


def device_code(
    scope: Scope, node: ast.expr, device: torch.device, near: Iterable[ast.AST]
) -> str | None:
    is_quoted = any(isinstance(parent, ast.JoinedStr) for parent in ancestors(node))
    codes = (c for c in scope.device_expressions(device, near) if not (is_quoted and "'" in c))
    codes = (code for code in codes if gives_the_device(scope, code, node))
    if device.type == "cpu":  # only the operands say why it is the host
        return next((c for c in codes if any(c.startswith(ast.unparse(n)) for n in near)), "cpu")
    return next(codes, None)


def _is_fresh(node: ast.expr) -> bool:
    """Whether it has memory of its own on any path."""
    if not isinstance(node, ast.Call) or any(k.arg == "out" for k in node.keywords):
        return isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.List)
    owner, _, name = ast.unparse(node.func).rpartition(".")
    if owner == "torch" and _MAKES_A_TENSOR.fullmatch(name):
        return True
    # Any other call may give back what it got, or a view of that.
    given = node.args[0] if owner == "torch" and node.args else getattr(node.func, "value", None)
    return given is not None and _is_fresh(given)


def _call_that_moves(target: str) -> str:
    return ".cpu()" if target == "cpu" else f".to({target})"


def _with_to(file: str, node: ast.expr, target: str) -> Edit:
    suffix = _call_that_moves(target)
    match node:
        case ast.Call(ast.Attribute(value, "cpu" | "cuda" | "to" as method), arguments, []) if (
            method == "cpu" or _names_a_device(arguments)
        ):  # replace the move to the wrong place
            return Expression(file, node).ending_in(value, suffix)
    return Expression(file, node).followed_by(suffix)


def _names_a_device(arguments: list[ast.expr]) -> bool:
    return len(arguments) == 1 and isinstance(arguments[0], ast.Constant)


def _with_device_argument(scope: Scope, node: ast.expr, target: str) -> Edit | None:
    if not isinstance(node, ast.Call) or target == "cpu":
        return None
    has_hidden_keywords = any(keyword.arg is None for keyword in node.keywords)
    is_a_factory = any(scope.value(node.func) is getattr(torch, name) for name in _FACTORIES)
    if has_hidden_keywords or not is_a_factory:
        return None
    if given := next((k.value for k in node.keywords if k.arg == "device"), None):
        return Expression(scope.file, given).replaced_by(target)
    arguments: list[Any] = [*node.args, *node.keywords]
    last = max(arguments, key=lambda a: (a.end_lineno, a.end_col_offset))
    return Expression(scope.file, node).with_last_argument(last, f"device={target}")


def _as_buffer(file: str, assignment: Any) -> Edit | None:
    value, name = assignment.value, assignment.targets[0].attr
    if (value.lineno, value.end_lineno) != (assignment.lineno, assignment.end_lineno):
        return None  # comments may stand in between
    text = Expression(file, value).text()
    call = f'self.register_buffer("{name}", {text}, persistent=False)'
    return Expression(file, assignment).replaced_by(call)


def _each_item(file: str, node: ast.expr, items: Any, target: str) -> Edit | None:
    entries = entries_of(items)
    if not all(isinstance(item, Tensor) for item in entries.values() or items):
        return None
    suffix = _call_that_moves(target)
    name = "item" if "item" not in target else "each"
    code = Expression(file, node)
    if isinstance(node, ast.ListComp):
        return Expression(file, node.elt).followed_by(suffix)
    if not entries:
        return code.replaced_by(f"[{name}{suffix} for {name} in {code.atom()}]")
    if type(items) is not dict:  # a BatchEncoding
        return code.followed_by(suffix) if hasattr(type(items), "to") else None
    return code.replaced_by(f"{{key: {name}{suffix} for key, {name} in {code.atom()}.items()}}")
