"""Finds the code in a user's loop that runs only if a test holds, also in functions it calls."""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple, TypeVar

import executing

from ...._base.frames import package_of
from ...._findings.finding import short_path
from .loop_source import Running

_Node = TypeVar("_Node", bound=ast.expr)
_DEEPEST = 3  # calls below the loop


class Branch(NamedTuple):
    """`tests` must all hold while the loop's frame is in `lines`, and are in that frame's names."""

    words: str
    file: str
    own_lines: range  # in that file
    tests: list[ast.expr]
    lines: range

    @property
    def place(self) -> str:
        return f"{short_path(self.file)}:{self.own_lines[0]}"


def branches_of(loop: Running) -> Iterator[Branch]:
    for before, node, after in _statements(loop.node.body):
        if isinstance(node, ast.If):
            yield from _branches(before, node, after, loop.frame.f_code, ast.Continue)
        elif (call := _call_in(node)) is not None:
            yield from _inside(loop, call, _span(node, node), _DEEPEST)


def _branches(
    before: list[ast.stmt], node: ast.If, after: list[ast.stmt], code: CodeType, jump: type
) -> Iterator[Branch]:
    """Its body and its `else`. After a body that is only a `jump`, the rest is the `else`."""
    test, words = node.test, f"`if {ast.unparse(node.test)}`"
    first: ast.stmt = node
    for earlier in reversed(before):
        match earlier:  # as in `is_due = step % 500 == 0`
            case ast.Assign([ast.Name(name)], ast.Compare() | ast.BoolOp() as value):
                if name in map(ast.unparse, ast.walk(test)):
                    first, test = earlier, _renamed(test, {name: value})
    is_a_skip = len(node.body) == 1 and isinstance(node.body[0], jump)
    otherwise = node.orelse or after * is_a_skip
    negated: list[ast.expr] = [ast.UnaryOp(ast.Not(), part) for part in _parts(test, ast.Or)]
    if not _leaves(node.body):
        own, lines = _span(node, node.body[-1]), _span(first, node.body[-1])
        yield Branch(words, code.co_filename, own, _parts(test, ast.And), lines)
    if otherwise and not _leaves(node.orelse):
        own, lines = _span(otherwise[0], otherwise[-1]), _span(first, otherwise[-1])
        yield Branch(f"the other side of {words}", code.co_filename, own, negated, lines)


def _leaves(block: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Break | ast.Return | ast.Continue) for node in block)


def _inside(loop: Running, call: ast.Call, lines: range, depth: int) -> Iterator[Branch]:
    callee = loop.value_of(call.func)
    is_method = type(callee) is MethodType and isinstance(call.func, ast.Attribute)
    function = callee.__func__ if is_method else callee
    if not depth or type(function) is not FunctionType:
        return
    function = inspect.unwrap(function)
    if type(function) is not FunctionType or (definition := _definition(function.__code__)) is None:
        return
    receiver = [call.func.value] if is_method else []  # type: ignore[attr-defined]
    names = _names_for(function, definition, [*receiver, *call.args], call.keywords, loop)
    for before, node, after in _statements(definition.body):
        if isinstance(node, ast.If):
            for branch in _branches(before, node, after, function.__code__, ast.Return):
                yield branch._replace(tests=[_renamed(t, names) for t in branch.tests], lines=lines)
        elif (inner := _call_in(node)) is not None:
            yield from _inside(loop, _renamed(inner, names), lines, depth - 1)


def _names_for(
    function: FunctionType,
    definition: ast.FunctionDef,
    arguments: list[ast.expr],
    keywords: list[ast.keyword],
    loop: Running,
) -> dict[str, ast.expr]:
    """What a function's names stand for in the loop. One that is not known has no value there."""
    code, unknown = function.__code__, ast.Name("_trainer_plugins_unknown")
    parameters = inspect.signature(function).parameters
    values = {name: parameter.default for name, parameter in parameters.items()}
    if function.__globals__ is not loop.frame.f_globals:
        used = function.__globals__.keys() & code.co_names
        values = {name: function.__globals__[name] for name in used} | values
    names: dict[str, ast.expr] = {
        name: ast.Constant(value) if type(value) in (int, bool) else unknown
        for name, value in values.items()
    }
    if not any(isinstance(argument, ast.Starred) for argument in arguments):
        names |= zip(code.co_varnames[: code.co_argcount], arguments, strict=False)
    names |= {keyword.arg: keyword.value for keyword in keywords if keyword.arg}
    stored = (n for n in ast.walk(definition) if isinstance(getattr(n, "ctx", None), ast.Store))
    return names | {node.id: unknown for node in stored if isinstance(node, ast.Name)}


def _renamed(node: _Node, names: dict[str, ast.expr]) -> _Node:
    class Renaming(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return names.get(node.id, node)

    return Renaming().visit(ast.parse(f"({ast.unparse(node)})", mode="eval").body)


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


def _statements(body: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], ast.stmt, list[ast.stmt]]]:
    """At any depth, each between those before and after it in its block."""
    for number, statement in enumerate(body):
        yield body[:number], statement, body[number + 1 :]
        for holder in (statement, *getattr(statement, "handlers", ())):
            for block in ("body", "orelse", "finalbody"):
                yield from _statements(getattr(holder, block, []))


def _call_in(node: ast.stmt) -> ast.Call | None:
    value = node.value if isinstance(node, ast.Expr | ast.Assign | ast.Return) else None
    return value if isinstance(value, ast.Call) else None


def _span(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or 0) + 1)


def _parts(test: ast.expr, operator: type[ast.boolop]) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, operator) else [test]
