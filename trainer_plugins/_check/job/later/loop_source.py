"""Reads a user's loops in their source: how long they run, and what waits for a later step."""

import ast
import functools
import math
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import executing

from ...._base.frames import frames, locals_of, package_of
from ..rows.passes import length_of
from .expressions import as_function, sources_in, span, value_in

Loop = ast.For | ast.While
_PASSING_ON = ("enumerate", "tqdm", "iter", "track", "zip", "islice")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_FARTHEST = 200_000  # values of a counter that are tried


class Running(NamedTuple):
    """A loop that a frame of the user's is in."""

    frame: FrameType
    node: Loop

    @property
    def lines(self) -> range:
        return span(self.node, self.node.body[-1])

    def value_of(self, node: ast.expr) -> Any:
        return value_in(self.frame, node)

    def length(self) -> float:
        """Of its iterations, as far as its first line tells."""
        return self._length(self.node.iter) if isinstance(self.node, ast.For) else math.inf

    def _length(self, node: ast.expr) -> float:
        name = called(node)
        if isinstance(node, ast.Call) and name in _PASSING_ON and node.args:
            lengths = [self._length(arg) for arg in (node.args if name == "zip" else node.args[:1])]
            stop = (
                self.value_of(node.args[min(len(node.args) - 1, 2)]) if name == "islice" else None
            )
            return min(*lengths, stop if isinstance(stop, int) else math.inf)
        if isinstance(node, ast.Call) and name == "trange":
            node = ast.Call(ast.Name("range"), node.args, [])
        return math.inf if (length := length_of(self.value_of(node))) is None else length

    def own_counter(self) -> ast.expr | None:
        """The `i` of `for i in range(9)` and of `for i, batch in enumerate(loader)`."""
        if not isinstance(self.node, ast.For):
            return None
        target, source = self.node.target, ast.unparse(self.node.iter)
        if isinstance(target, ast.Tuple):
            return target.elts[0] if "enumerate(" in source or "zip(range(" in source else None
        return target

    def reads_an_older_generator(self) -> bool:
        """Whether one is running now that lasts from each lap to the next."""
        names = (node for node in body_of(self.node) if isinstance(node, ast.Name))
        bound = {n.id for n in names if type(n.ctx) is ast.Store}
        return any(
            type(value) is GeneratorType and value.gi_running and name not in bound
            for name, value in (self.frame.f_globals | locals_of(self.frame)).items()
        )

    def first_value(self, test: ast.expr, counter: str, values: range) -> int | None:
        """At which `test` holds."""
        holds = as_function(self.frame, test, counter) if counter in sources_in(test) else None
        return next((v for v in values[:_FARTHEST] if holds(v) is True), None) if holds else None

    def exit_at(self, counter: str, now: int) -> float:
        """The value of a counter at which a `break`, a `return` or the `while` ends it."""
        tests = [
            node.test
            for node in body_of(self.node)
            if isinstance(node, ast.If) and any(map(_is_an_exit, node.body))
        ]
        if isinstance(self.node, ast.While):
            tests.append(ast.UnaryOp(ast.Not(), self.node.test))
        found = (self.first_value(test, counter, range(now, now + _FARTHEST)) for test in tests)
        return min((value for value in found if value is not None), default=math.inf)


def running_loops() -> list[Running]:
    """Those on the stack, innermost first."""
    found = []
    for frame in frames():
        if package_of(frame.f_code.co_filename) is None:
            found += [Running(frame, node) for node in around(frame) if isinstance(node, Loop)]
    return found


def around(frame: FrameType) -> Iterator[ast.AST]:
    """The statements that hold the frame's line, from the inside out to its function."""
    source = executing.Source.for_frame(frame)
    node: Any = next(iter(source.statements_at_line(frame.f_lineno)), None) if source.tree else None
    while node is not None and not isinstance(node, _SCOPES):
        yield node
        node = getattr(node, "parent", None)


@functools.cache
def body_of(loop: Loop) -> list[ast.AST]:
    return [node for statement in loop.body for node in ast.walk(statement)]


def called(node: ast.AST) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def _is_an_exit(node: ast.stmt) -> bool:
    is_a_call = isinstance(node, ast.Expr) and called(node.value) in ("exit", "quit")
    return is_a_call or isinstance(node, ast.Break | ast.Return)
