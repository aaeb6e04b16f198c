"""Finds where to take a frame so that a user's loop ends, and sets the frame's variables."""

import ast
import ctypes
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from ...._base.frames import locals_of, own_names
from .loop_source import Running

_UNBOUND = object()


class WayOut(NamedTuple):
    """Jump to the first of `lines`. Some names must have other `values` on those lines."""

    lines: range
    values: dict[str, object]


def way_out_of(loop: Running) -> WayOut | None:
    """Python jumps to lines alone, and a loop at the end of its block has none after it."""
    if (line := _line_after(loop) or _line_of_an_exit(loop)) is not None:
        return WayOut(range(line, line + 1), {})
    return _with_nothing_to_do(loop)


def _line_after(loop: Running) -> int | None:
    node: Any = loop.node
    while True:
        blocks = (getattr(node.parent, name, []) for name in ("body", "orelse"))
        block = next((block for block in blocks if node in block), [node])
        if after := block[block.index(node) + 1 :]:
            lines = (line for _, _, line in loop.frame.f_code.co_lines() if line)
            return min((line for line in lines if line >= after[0].lineno), default=None)
        if not isinstance(node := node.parent, ast.If):
            return None


def _line_of_an_exit(loop: Running) -> int | None:
    """Of a `break` or `return` that ends a `while True`, and has its line to itself."""
    if not isinstance(getattr(loop.node, "test", None), ast.Constant):
        return None
    lines = [line for _, _, line in loop.frame.f_code.co_lines()]
    for node in _statements_in(loop.node.body):
        value = getattr(node, "value", None)
        is_ready = value is None or loop.value_of(value) is not None
        is_alone = node.lineno > node.parent.lineno and node.lineno in lines  # type: ignore[attr-defined]
        if isinstance(node, ast.Break | ast.Return) and is_ready and is_alone:
            return node.lineno
    return None


def _statements_in(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Last first, since an early exit is often for a failure. A jump can enter only an `if`."""
    for node in reversed(block):
        yield node
        if isinstance(node, ast.If):
            yield from _statements_in(node.body + node.orelse)


def _with_nothing_to_do(loop: Running) -> WayOut | None:
    """Its first line again, while each name there stands for nothing."""
    is_for, code = isinstance(loop.node, ast.For), loop.frame.f_code
    head = loop.node.iter if isinstance(loop.node, ast.For) else loop.node.test
    names = {node.id for node in ast.walk(head) if isinstance(node, ast.Name)}
    if (names & own_names(code)) - locals_of(loop.frame).keys():  # it could not be undone
        return None
    for truth in (False, True):
        values: dict[str, object] = dict.fromkeys(names, _Nothing(truth))
        try:
            result = eval(compile(ast.unparse(head), code.co_filename, "eval"), dict(values))
            is_over = next(iter(result), _UNBOUND) is _UNBOUND if is_for else not result
        except Exception:  # it awaits, or it needs a real value
            return None
        if is_over:
            return WayOut(range(head.lineno, (head.end_lineno or 0) + 1), values)
    return None


class _Nothing:
    """Empty, and the result of all that is done with it."""

    def __init__(self, truth: bool) -> None:
        self.__truth = truth

    def __bool__(self) -> bool:
        return self.__truth

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __call__(self, /, *args: object, **kwargs: object) -> "_Nothing":
        return self


for _name in ["getattr", "getitem", "neg", "lt", "le", "gt", "ge", "eq", "ne"]:
    setattr(_Nothing, f"__{_name}__", _Nothing.__call__)
for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]:
    setattr(_Nothing, f"__{_name}__", _Nothing.__call__)
    setattr(_Nothing, f"__r{_name}__", _Nothing.__call__)


def assign(frame: FrameType, values: dict[str, object]) -> dict[str, object]:
    """From a trace function. Any key but a name must get a number. Returns what undoes it."""
    scope, own, before = frame.f_locals, own_names(frame.f_code), {}
    for target, value in values.items():
        if not target.isidentifier():
            before[target] = eval(target, frame.f_globals, scope)
            exec(f"{target} = {value!r}", frame.f_globals, scope)
        else:
            holder = scope if target in own else frame.f_globals
            before[target] = holder.get(target, _UNBOUND)
            if value is _UNBOUND:  # a built-in was hidden
                del holder[target]
            else:
                holder[target] = value
    if sys.version_info < (3, 13):  # else the next look at f_locals would forget the change
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return before
