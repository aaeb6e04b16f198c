"""Repeats a statement such as `rate = max(floor, rate * decay)` for each skipped iteration.

`formula_of` turns the statement into plain arithmetic as the file loads, so no code of the user's
runs again. `+=` is left to `counters.py`, which also follows a count that rises unevenly.
"""

import ast
import functools
import math
from collections.abc import Callable

from trainer_plugins._core.syntax import called

from .counters import LARGEST
from .prediction import NEAR, Comparison

_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{function.__name__: function for function in (min, max, int, round)},
    **{"minimum": min, "maximum": max},
}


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

    def __init__(self, name: str, formula: str, value: float, operands: tuple[object, ...]) -> None:
        self._formula = _function_for(formula)
        self.name, self.value, self._operands = name, value, operands
        self.is_regular = all(map(_is_ordinary, (value, *operands)))
        self.runs = 1  # as in the real run
        self.owed = 0  # skipped runs that are still to be made up for

    def note_a_run(self, value: float, operands: tuple[object, ...]) -> None:
        if self.is_regular:
            is_alike = all(map(_is_ordinary, (value, *operands))) and operands == self._operands
            self.is_regular = is_alike and self._after(self.value) == value
        self.value, self.runs = value, self.runs + 1

    def catch_up(self, tests: list[Comparison]) -> None:
        """Stops where one of the tests on the value turns, since that one may stop the decay."""
        values = self._values(self.owed)
        turns = (
            x.first_turn(self.name, values, x.computed_with(self.name, self.value)) for x in tests
        )
        runs = min(filter(None, turns), default=self.owed)
        self.value, self.owed = values[min(runs, len(values) - 1)], self.owed - runs

    def runs_until_each_turns(self, tests: list[Comparison], most: float) -> dict[Comparison, int]:
        values = self._values(most) if tests and self.is_regular else []
        turns = {test: test.first_turn(self.name, values, test.answer) for test in tests}
        return {test: max(runs - self.owed, 0) for test, runs in turns.items() if runs is not None}

    def _values(self, runs: float) -> list[float]:
        """From the present one on. They end at a fixed point, or where the job itself will fail."""
        values = [self.value]
        for _ in range(int(min(runs, NEAR))):
            if (value := self._after(values[-1])) == values[-1] or not _is_ordinary(value):
                break
            values.append(value)
        return values

    def _after(self, value: float) -> float:
        try:
            return self._formula(value, self._operands)
        except (ArithmeticError, TypeError, ValueError):  # The job's own statement will show it.
            return math.nan


@functools.cache
def _function_for(formula: str) -> Callable[..., float]:
    return eval(f"lambda x, v: {formula}", dict(_FUNCTIONS))


def _is_ordinary(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST
