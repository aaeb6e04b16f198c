"""Repeats a statement such as `rate = max(floor, rate * decay)` for each skipped iteration.

`formula_of` turns the statement into plain arithmetic as the file loads, so no code of the user's
runs again. `+=` is left to `counters.py`, which also follows a count that rises unevenly.
"""

import ast
import math
from collections.abc import Callable, Iterator

from trainer_plugins._core.syntax import called

from .prediction import NEAR

_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{function.__name__: function for function in (min, max, int, round)},
    **{"minimum": min, "maximum": max},
}
_LARGEST = 2**63


def formula_of(target: ast.expr, value: ast.expr) -> tuple[str, list[str]] | None:
    """Returns the value as a function of `x` and `v[n]`, with the source of each `v[n]`.

    That is None unless the value is arithmetic on the target, and on what can be read again.
    """
    if not isinstance(value, ast.BinOp) and called(value) not in _FUNCTIONS:
        return None
    name, operands = ast.unparse(target), list[str]()

    def formula(part: ast.expr) -> ast.expr:
        if isinstance(part, ast.BinOp):
            return ast.BinOp(formula(part.left), part.op, formula(part.right))
        if isinstance(part, ast.Call) and called(part) in _FUNCTIONS and not part.keywords:
            return ast.Call(ast.Name(str(called(part))), [*map(formula, part.args)], [])
        if isinstance(part, ast.Constant):
            return part
        if (source := root_of(part) and ast.unparse(part)) == name:
            return ast.Name("x")
        operands.append(source or "")
        return ast.Name(f"v[{len(operands) - 1}]")

    tree = formula(value)
    reads_itself = any(getattr(part, "id", None) == "x" for part in ast.walk(tree))
    return (ast.unparse(tree), operands) if reads_itself and all(operands) else None


def root_of(node: ast.expr) -> ast.Name | None:
    """Returns `state` for `state.counts["steps"]`. To read any other form could have an effect."""
    while isinstance(node, ast.Attribute) or (
        isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    ):
        node = node.value
    return node if isinstance(node, ast.Name) else None


class Recurrence:
    """One such statement. It `is_regular` while it alone sets its target, from the same operands.

    So a factor that follows the loss is not repeated, and nor is a product that is begun anew.
    """

    def __init__(self, formula: str, value: float, operands: tuple[object, ...]) -> None:
        self._formula = eval(f"lambda x, v: {formula}", dict(_FUNCTIONS))
        self.value, self._operands = value, operands
        self.is_regular = all(map(_is_ordinary, (value, *operands)))
        self.runs = 1  # as in the real run
        self.owed = 0  # skipped runs that are still to be made up for

    def note_a_run(self, value: float, operands: tuple[object, ...]) -> None:
        if self.is_regular:
            is_alike = all(map(_is_ordinary, (value, *operands))) and operands == self._operands
            self.is_regular = is_alike and self._after(self.value) == value
        self.value, self.runs = value, self.runs + 1

    def catch_up(self, turns_at: Callable[[list[float]], int | None]) -> None:
        """Stops where a test on the value turns, since that test may stop the decay."""
        values = list(self._later_values())
        if values and (turn := turns_at(values)) is not None:
            self.value, self.owed = values[turn], self.owed - turn - 1
        else:
            self.value, self.owed = values[-1] if values else self.value, 0

    def _later_values(self) -> Iterator[float]:
        """They end at a fixed point, and before a value at which the job itself will fail."""
        value = self.value
        for _ in range(min(self.owed, NEAR)):
            before, value = value, self._after(value)
            if value == before or not _is_ordinary(value):
                return
            yield value

    def _after(self, value: float) -> float:
        try:
            return self._formula(value, self._operands)
        except (ArithmeticError, TypeError, ValueError):  # The job's own statement will show it.
            return math.nan


def _is_ordinary(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST
