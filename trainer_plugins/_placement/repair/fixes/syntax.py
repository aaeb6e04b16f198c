"""Matches a call's tensors with the expressions that gave them."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from trainer_plugins._core.frames import frames, locals_of

from ..call import Call, Slot
from ..modules import tensors_of
from .values import Scope, entries_of, root_of

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "div truediv", ast.FloorDiv: "floordiv floor_divide", ast.Mod: "remainder mod"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.Eq: "eq", ast.NotEq: "ne"},
    # Python hands `host < parameter` to the parameter, as `parameter > host`.
    **{ast.Lt: "lt gt", ast.Gt: "gt lt", ast.LtE: "le ge", ast.GtE: "ge le"},
}
Arguments = dict[int | str, ast.expr]


def direct_arguments(scope: Scope, node: Any, call: Call, name: str) -> dict[Slot, ast.expr]:
    """Returns the expression of each tensor, for a line that makes the call itself.

    An item of a list gets the list's expression, unless the list is written out.
    """
    if isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node.parent, ast.Assign):
        node = node.parent
    arguments = _arguments(node, call, name.strip("_")) or {}
    if isinstance(node, ast.Compare) and arguments:
        arguments = _in_the_calls_order(scope, node, arguments, call, name.strip("_"))
    found = {}
    for slot in call.tensors():
        if (argument := arguments.get(slot.key)) is not None:
            if slot.index is not None:
                values = call.args[slot.key] if isinstance(slot.key, int) else call.kwargs[slot.key]
                argument = _item(argument, slot.index, len(values)) or argument
            found[slot] = argument
    return found


def _arguments(node: ast.AST, call: Call, name: str) -> Arguments | None:
    """What `node` passes, by position and keyword, if it can be a call of `name`."""
    match node:
        case ast.AugAssign(ast.Subscript(table, index)) | ast.Subscript(table, index) if name in (
            "getitem",
            "setitem",
        ):
            return {0: table, 1: index}
        case (
            ast.BinOp(left, op, right)
            | ast.AugAssign(left, op, right)
            | ast.Compare(left, [op], [right])
        ) if {name, name.removeprefix("i")} & set(_OPERATORS.get(type(op), "").split()):
            return {0: left, 1: right}
        case ast.Assign([ast.Subscript(table, index)], value) if name == "setitem":
            return {0: table, 1: index, 2: value}
        case ast.Assign([ast.Attribute(tensor, "grad")], value) if name == "set_grad":
            return {0: tensor, 1: value}
        case ast.Call(ast.Attribute(attr=called) | ast.Name(called) as func, positional, keywords):
            if called.strip("_") != name or any(isinstance(a, ast.Starred) for a in positional):
                return None
            is_method = "Tensor" in getattr(call.func, "__qualname__", "")
            owner = func.value if isinstance(func, ast.Attribute) and is_method else None
            if owner and ast.unparse(owner) != "torch.Tensor":
                positional = [owner, *positional]
            arguments: Arguments = dict(enumerate(positional))
            if inspect.isfunction(inspect.unwrap(call.func)):  # it may pass either form on
                parameters = inspect.signature(call.func).parameters.values()
                names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
                arguments |= dict(zip(names, positional, strict=False))
                arguments |= {names.index(k.arg): k.value for k in keywords if k.arg in names}
            return arguments | {k.arg: k.value for k in keywords if k.arg}
    return None


def _in_the_calls_order(
    scope: Scope, node: ast.Compare, arguments: Arguments, call: Call, name: str
) -> Arguments:
    left, right = arguments[0], arguments[1]
    is_mirrored = name != _OPERATORS[type(node.ops[0])].split()[0]
    if is_mirrored or type(call.args[0]) is type(call.args[1]):
        is_swapped = is_mirrored
    elif scope.value(left) is call.args[0] or scope.value(right) is call.args[1]:
        is_swapped = False
    elif scope.value(right) is call.args[0] or scope.value(left) is call.args[1]:
        is_swapped = True
    else:
        return {}
    return {0: right, 1: left} if is_swapped else arguments


def _item(node: ast.expr, index: int, length: int) -> ast.expr | None:
    """Returns an item of a list that is written out, also at either end of a sum of lists."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            if _are_plain(items[: index + 1]):
                return items[index] if index < len(items) else None
            last = items[index - length :]
            return last[0] if length - index <= len(items) and _are_plain(last) else None
        case ast.BinOp(ast.List(items), ast.Add()) if index < len(items):
            return _item(ast.List(items), index, length) if _are_plain(items) else None
        case ast.BinOp(_, ast.Add(), ast.List(items)) if length - index <= len(items):
            return items[index - length] if _are_plain(items) else None
    return None


def _are_plain(items: list[ast.expr]) -> bool:
    return not any(isinstance(item, ast.Starred) for item in items)


def indirect_argument(
    scope: Scope, node: ast.AST, tensor: Tensor
) -> tuple[ast.expr, object] | None:
    """For a tensor that reaches the call through other code, as in `criterion(x, labels)`.

    Gives the one expression that is or holds it, with that expression's value.
    """
    if not isinstance(node, ast.Call):
        return None
    passed = list(_passed(scope, node))
    for matches in (_is, _is_its_base, _holds):
        if found := [(code, value) for code, value in passed if matches(value, tensor)]:
            return found[0] if len(found) == 1 else None
    return None


def _passed(scope: Scope, node: ast.Call) -> Iterator[tuple[ast.expr, Any]]:
    callee = next((frame for frame in frames() if frame.f_back is scope.frame), None)
    theirs = locals_of(callee) if callee and "self" in callee.f_code.co_varnames[:1] else {}
    # A module's __call__ still holds what it was given, also where that has no name.
    is_module = isinstance(theirs.get("self"), nn.Module) and _are_plain(node.args)
    values = theirs.get("args", ()) if is_module else ()
    for position, code in enumerate(node.args):
        code = code.value if isinstance(code, ast.Starred) else code
        yield code, values[position] if len(values) == len(node.args) else scope.value(code)
    for keyword in node.keywords:
        given = theirs.get("kwargs", {}).get(keyword.arg) if is_module else None
        yield keyword.value, scope.value(keyword.value) if given is None else given
    yield node.func, scope.value(node.func)
    if isinstance(node.func, ast.Attribute) and not isinstance(scope.value(node.func), nn.Module):
        yield node.func.value, scope.value(node.func.value)


def _is(value: object, tensor: Tensor) -> bool:
    return value is tensor


def _is_its_base(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and root_of(value) is root_of(tensor)


def _holds(value: object, tensor: Tensor) -> bool:
    parts: Any = value if type(value) in (list, tuple) else entries_of(value).values()
    parts = tensors_of(value) if isinstance(value, nn.Module) else parts
    return any(_is_its_base(part, tensor) for part in parts)
