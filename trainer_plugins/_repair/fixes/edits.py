"""Writes the edit that brings one expression's value to a device."""

import ast
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._findings.edit import Edit
from ..._findings.expression import Expression
from .origin import ancestors, origin_of
from .values import Scope, entries_of

# A random factory is not here: on another device it would draw other numbers.
_FACTORIES = ("zeros", "ones", "full", "empty", "eye", "arange", "linspace", "tensor", "as_tensor")


def move(
    scope: Scope,
    node: ast.expr,
    value: object,
    device: torch.device,
    near: Iterable[ast.AST],
    *,
    is_written: bool = False,
) -> Edit | None:
    """`near` is code whose tensors best name the device. A written value cannot be copied."""
    while isinstance(node, ast.UnaryOp):  # `-logps` is on the device of `logps`
        node = node.operand
    origin = origin_of(scope, node, device) if isinstance(value, Tensor | nn.Module) else None
    is_whole = is_written or isinstance(value, nn.Module)  # all its uses move with it in any case
    if origin and device.type != "cpu" and (is_whole or not origin.is_used_elsewhere):
        made = origin.assignment.value
        if origin.device is None:
            return _as_buffer(scope.file, origin.assignment)
        is_leaf = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
        if edit := _with_device_argument(scope, made, origin.device):
            return edit
        # Moving a leaf, or a second name for a tensor, would give a copy that stands apart.
        is_its_own = isinstance(value, nn.Module) or (_is_fresh(made) and not is_leaf)
        if is_its_own:
            return _with_to(scope.file, made, origin.device)
    target = device_code(scope, node, device, near)
    if target is None or is_written:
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
    if device.type == "cpu":  # only the operands say why it is the host
        return next((c for c in codes if any(c.startswith(ast.unparse(n)) for n in near)), "cpu")
    return next(codes, None)


def _is_fresh(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) or (
        isinstance(node, ast.Call)
        and ast.unparse(node.func).startswith("torch.")
        and "from_numpy" not in ast.unparse(node.func)
    )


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
    if (
        not isinstance(node, ast.Call)
        or target == "cpu"
        or any(k.arg is None for k in node.keywords)
    ):
        return None
    if not any(scope.value(node.func) is getattr(torch, name) for name in _FACTORIES):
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
    return Expression(file, assignment).replaced_by(
        f'self.register_buffer("{name}", {text}, persistent=False)'
    )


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
