"""Evaluates and rewrites the expressions in a user's source, with no effect on the job."""

import ast
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...._base.frames import locals_of

_PURE_CALLS = {"len": len, "int": int, "min": min, "max": max, "abs": abs, "range": range}
_IMPURE = (ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr, ast.Lambda)
_COUNTER = "_trainer_plugins_counter"


def value_in(frame: FrameType, node: ast.expr) -> Any:
    """None if evaluating it could have an effect, or fails."""
    if (function := as_function(frame, node, None)) is None:
        return None
    return function(None)


def value_of_variable(frame: FrameType, source: str) -> Any:
    """Such as `step` or `self.state['n']`."""
    return value_in(frame, ast.parse(source, mode="eval").body)


def as_function(
    frame: FrameType, node: ast.expr, counter: str | None
) -> Callable[[object], Any] | None:
    """`node` for any value of the variable `counter`."""
    parts = list(ast.walk(node))
    calls = (part.func for part in parts if isinstance(part, ast.Call))
    if (
        isinstance(node, ast.Starred)
        or any(isinstance(part, _IMPURE) for part in parts)
        or any(getattr(call, "id", None) not in _PURE_CALLS for call in calls)
    ):
        return None
    body = replaced(node, {counter: ast.Name(_COUNTER)} if counter else {})
    code = f"lambda {_COUNTER}: ({ast.unparse(body)})"
    function = eval(code, frame.f_globals | locals_of(frame) | _PURE_CALLS)

    def value(at: object) -> Any:
        try:
            return function(at)
        except Exception:  # as with a name that the loop has not bound yet
            return None

    return value


def span(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or 0) + 1)


def sources_in(node: ast.AST) -> set[str]:
    return {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.expr)}


def replaced(node: ast.expr, variables: dict[str, ast.expr]) -> ast.expr:
    """A copy, with other expressions for the variables that have these sources."""
    copy: ast.expr = ast.parse(f"({ast.unparse(node)})", mode="eval").body
    return _Replacing(variables).visit(copy) if variables else copy


class _Replacing(ast.NodeTransformer):
    def __init__(self, variables: dict[str, ast.expr]) -> None:
        self._variables = variables

    def visit(self, node: ast.AST) -> Any:
        is_a_variable = isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        other = self._variables.get(ast.unparse(node)) if is_a_variable else None
        return other or self.generic_visit(node)
