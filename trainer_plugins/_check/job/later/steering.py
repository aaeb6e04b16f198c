"""Steers a user's loops as a debugger would: into an `if step % 500 == 0`, and out at the end."""

import ast
import dataclasses
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...._base.notes import note
from ...._findings.finding import short_path
from ..departures import Departures
from .branches import Branch, branches_of
from .counters import stride_of
from .expressions import as_function, sources_in, value_of_variable
from .loop_source import Running
from .way_out import WayOut, assign, way_out_of


@dataclasses.dataclass
class _Waiting:
    """Branches on one line that wait for `counter`, which the real run takes up to `last`."""

    loop: Running
    branches: list[Branch]
    counter: str
    last: float
    laps: int = 0  # to let pass first

    def target(self) -> int | None:
        """The next value at which all are taken, unless they have been."""
        return self._search(skips_taken=True)

    def value_needed(self) -> int | None:
        """The value nearest to the present one at which their tests of this counter hold."""
        return self._search(skips_taken=False)

    def _search(self, *, skips_taken: bool) -> int | None:
        loop, counter = self.loop, self.counter
        # Beside the counter they may test the rank or call a function, which the job then does.
        tests = [
            test
            for branch in self.branches
            for test in branch.tests
            if counter in sources_in(test) and as_function(loop.frame, test, counter)
        ]
        if not tests or type(now := value_of_variable(loop.frame, counter)) is not int:
            return None
        test = ast.UnaryOp(ast.Not(), ast.UnaryOp(ast.Not(), ast.BoolOp(ast.And(), tests)))
        stride = stride_of(loop, counter)
        past = range(now, min(now, 1) - 1, -stride)
        if skips_taken and loop.first_value(test, counter, past) is not None:
            return None
        end = sys.maxsize if self.last == math.inf else int(self.last) + 1
        return loop.first_value(test, counter, range(now, end, stride))

    def take_in(self, other: "_Waiting") -> bool:
        """Returns whether one value of the counter serves both."""
        both = dataclasses.replace(self, branches=self.branches + other.branches)
        if fits := other.counter == self.counter and both.target() is not None:
            self.branches = both.branches
        return fits

    def say_not_reached(self) -> None:
        for branch in self.branches:
            note(f"not reached: {branch.words} at {branch.place}")


@dataclasses.dataclass
class _Exit:
    """The way out of the loop at the line `start`, after so many more laps."""

    start: int
    way: WayOut
    laps: int

    def is_due(self) -> bool:
        is_due = self.laps == 0
        self.laps = 1 if is_due else self.laps - 1  # a lap of an outer loop starts it anew
        return is_due


class _Change(NamedTuple):
    """Variables that we have set, and their real values, for as long as `frame` is in `lines`."""

    frame: FrameType
    lines: range
    real_values: dict[str, object]
    counter: tuple[str, int] | None = None  # with the value that we gave it

    def undo(self) -> None:
        """A counter keeps what those lines have added to it."""
        values = self.real_values
        if self.counter:
            name, given = self.counter
            now, real = value_of_variable(self.frame, name), values[name]
            if type(now) is int and type(real) is int and now > given:
                values = {name: real + now - given}
        assign(self.frame, values)


class Steering:
    """Python's line tracing is on only while something is left to do."""

    def __init__(self, departures: Departures, must_stay: Callable[[], bool]) -> None:
        self._departures, self._must_stay = departures, must_stay
        self._branches: dict[tuple[FrameType, int], _Waiting] = {}
        self._seen: set[tuple[str, str]] = set()
        self._lasts: dict[tuple[CodeType, range], dict[str, float | None]] = {}  # by the loop
        self._changes: list[_Change] = []
        self._exits: dict[tuple[FrameType, int], _Exit] = {}  # by the first line of its body
        self._frames: set[FrameType] = set()
        self._process = os.getpid()
        self._taken: dict[str, set[int]] = {}  # the lines of those branches, by file

    def was_in_a_branch(self, stack: list[tuple[FrameType, int]]) -> bool:
        """Whether an error arose in one that we had taken."""
        return any(line in self._taken.get(f.f_code.co_filename, ()) for f, line in stack)

    @property
    def is_possible(self) -> bool:
        """Not under a debugger, or a tool that measures coverage."""
        return sys.gettrace() in (None, _ignore_calls)

    def enter_branches(self, loop: Running, lasts: dict[str, float | None]) -> int:
        """Take those that wait for one of these counters. Returns the laps that new ones need.

        `lasts` has the last value of each in the real run, or None if that is not known.
        """
        before = len(self._branches)
        self._lasts[loop.frame.f_code, loop.lines] = lasts
        for branch in branches_of(loop):
            for counter, last in lasts.items():
                waiting = _Waiting(loop, [branch], counter, math.inf if last is None else last)
                if (branch.words, branch.place) in self._seen or waiting.target() is None:
                    continue
                self._seen.add((branch.words, branch.place))
                if last is None or not self.is_possible:
                    waiting.say_not_reached()
                    continue
                first = self._branches.setdefault((loop.frame, branch.lines[0]), waiting)
                if first is not waiting and not first.take_in(waiting):
                    waiting.say_not_reached()
                self._trace(loop.frame)
        return self._put_in_order(loop, lasts) if len(self._branches) > before else 0

    def _put_in_order(self, loop: Running, counters: Iterable[str]) -> int:
        """As in the real run, since a branch may need what an earlier step's has made."""
        own = [(line, w) for (_, line), w in self._branches.items() if w.loop == loop]
        for counter in counters:
            queue = sorted((w.target() or 0, line, w) for line, w in own if w.counter == counter)
            for (_, line, waiting), (_, next_line, following) in itertools.pairwise(queue):
                following.laps = waiting.laps + (next_line < line)
        return self._laps_for_branches(loop)

    def _laps_for_branches(self, loop: Running) -> int:
        return max((w.laps + 1 for w in self._branches.values() if w.loop == loop), default=0)

    def leave(self, loop: Running) -> bool:
        """End it once a second lap and its branches have run. Returns whether that can be done."""
        if (way := way_out_of(loop)) is None or not self.is_possible:
            return False
        own = loop.own_counter()
        is_in_its_first_lap = own is not None and loop.value_of(own) == 0
        exit = _Exit(loop.node.lineno, way, max(is_in_its_first_lap, self._laps_for_branches(loop)))
        self._exits.setdefault((loop.frame, loop.node.body[0].lineno), exit)
        self._trace(loop.frame)
        return True

    def _trace(self, frame: FrameType) -> None:
        if self.is_possible:
            self._frames.add(frame)
            frame.f_trace = self._at_a_line
            sys.settrace(_ignore_calls)

    def _at_a_line(self, frame: FrameType, event: str, argument: object) -> Any:
        place = frame, frame.f_lineno
        if event == "exception":
            return self._at_a_line
        for change in self._changes[::-1]:
            if change.frame is frame and (event == "return" or frame.f_lineno not in change.lines):
                change.undo()
                self._changes.remove(change)
        if event == "return":
            self.forget(frame)
        elif place in self._exits and not self._must_stay() and self._exits[place].is_due():
            self._take(frame, self._exits[place])
        elif not self._changes and (waiting := self._branches.get(place)):
            waiting.laps -= 1
            if waiting.laps < 0:
                self._enter(self._branches.pop(place))
        if not (self._branches or self._exits or self._changes):
            self.forget()
        return self._at_a_line if frame in self._frames else None

    def _take(self, frame: FrameType, exit: _Exit) -> None:
        note(f"the loop at {short_path(frame.f_code.co_filename)}:{exit.start} ends early")
        self._departures.has_jumped = self._departures.has_cut_training = True
        lines, values = exit.way
        frame.f_lineno = lines[0]  # type: ignore[misc]
        if values:
            self._changes.append(_Change(frame, lines, assign(frame, values)))

    def _enter(self, waiting: _Waiting) -> None:
        if waiting.target() is None:
            return
        loop, lines = waiting.loop, waiting.branches[0].lines
        # A test may wait for two counters, as `epoch > 0 and step % 100 == 99` does.
        others = {
            counter: last
            for (code, span), lasts in self._lasts.items()
            if code is loop.frame.f_code and lines[0] in span
            for counter, last in lasts.items()
            if last is not None and counter != waiting.counter
        }
        for counter, last in ({waiting.counter: waiting.last} | others).items():
            value = dataclasses.replace(waiting, counter=counter, last=last).value_needed()
            if value in (None, value_of_variable(loop.frame, counter)):
                continue
            for branch in waiting.branches:
                note(f"{counter} is set to {value:,} for the branch at {branch.place}")
                self._taken.setdefault(branch.file, set()).update(branch.own_lines)
            self._departures.on_jump(counter)
            real = assign(loop.frame, {counter: value})
            self._changes.append(_Change(loop.frame, lines, real, (counter, value)))

    def forget(self, frame: FrameType | None = None) -> None:
        """One frame, or all. A branch that was never come to is named."""
        gone = set(self._frames) if frame is None else {frame}
        for (owner, line), branch in list(self._branches.items()):
            if owner in gone:
                del self._branches[owner, line]
                if os.getpid() == self._process:  # a loader's worker has a copy of the loop
                    branch.say_not_reached()
        self._exits = {place: way for place, way in self._exits.items() if place[0] not in gone}
        self._frames -= gone
        if not self._frames and sys.gettrace() is _ignore_calls:
            sys.settrace(None)


def _ignore_calls(frame: FrameType, event: str, argument: object) -> None:
    return None
