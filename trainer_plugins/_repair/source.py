"""Finds the line to blame, and the expressions on it."""

import ast
import functools
import inspect
import itertools
import linecache
import sys
from collections import ChainMap
from collections.abc import Container
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from .._frames import PLUMBING, frames, layers_of, package_of
from .call import Call, Slot
from .names import name_of

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.MatMult: "matmul"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "remainder", ast.Pow: "pow"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_SAME_OPERATOR = {"iand": "and", "ior": "or", "ixor": "xor", "floor_divide": "floordiv"}


class Site(NamedTuple):
    """One instruction. If it is in a library, `user` is the nearest line of the user's."""

    code: CodeType
    line: int
    instruction: int = -1
    user: tuple[str, int] | None = None

    @classmethod
    def of_caller(cls, start: FrameType | None = None) -> "Site":
        stack = frames(start or sys._getframe(1))
        for frame in stack:
            package = package_of(frame.f_code.co_filename)
            if package not in PLUMBING:
                break
        return cls(
            frame.f_code, frame.f_lineno, frame.f_lasti, _user_line(stack) if package else None
        )

    @classmethod
    def of_definition(cls, function: Any) -> "Site":
        """The first line of a function, or of an object's `__call__`."""
        *_, innermost = layers_of(function)
        if not inspect.isfunction(innermost):
            *_, innermost = layers_of(type(innermost).__call__)
        if not inspect.isfunction(innermost):
            return cls.of_caller()
        code = innermost.__code__
        user = _user_line(frames()) if package_of(code.co_filename) else None
        return cls(code, code.co_firstlineno, user=user)

    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()

    def library(self) -> str | None:
        package = package_of(self.code.co_filename)
        version = getattr(sys.modules.get(package or ""), "__version__", "")
        return package and f"{package} {version}".strip()

    def expressions(self, call: Call, name: str) -> tuple[dict[Slot, str], bool]:
        """The source of the call's tensor arguments, and whether it is a binary operator.

        Empty unless exactly one expression on the line can be this call.
        """
        name = name.strip("_")
        matches = [
            (arguments, not isinstance(node, ast.Call | ast.Subscript | ast.Assign))
            for node in self._nodes()
            if (arguments := _arguments(node, call, _SAME_OPERATOR.get(name, name)))
        ]
        if len(matches) != 1:
            return {}, False
        arguments, is_operator = matches[0]
        found = {slot: _expression(arguments, slot) for slot in call.tensors()}
        return {slot: text for slot, text in found.items() if text}, is_operator

    def names(
        self, tensors: dict[Slot, torch.Tensor], holders_of: Container[Slot]
    ) -> dict[Slot, str]:
        """For tensors that reach the call through other code, as in `criterion(x, labels)`."""
        frame = next((frame for frame in frames() if frame.f_code is self.code), None)
        if frame is None:
            return {}
        nodes, scope = self._nodes(), ChainMap(dict(frame.f_locals), frame.f_globals)
        found = {
            slot: name_of(tensor, nodes, scope, slot in holders_of)
            for slot, tensor in tensors.items()
        }
        return {slot: text for slot, text in found.items() if text}

    def called_expression(self) -> str | None:
        """`self.teacher` for `self.teacher(x)`."""
        calls = [node for node in self._nodes() if isinstance(node, ast.Call)]
        return ast.unparse(calls[0].func) if len(calls) == 1 else None

    def first_argument(self, prefixes: tuple[str, ...]) -> tuple[str, str] | None:
        """The name of the function called here, if it has such a prefix, and its argument."""
        found = [
            (name, text)
            for node in self._nodes()
            if isinstance(node, ast.Call) and node.args
            if (name := ast.unparse(node.func).rpartition(".")[2]).startswith(prefixes)
            if (text := _expression({0: node.args[0]}, Slot(0)))
        ]
        return found[0] if len(found) == 1 else None

    def _nodes(self) -> list[Any]:
        """The nodes that the instruction may belong to. Python 3.10 knows only its line."""
        tree = _parse("".join(linecache.getlines(self.code.co_filename)))
        nodes = [n for n in ast.walk(tree) if isinstance(n, ast.expr | ast.AugAssign | ast.Assign)]
        on_line = [n for n in nodes if n.lineno <= self.line <= (n.end_lineno or n.lineno)]
        if not hasattr(self.code, "co_positions") or self.instruction < 0:
            return on_line
        positions = itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        _, end_line, start, end = next(positions)
        exact = []
        for node in on_line:
            span = node.targets[0] if isinstance(node, ast.Assign) else node
            # A method call that spans lines is reported from its last attribute on.
            is_start = span.col_offset == start or span.lineno != self.line
            if (span.end_lineno, span.end_col_offset) == (end_line, end) and is_start:
                exact.append(node)
        return exact


def device_holder(expression: str) -> str | None:
    """The plainest expression on the same device: `x` for `x[1:].flatten()`.

    None if a call would remain, which a fix must not run a second time.
    """
    node = ast.parse(expression, mode="eval").body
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
                has_call = any(isinstance(part, ast.Call | ast.BinOp) for part in ast.walk(node))
                return None if has_call else ast.unparse(node)


def _user_line(stack: Any) -> tuple[str, int] | None:
    for frame in stack:
        if package_of(frame.f_code.co_filename) is None:
            return frame.f_code.co_filename, frame.f_lineno
    return None


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # edited since it was imported: the fix is then worded without names
        return ast.Module([], [])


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
            if inspect.isfunction(call.func):  # it may hand the mode its arguments in either form
                parameters = list(inspect.signature(call.func).parameters)
                named = {k.arg: k.value for k in keywords if k.arg in parameters}
                arguments |= dict(zip(parameters, positional, strict=False))
                arguments |= {parameters.index(key): value for key, value in named.items()}
            return arguments | {k.arg: k.value for k in keywords if k.arg}
    return None


def _expression(arguments: dict[int | str, ast.expr], slot: Slot) -> str | None:
    node = arguments.get(slot.key)
    if slot.index is not None:
        if not isinstance(node, ast.List | ast.Tuple):
            return f"{ast.unparse(node)}[{slot.index}]" if node else None
        if any(isinstance(item, ast.Starred) for item in node.elts):
            return None
        node = node.elts[slot.index]
    while isinstance(node, ast.UnaryOp):  # `-logps` is on the device of `logps`
        node = node.operand
    if node is None:
        return None
    is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return ast.unparse(node) if is_atom else f"({ast.unparse(node)})"
