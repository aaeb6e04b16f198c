"""Finds the code in a user's loop that runs only if a test holds, also in functions it calls."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...._findings.finding import short_path
from .counters import write_in
from .expressions import replaced, sources_in, span
from .loop_source import Running
from .statements import Statement, statements_of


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
    counted: dict[str, ast.expr] = {}  # what the current call has made of each counter so far
    for statement in statements_of(loop):
        if statement.scope.call is None:
            counted = {}
        elif (write := write_in(statement)) and write.rise:
            rise = ast.BinOp(write.target, ast.Add(), write.rise)
            counted[write.name] = replaced(rise, counted)
        if isinstance(statement.node, ast.If):
            for branch in _branches(statement, statement.node):
                tests = map(statement.in_the_loops_names, branch.tests)
                yield branch._replace(tests=[replaced(test, counted) for test in tests])


def _branches(statement: Statement, node: ast.If) -> Iterator[Branch]:
    """Its body and its `else`. After a body that only skips the rest, the rest is the `else`."""
    test, words = node.test, f"`if {ast.unparse(node.test)}`"
    file, call = statement.scope.code.co_filename, statement.scope.call
    first: ast.stmt = node
    for earlier in reversed(statement.before):
        match earlier:  # as in `is_due = step % 500 == 0`
            case ast.Assign([ast.Name(name)], ast.Compare() | ast.BoolOp() as value):
                if name in sources_in(test):
                    first, test = earlier, replaced(test, {name: value})
    skip = ast.Return if call else ast.Continue
    is_a_skip = len(node.body) == 1 and isinstance(node.body[0], skip)
    otherwise = node.orelse or statement.after * is_a_skip
    negated: list[ast.expr] = [ast.UnaryOp(ast.Not(), part) for part in _parts(test, ast.Or)]
    if not _leaves(node.body):
        own, lines = span(node, node.body[-1]), span(call or first, call or node.body[-1])
        yield Branch(words, file, own, _parts(test, ast.And), lines)
    if otherwise and not _leaves(node.orelse):
        own, lines = span(otherwise[0], otherwise[-1]), span(call or first, call or otherwise[-1])
        yield Branch(f"the other side of {words}", file, own, negated, lines)


def _leaves(block: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Break | ast.Return | ast.Continue) for node in block)


def _parts(test: ast.expr, operator: type[ast.boolop]) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, operator) else [test]
