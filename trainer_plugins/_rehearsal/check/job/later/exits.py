"""Tells whether a test of the user's ends a running loop, by following its answer in the source.

The answer may reach a `break` through `and`, `or` and `not`, a flag, or a helper's result. The
`return` of any other helper, as in a schedule of rates, ends no loop.
"""

import ast
import inspect
from types import FrameType
from typing import TYPE_CHECKING, Any

from trainer_plugins._core.frames import users_frame
from trainer_plugins._core.syntax import ancestors, called, node_running_in, nodes_starting_on

from .comparisons import Comparisons, Site

if TYPE_CHECKING:
    from .loop import Loop

_TRAINERS_FLAGS = ("should_training_stop", "should_stop")  # of transformers, and of Lightning
_LOOPS = ast.For | ast.AsyncFor | ast.While
_MAX_HEARD = 64  # iterations of an evaluation, which is cut by then


def ending_answer(loop: "Loop", site: Site) -> bool | None:
    """Returns the answer at which the comparison that is running ends the loop, if one does."""
    if site.span is None or (frame := users_frame()) is None:
        return None
    nodes = nodes_starting_on(site.file, site.span[0])
    tests = [node for node in nodes if isinstance(node, ast.expr) and span_of(node) == site.span]
    answers = (x for x in (True, False) for test in tests if _Path(loop, frame).follow(test, x))
    return next(answers, None)


def span_of(node: ast.expr) -> tuple[Any, ...]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


class EvaluationExits:
    """Hears the tests that end a loop which does not train, such as `if n >= most: break`."""

    def __init__(self, loop: "Loop") -> None:
        self.comparisons, self._loop = Comparisons(), loop
        self._answers: dict[Site, bool | None] = {}
        self._iteration = loop.iteration

    def see(self, site: Site, number: int, value: object) -> None:
        loop, comparisons = self._loop, self.comparisons
        if loop.pace or loop.iteration > _MAX_HEARD:
            return
        if site not in self._answers:
            self._answers[site] = ending_answer(loop, site)
        if loop.iteration != self._iteration:
            self._iteration = loop.iteration
            comparisons.forget_false_exits()
            comparisons.begin_iteration()
        answer = self._answers[site]
        if answer is not None and (values := comparisons.collect(site, number, value)):
            at = {loop.site: loop.iteration}
            comparisons.ask(site, values, at, {}, lambda: answer, may_refute=True)


class _Path:
    """Follows a truth value through the code that `frame` runs. It passes one flag at most."""

    def __init__(self, loop: "Loop", frame: FrameType, *, is_past_a_flag: bool = False) -> None:
        self._loop, self._frame, self._is_past_a_flag = loop, frame, is_past_a_flag
        # A generator that ends takes the items away from its reader.
        self._is_a_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)

    def follow(self, node: Any, value: bool) -> bool:
        """Whether the loop ends once the expression has that value."""
        match parent := node.parent:
            case ast.UnaryOp(ast.Not()):
                return self.follow(parent, not value)
            case ast.BoolOp(operator, operands):
                is_enough = isinstance(operator, ast.Or) == value or node is operands[-1]
                return is_enough and self.follow(parent, value)
            case ast.While():
                return not value and self._is_the_loop(parent)
            case ast.If(_, body, orelse):
                return any(map(self._ends_it, body if value else orelse))
            case ast.Assign([ast.Name(flag) | ast.Attribute(_, flag)], result) if node is result:
                return self._follow_a_flag(flag, value)
            case ast.Return() if self._frame is not self._loop.frame:
                return self._follow_a_result(value)
        return False

    def _follow_a_result(self, value: bool) -> bool:
        if (caller := self._frame.f_back) is None or users_frame(caller) is not caller:
            return False
        call = node_running_in(caller)  # A property is called by an attribute.
        is_a_call = isinstance(call, ast.Call | ast.Attribute)
        return is_a_call and _Path(self._loop, caller).follow(call, value)

    def _ends_it(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Break():
                loops = (x for x in ancestors(statement) if isinstance(x, _LOOPS))
                return self._is_a_generator or self._is_the_loop(next(loops))
            case ast.Return() if self._is_a_generator or self._frame is self._loop.frame:
                return True
            case ast.Return(ast.Constant() as result) | ast.Assign(_, ast.Constant() as result):
                return self.follow(result, bool(result.value))
        return called(getattr(statement, "value", None)) == "exit"

    def _is_the_loop(self, node: ast.stmt) -> bool:
        return self._frame is self._loop.frame and node.lineno == self._loop.site.first_line

    def _follow_a_flag(self, flag: str, value: bool) -> bool:
        loop = self._loop
        if loop.frame is None or not loop.site.first_line:  # It is a trainer's.
            return value and flag in _TRAINERS_FLAGS
        starting = nodes_starting_on(loop.site.file, loop.site.first_line)
        inside = (part for x in starting if isinstance(x, _LOOPS) for part in ast.walk(x))
        uses = (x for x in inside if getattr(x, "id", getattr(x, "attr", None)) == flag)
        path = _Path(loop, loop.frame, is_past_a_flag=True)
        return not self._is_past_a_flag and any(path.follow(use, value) for use in uses)
