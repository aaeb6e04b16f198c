"""Matches a call's tensors with the expressions that gave them."""

import ast
import inspect
from typing import Any

import torch

from .._findings.expression import Expression
from .call import Call, Slot

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.MatMult: "matmul"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "remainder", ast.Pow: "pow"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_SAME_OPERATOR = {"iand": "and", "ior": "or", "ixor": "xor", "floor_divide": "floordiv"}


def is_operator(node: ast.AST | None) -> bool:
    return isinstance(node, ast.BinOp | ast.AugAssign | ast.Compare)


def expressions(file: str, node: Any, call: Call, name: str) -> dict[Slot, Expression]:
    """The source of the call's tensor arguments. Empty if `node` reaches it through other code."""
    if isinstance(node, ast.Subscript) and isinstance(node.parent, ast.Assign):  # type: ignore[attr-defined]
        node = node.parent if isinstance(node.ctx, ast.Store) else node  # type: ignore[attr-defined]
    name = name.strip("_")
    arguments = _arguments(node, call, _SAME_OPERATOR.get(name, name)) or {}
    found = {slot: _expression(file, arguments, slot) for slot in call.tensors()}
    return {slot: expression for slot, expression in found.items() if expression}


def device_holder(expression: Expression) -> str | None:
    """The plainest expression on the same device: `x` for `x[1:].flatten()`.

    None if a call would remain, which a fix must not run a second time.
    """
    node = ast.parse(str(expression), mode="eval").body
    while True:
        match node:
            case ast.Subscript(value, ast.Slice() | ast.Tuple()):
                node = value
            case ast.Attribute(value, "T" | "mT" | "data"):
                node = value
            case ast.Call(ast.Attribute(value, method)) if (
                hasattr(torch.Tensor, method)
                and method not in ("to", "cpu", "cuda", "type", "type_as")
                and ast.unparse(value).partition(".")[0] not in ("torch", "F", "nn")
            ):
                node = value
            case _:
                computing = ast.Call | ast.BinOp | ast.NamedExpr
                if any(isinstance(part, computing) for part in ast.walk(node)):
                    return None
                return str(Expression(expression.file, node))


def _arguments(node: ast.AST, call: Call, name: str) -> dict[int | str, ast.expr] | None:
    """What `node` passes, by position and keyword, if it can be a call of `name`."""
    match node:
        case (
            ast.BinOp(left, op, right)
            | ast.AugAssign(left, op, right)
            | ast.Compare(left, [op], [right])
        ) if _OPERATORS.get(type(op)) == name:
            return {0: left, 1: right}
        case ast.Subscript(table, index, ast.Load()) if name == "getitem":
            return {0: table, 1: index}
        case ast.Assign([ast.Subscript(table, index)], value) if name == "setitem":
            return {0: table, 1: index, 2: value}
        case ast.Call(ast.Attribute(attr=called) | ast.Name(called) as func, positional, keywords):
            if called.strip("_") != name or any(isinstance(a, ast.Starred) for a in positional):
                return None
            if isinstance(func, ast.Attribute) and "Tensor" in getattr(
                call.func, "__qualname__", ""
            ):
                positional = [func.value, *positional]
            arguments: dict[int | str, ast.expr] = dict(enumerate(positional))
            if inspect.isfunction(inspect.unwrap(call.func)):  # it may pass either form on
                parameters = list(inspect.signature(call.func).parameters)
                named = {k.arg: k.value for k in keywords if k.arg in parameters}
                arguments |= dict(zip(parameters, positional, strict=False))
                arguments |= {parameters.index(key): value for key, value in named.items()}
            return arguments | {k.arg: k.value for k in keywords if k.arg}
    return None


def _expression(file: str, arguments: dict[int | str, ast.expr], slot: Slot) -> Expression | None:
    node = arguments.get(slot.key)
    if node is None:
        return None
    if slot.index is not None:
        if not isinstance(node, ast.List | ast.Tuple):
            return Expression(file, node, slot.index)
        if any(isinstance(item, ast.Starred) for item in node.elts):
            return None
        node = node.elts[slot.index]
    while isinstance(node, ast.UnaryOp):  # `-logps` is on the device of `logps`
        node = node.operand
    return Expression(file, node)
