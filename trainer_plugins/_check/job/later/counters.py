"""Finds the integers that a user's loop counts with, and tells those that count its steps."""

import ast
import math
from typing import NamedTuple

from .expressions import sources_in
from .loop_source import Running, running_loops
from .statements import Statement, statements_of


class Write(NamedTuple):
    """An assignment in the loop's names. `rise` is the 2 of `n += 2` and of `n = n + 2`."""

    target: ast.expr
    value: ast.expr
    rise: ast.expr | None
    guards: list[ast.expr]

    @property
    def name(self) -> str:
        return ast.unparse(self.target)


def write_in(statement: Statement) -> Write | None:
    match statement.node:
        case ast.AugAssign(target, operator, operand):
            value: ast.expr = ast.BinOp(target, operator, operand)
        case ast.Assign([ast.Name() | ast.Attribute() | ast.Subscript() as target], value):
            pass
        case _:
            return None
    written, value = map(statement.in_the_loops_names, (target, value))
    match value:
        case ast.BinOp(left, ast.Add(), rise) if ast.unparse(left) == ast.unparse(written):
            return Write(written, value, rise, statement.guards)
    return Write(written, value, None, statement.guards)


def _writes_of(loop: Running) -> list[Write]:
    return [write for write in map(write_in, statements_of(loop)) if write]


def counters_of(loop: Running) -> dict[str, int]:
    """The integers that it computes, by their source."""
    return _counters_among(_writes_of(loop), loop)


def _counters_among(writes: list[Write], loop: Running) -> dict[str, int]:
    targets = [write.target for write in writes if isinstance(write.value, ast.BinOp)]
    if own := loop.own_counter():
        targets.append(own)
    values = {ast.unparse(target): loop.value_of(target) for target in targets}
    return {name: value for name, value in values.items() if type(value) is int}


def stride_of(loop: Running, counter: str) -> int:
    """A counter that rises by 4 has no value in between."""
    rises = [loop.value_of(w.rise) for w in _writes_of(loop) if w.name == counter and w.rise]
    return math.gcd(*(rise if type(rise) is int else 1 for rise in rises)) or 1


def steady_counters(loop: Running, steps: int) -> set[str]:
    """Those that rise whatever the data and the model do. It has run at least `steps` steps.

    A count of bad batches is none, and nor is a batch's length: no real run need raise these.
    """
    writes = _writes_of(loop)
    values = _counters_among(writes, loop)
    steady = {ast.unparse(own) for other in running_loops() if (own := other.own_counter())}

    def is_regular(write: Write) -> bool:
        if isinstance(write.value, ast.Constant):  # it starts again when it is full
            return any(write.name in sources_in(guard) for guard in write.guards)
        if write.rise is None:
            return not steady.isdisjoint(sources_in(write.value))
        if values[write.name] >= max(steps - 1, 1):
            return True
        is_fixed = type(rise := loop.value_of(write.rise)) is int and rise > 0
        return is_fixed and all(map(_comes_by_count, write.guards))

    for _ in range(2):  # one may be computed from another
        steady |= {n for n in values if all(is_regular(w) for w in writes if w.name == n)}
    return steady


def _comes_by_count(guard: ast.expr) -> bool:
    has_a_period = any(isinstance(node, ast.Mod) for node in ast.walk(guard))
    return has_a_period or ast.unparse(guard) == "StopIteration"
