"""Lists the statements of a user's loop, with those of the user's functions that it calls."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

import executing

from ...._base.frames import own_names, package_of
from .expressions import replaced
from .loop_source import Running

_DEEPEST = 3  # calls below the loop
_UNKNOWN = ast.Name("_trainer_plugins_unknown")


class Scope(NamedTuple):
    """The loop itself, or a function that runs while the loop's frame is at `call`."""

    code: CodeType
    names: dict[str, ast.expr]  # what each of its names stands for in the loop's frame
    call: ast.stmt | None = None
    depth: int = 0


class Statement(NamedTuple):
    """`before` and `after` are the rest of its block."""

    node: ast.stmt
    before: list[ast.stmt]
    after: list[ast.stmt]
    guards: list[ast.expr]  # the tests and the caught errors that decide whether it runs
    scope: Scope

    def in_the_loops_names(self, node: ast.expr) -> ast.expr:
        return replaced(node, self.scope.names)


def statements_of(loop: Running) -> Iterator[Statement]:
    """At any depth, in the order in which they run."""
    return _statements(loop, loop.node.body, [], Scope(loop.frame.f_code, {}))


def _statements(
    loop: Running, body: list[ast.stmt], guards: list[ast.expr], scope: Scope
) -> Iterator[Statement]:
    for number, node in enumerate(body):
        yield (statement := Statement(node, body[:number], body[number + 1 :], guards, scope))
        if called := _called_by(statement, loop):
            yield from _statements(loop, called[0].body, guards, called[1])
        for holder in (node, *getattr(node, "handlers", ())):
            guard = holder.test if isinstance(holder, ast.If) else getattr(holder, "type", None)
            guard = guard or (_UNKNOWN if holder is not node else None)  # a bare `except`
            inner = [*guards, statement.in_the_loops_names(guard)] if guard else guards
            for block in ("body", "orelse", "finalbody"):
                yield from _statements(loop, getattr(holder, block, []), inner, scope)


def _called_by(statement: Statement, loop: Running) -> tuple[ast.FunctionDef, Scope] | None:
    node, scope = statement.node, statement.scope
    value = node.value if isinstance(node, ast.Expr | ast.Assign | ast.Return) else None
    call = statement.in_the_loops_names(value) if isinstance(value, ast.Call) else None
    if not isinstance(call, ast.Call) or scope.depth == _DEEPEST:
        return None
    callee = loop.value_of(call.func)
    is_method = type(callee) is MethodType and isinstance(call.func, ast.Attribute)
    function = callee.__func__ if is_method else callee
    if type(function) is not FunctionType:
        return None
    function = inspect.unwrap(function)
    if type(function) is not FunctionType or (definition := _definition(function.__code__)) is None:
        return None
    receiver = [call.func.value] if is_method else []  # type: ignore[attr-defined]
    names = _names_for(function, definition, [*receiver, *call.args], call.keywords, loop)
    return definition, Scope(function.__code__, names, scope.call or node, scope.depth + 1)


def _names_for(
    function: FunctionType,
    definition: ast.FunctionDef,
    arguments: list[ast.expr],
    keywords: list[ast.keyword],
    loop: Running,
) -> dict[str, ast.expr]:
    """What a function's names stand for in the loop. One that is not known has no value there."""
    code, parameters = function.__code__, inspect.signature(function).parameters
    values = {name: parameter.default for name, parameter in parameters.items()}
    if function.__globals__ is not loop.frame.f_globals:
        used = function.__globals__.keys() & code.co_names
        values = {name: function.__globals__[name] for name in used} | values
    names: dict[str, ast.expr] = {
        name: ast.Constant(value) if type(value) in (int, bool) else _UNKNOWN
        for name, value in values.items()
    }
    if not any(isinstance(argument, ast.Starred) for argument in arguments):
        names |= zip(code.co_varnames[: code.co_argcount], arguments, strict=False)
    names |= {keyword.arg: keyword.value for keyword in keywords if keyword.arg}
    stored = (n for n in ast.walk(definition) if isinstance(getattr(n, "ctx", None), ast.Store))
    own = {node.id for node in stored if isinstance(node, ast.Name)}
    if function.__globals__ is loop.frame.f_globals:  # a `global` is the loop's too
        own &= own_names(code) | own_names(loop.frame.f_code)
    return names | dict.fromkeys(own, _UNKNOWN)


@functools.cache
def _definition(code: CodeType) -> ast.FunctionDef | None:
    """Of a function of the user's."""
    is_own = package_of(code.co_filename) is None
    tree = executing.Source.for_filename(code.co_filename).tree if is_own else None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.FunctionDef) and code.co_firstlineno == min(
            [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
        ):
            return node
    return None
