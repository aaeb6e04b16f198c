"""Skips the user's training loops ahead, to the iterations in which their code does something new.

We never answer a test for the job. A jump only raises the loop's index and the job's counters to
what they would be in that iteration. The code then takes its own branches, in the real run's order.
"""

import collections
import contextlib
import itertools
import math
import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainer_plugins._core.frames import frames
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches

from ...messages import Branches, Departure, Moment
from ..departures import Departures
from .comparisons import Comparisons, Site
from .counters import Counter, Counts, Pace, count_in, number_in
from .items import ReadingLimits
from .loop import Loop, LoopSite
from .prediction import Comparison, Position
from .recurrences import Recurrence
from .recurring import RecurringCount
from .series import Series

if TYPE_CHECKING:
    from ..rows.passes import Stack

_MAX_JUMPS = 16  # for comparisons that have not turned yet, in one outermost loop
_MAX_VISITS = 12  # in one outermost loop, to comparisons that count how often they are reached
_MAX_TRIES = 2  # for one comparison. With accumulation, the first may fall a step short.
_MAX_ROUGH_TRIES = 8
_SHORTFALL = 16  # A jump to a rough prediction stops short by this part of the way.
_MAX_FILLED = 10**6  # items that we add to a list
_MAX_FILLED_TENSORS = 20_000  # The job may call a simulated kernel on each.
_MAX_HISTORIES = 200  # in one table. One with more is by row, and would slow each step.
_SHORT = 3  # iterations. Such a loop, as over the phases of a run, always runs whole.
_WAIT_SECONDS = 5.0  # for the other ranks. Without their answer, a loop takes its next iteration.
_LEAST_WAIT_SECONDS = 0.02


class _Thread(threading.local):
    """Holds the loops that one thread is running."""

    def __init__(self) -> None:
        self.loops: list[Loop] = []  # those that are running, outermost first
        self.nest: list[Loop] = []  # those of them that train
        self.listens = False
        self.progress = 0  # its steps, and the batches that it has read from loaders
        self.counted_by_the_items: set[object] | None = None  # while a loop reads on


class Steering:
    """Hears what the rewritten code does, and decides where each loop goes next.

    `rewriting.py` makes the user's code call the methods under "Hooks". Through them we learn how
    fast each counter rises and which comparisons the loop makes. Once `is_due()` says that the job
    has taken enough steps, a loop jumps to just before the next comparison turns, or else it ends.
    Whoever cuts the job's loops sets `is_due` and `count_collectives`, and calls `on_step`.
    """

    def __init__(self, departures: Departures) -> None:
        self.departures, self.thread = departures, _Thread()
        self.is_due: Callable[[], bool] = bool
        self.count_collectives: Callable[[], int] = int
        self.after_training: Callable[[], object] = bool  # when an outermost loop has ended
        self.branches = Branches({}, set())
        self.take, self.identity = self.branches.taken.add, id
        self.series = Series(self.branches)
        self.taken_at_the_turn: set[str] | None = None  # if a count has just changed an answer
        self.latest: list[tuple[Loop, int]] = []  # each training loop, with its latest iteration
        self.shortened: dict[LoopSite, Loop] = {}  # the evaluations that have skipped iterations
        self._paces: dict[LoopSite, Pace] = {}
        self._counters: dict[object, Counter] = {}
        self._recurrences: dict[object, Recurrence] = {}
        self._limits = ReadingLimits()
        self.comparisons = Comparisons()
        self._tries = collections.Counter[tuple[Comparison, Loop]]()
        self._nests = self._jumps = self._visits = 0
        self._wait = _WAIT_SECONDS

    # Hooks

    def loop(self, site: tuple[Any, ...]) -> Loop:
        return Loop(self, LoopSite(*site), sys._getframe(1))

    def each(self, site: tuple[Any, ...], iterable: Iterable[Any]) -> Iterator[Any]:
        return Loop(self, LoopSite(*site), sys._getframe(1)).items(iterable)

    def goes_on(self, site: tuple[Any, ...]) -> bool:
        if not (loop := next((x for x in reversed(self.thread.loops) if x.site == site), None)):
            return True
        loop.iteration += 1
        return loop.pace is None or self.begin_iteration(loop)

    def reach(self, branches: tuple[str, ...]) -> None:
        if self.thread.listens and branches[0] not in self.branches.reached:
            self.branches.reached.update(dict.fromkeys(branches, len([*frames()])))

    def see(self, site: Site, number: int, value: Any) -> Any:
        is_heard = self.thread.listens and self.thread.nest
        if is_heard and (values := self.comparisons.collect(site, number, value)):
            self.ask(site, values)
        return value

    def see_length(self, site: Site, values: Any) -> Any:
        self.see(site, 0, len(values) if type(values) is list else None)
        return values

    def see_truth(self, site: Site, value: Any) -> Any:
        return self.see(site, 0, value) if type(value) is int else value

    def is_behind(self, key: object, value: object, name: str = "") -> bool:
        if self.thread.counted_by_the_items is not None:
            self.thread.counted_by_the_items.add(key)
        if not (self.thread.listens and self.thread.nest) or (number := count_in(value)) is None:
            return False
        if key in self._counters and self._counters[key].value == number:
            return False  # Adding 0, as `steps += is_due` does, is like not coming to that line.
        is_reset = key in self._counters and self._counters[key].count(number)
        counter = self._counters.setdefault(key, Counter(number))
        for loop in self.thread.nest if is_reset else ():
            if loop.pace and loop.counts:  # It was not reset just before this loop began.
                loop.pace.rises[key] = 0
        if type(number) is int and (pace := self.thread.nest[-1].pace):
            pace.rounds.risen.add(key)
            if name:  # No test reads a list's length or a library's count by its name.
                count = self.comparisons.note_a_count(key, name, counter, self._position())
                count.was_reset |= is_reset
        return counter.owed != 0

    def catch_up(self, key: object) -> Any:
        return self._counters[key].catch_up()

    def skip(self, key: object, value: int, counter: Iterator[int]) -> int:
        """Takes from an `itertools.count` what the skipped iterations would have taken."""
        if type(counter) is not itertools.count or (owed := self.catch_up(key)) > _MAX_FILLED:
            return value
        return next(number for number in counter if abs(number - value) >= abs(owed))

    def is_a_number(self, value: object) -> bool:
        return self.thread.listens and bool(self.thread.nest) and isinstance(value, int | float)

    def repeat(self, key: object, name: str, formula: str, value: float, *operands: object) -> Any:
        """Returns the value after the skipped runs of its statement. A counter counts those."""
        if (statement := self._recurrences.get(key)) is None:
            statement = self._recurrences[key] = Recurrence(name, formula, value, operands)
        else:
            statement.note_a_run(value, operands)
        if not statement.is_regular:
            return value
        if self.is_behind(key, statement.runs):
            skipped = self.catch_up(key)
            statement.runs, statement.owed = statement.runs + skipped, statement.owed + skipped
        if statement.owed:
            statement.catch_up(self.comparisons.waiting_for(name))
        return statement.value

    def fill(self, key: object, values: Any) -> None:
        """A history of losses gets an entry for each skipped step, since the job may index it.

        The new entries repeat earlier ones, and go before the latest. So the first of equal
        entries, which `argmin` gives, is always of a step that ran.
        """
        is_a_history = self.thread.listens and type(values) in (list, collections.deque) and values
        if is_a_history and number_in(values[-1]) is not None and self.is_behind(key, len(values)):
            most = _MAX_FILLED if isinstance(values[-1], numbers.Real) else _MAX_FILLED_TENSORS
            latest, count = values.pop(), max(min(self.catch_up(key), most), 0)
            values += [*itertools.islice(itertools.cycle(values or [latest]), count), latest]

    def fill_in(self, key: object, table: Any, name: object) -> None:
        """Fills one of several histories, as after `history[name].append(loss)`."""
        is_small = isinstance(table, dict | list) and len(table) <= _MAX_HISTORIES
        if is_small and isinstance(name, str | int):
            self.fill((key, name), table[name])

    @contextlib.contextmanager
    def watching(self, errors: tuple[int, ...]) -> Iterator[None]:
        yield
        for error in errors:
            self.departures.on_passing(error, self.moment(self.latest))

    # What the loops and their cutters call

    def raise_attribute(self, owner: object, name: str) -> None:
        """Makes up for skipped iterations in a library's count, which not every call raises."""
        key, value = (id(owner), name), vars(owner).get(name)
        if self.is_behind(key, value):
            setattr(owner, name, value + self.catch_up(key))

    def on_move(self, *, to_the_host: bool) -> None:
        """A training loop has moved a module between the host and the device."""
        self.comparisons.note_a_move(self._position(), to_the_host=to_the_host)

    def forget_the_running_loops(self) -> None:
        """Each forked rank was started in another iteration of its parent's loop."""
        self.thread = _Thread()

    def moment(self, nest: list[tuple[Loop, int]]) -> Moment:
        return (self._nests, *(iteration for _, iteration in nest)) if nest else ()

    def shorten(self, loop: Loop) -> None:
        """An evaluation skips ahead. Its last iterations show which of its branches never ran."""
        self.shortened[loop.site], self.thread.listens = loop, True

    def leave(self, loop: Loop) -> None:
        if self.shortened.get(loop.site) is loop:
            self.thread.listens = bool(self.thread.nest)
        if loop in self.thread.loops:
            self.thread.loops.remove(loop)
        if loop.pace is not None and loop in self.thread.nest:
            self.series.on_leave(loop)
            self.thread.nest.remove(loop)
            self.thread.listens = bool(self.thread.nest)
            self.comparisons.begin_iteration()
            if not self.thread.nest:
                self.after_training()

    def train(self, loop: Loop) -> None:
        if not self.thread.nest:
            self._nests, self._jumps, self._visits = self._nests + 1, 0, 0
            self.comparisons, self._counters, self._paces = Comparisons(), {}, {}
            self._tries.clear()
            self._recurrences.clear()
            self.taken_at_the_turn = None
        loop.pace = self._paces.setdefault(loop.site, Pace())
        self.thread.listens = True
        self.thread.nest.append(loop)
        self.latest = [(each, each.iteration) for each in self.thread.nest]

    def on_step(self, optimizer: object = None, *, is_its_first: bool = False) -> None:
        """An optimizer has stepped, so each running loop is a training loop."""
        self.thread.listens = True
        self.thread.progress += 1
        for loop in self.thread.loops:
            loop.has_stepped = True
            if loop.pace is None:
                self.train(loop)
        for loop in self.thread.nest[:-1]:
            assert loop.pace is not None
            loop.pace.holds_a_loop = True
            loop.pace.renews |= is_its_first and loop.iteration > 0
        if self.thread.loops and (pace := self.thread.loops[-1].pace):
            pace.rounds.stepped.add(id(optimizer))

    def _position(self) -> Position:
        return {loop.site: loop.iteration for loop in self.thread.nest}

    def ask(self, site: Site, values: list[object]) -> None:
        indices = {loop.site.name: loop.pace.index for loop in self.thread.nest if loop.pace}
        may_refute = Departure.JUMP not in self.departures.made
        turns = self.comparisons.ask(site, values, self._position(), indices, may_refute=may_refute)
        if turns and self.taken_at_the_turn is None:
            self.taken_at_the_turn = set(self.branches.taken)

    def begin_iteration(self, loop: Loop, *, must_steer: bool = False) -> bool:
        """Returns whether the iteration is to run. It may have become a later one."""
        assert loop.pace is not None
        loop.pace.is_fed |= loop.feed is not None
        self.comparisons.forget_false_exits()
        has_stepped = loop.take_a_stride()
        # A comparison at the top of the loop is first heard in the iteration after the first step.
        is_known = has_stepped and loop.pace.stride and (loop.counts or not self.comparisons)
        goes_on = not (loop.ahead and loop.iteration >= loop.length)
        if has_stepped and goes_on:  # The last step may have accumulated fewer batches.
            counts = self._counts()
            if loop.counts:
                loop.pace.measure(loop.iteration - loop.counts[0], loop.counts[1], counts)
            loop.counts = loop.iteration, counts
        may_leave = not loop.is_fed and loop.length > _SHORT
        is_due = (self.is_due() and may_leave and self.departures.may_leave_loops) or must_steer
        may_jump = goes_on and is_known and loop.iteration > loop.target
        if may_jump and (feed := loop.feed) and feed.lingers:
            if feed.is_measured and not feed.is_spent:
                loop.end = min(loop.end, loop.likely_end())
                feed.is_spent = not self.advance(loop)
        elif may_jump and is_due:
            loop.end = loop.end if must_steer else loop.likely_end()
            if not (goes_on := self.advance(loop)) and not must_steer:
                self._depart(loop, "ended {} early")
            if loop.length == math.inf and not (must_steer or loop.feed):
                loop.length = loop.end  # Another rank may know it, and will end there.
        self.comparisons.begin_iteration()
        self.taken_at_the_turn = None
        self.latest = [(each, each.iteration) for each in self.thread.nest]
        return goes_on

    def _counts(self) -> Counts:
        return {key: each.value + each.owed for key, each in self._counters.items()}

    def advance(self, loop: Loop) -> bool:
        """Jumps to one step before the next one worth running. Returns False if none is left."""
        assert loop.pace is not None
        loop.pace.length = loop.end
        target, loop.end = self._agree(loop, self._next_target(loop), loop.end)
        target = self._read_on(loop, target)
        if target >= loop.end:
            return False
        loop.target, stride = int(target), loop.pace.stride
        # Two steps run up to the target. In the first, each counter catches up at whichever line
        # raises it, so that in the second all tests see true counts.
        strides = (loop.target + 1 - loop.iteration) // stride - 2
        if loop.feed and loop.feed.lingers:  # Its reader may hold batches that are still to run.
            strides = int(min(strides * stride, loop.feed.longest_jump) // stride)
        if strides > 0:
            recurring = {key: count for key, count, _ in self._awaited_counts()}
            for count in recurring.values():
                count.skip(self._position(), self._lengths(loop, strides * stride, count.loops))
            for key in loop.pace.rises.keys() - recurring.keys():
                self._counters[key].owe(loop.pace.rises[key], strides)
            loop.jump(strides * stride)
            loop.counts = loop.counts and (loop.iteration, self._counts())
            self._depart(loop, f"skipped to iteration {loop.iteration + 1:,} of {{}}")
        return True

    def _read_on(self, loop: Loop, target: float) -> float:
        """Returns the target, or the last iteration if the loop's own items end before that."""
        may_jump = self.departures.allows(Departure.JUMP)
        if not (may_jump and loop.can_read_on() and self._limits.allow_it):
            return target
        assert loop.pace is not None
        assert loop.source is not None
        target, keep = min(target, loop.end - 1), 3 * loop.pace.stride
        if target - loop.iteration < keep:  # That is too near for a jump.
            return target
        self._depart(loop, "read ahead in {} to skip iterations")
        with Patches() as patches:
            patches.set(self.thread, "listens", False)
            patches.set(self.thread, "counted_by_the_items", counted := set[object]())
            try:
                left = loop.source.read_on(target - loop.iteration, keep, self._limits)
            finally:  # A rerun must come as far to clear an error of the generator's.
                self.latest[-1] = loop, loop.iteration + loop.source.read_ahead
        loop.pace.rises |= dict.fromkeys(counted & loop.pace.rises.keys(), 0)
        if left is not None:
            loop.pace.length = loop.length = loop.end = loop.iteration + left
        return min(target, loop.end - 1)

    def _awaited_counts(self) -> Iterator[tuple[object, RecurringCount, Comparison]]:
        """A count that rises in each stride, as under accumulation, goes by its pace instead."""
        awaited = self.comparisons.awaited_counts(self._position())
        return (x for x in awaited if not self._paces[x[1].loops[-1]].rises.get(x[0]))

    def _lengths(self, loop: Loop, iterations: float, sites: tuple[Any, ...]) -> dict[Any, float]:
        """So many iterations of the loop, and the length of each of `sites` that is inside it."""
        inside = sites[len(self._position()) :]
        return {loop.site: iterations} | {site: self._paces[site].length for site in inside}

    def _depart(self, loop: Loop, words: str) -> None:
        self.series.on_cut(loop)
        site = loop.site
        place = f"the loop at {site.place}" if site.first_line else site.file
        self.departures.record(Departure.JUMP, words.format(place))
        detail(f"{place} runs only its first iterations and some later ones")

    def _next_target(self, loop: Loop) -> float:
        """The first iteration in which a comparison turns, or the last if the job counts them."""
        assert loop.pace is not None
        if self.series.goes_on(loop):
            return loop.iteration
        # A pass that we have cut must raise its counters in any run, or a low count could pass
        # where the real one fails.
        if not (self.departures.allows(Departure.JUMP) or loop.is_fed):
            return math.inf
        iterations, visits = self._turns(loop)
        is_counted = loop.pace.index.at or any(loop.pace.rises.values()) or loop.needs_its_last
        last = loop.end - 1 if is_counted and loop.iteration < loop.end else math.inf
        first = min(iterations.values(), default=last)
        if (move := self.comparisons.move_before(first, self._position())) is not None:
            return move
        if not iterations:
            return last
        nearest = [each for each in iterations if iterations[each] == first]
        for comparison in nearest:
            comparison.was_aimed_at = True
        if first in visits:
            self._visits += 1
            return first
        self._tries.update((each, loop) for each in nearest)
        is_rough = any(each.is_rough for each in nearest)
        shortfall = math.ceil((first - loop.iteration) / _SHORTFALL) if is_rough else 0
        self._jumps += not shortfall and any(len(each.answers) == 1 for each in nearest)
        return first - shortfall

    def _turns(self, loop: Loop) -> tuple[dict[Comparison, int], set[int | None]]:
        """Returns the iteration to go to for each comparison, and those that are only visits."""
        now, iterations, visits = self._position(), dict[Comparison, int](), set[int | None]()
        visits_left = _MAX_VISITS - self._visits
        counts = {comparison: count for _, count, comparison in self._awaited_counts()}
        for comparison, inside in self.comparisons.asked_inside(now):
            lengths = self._lengths(loop, loop.end - loop.iteration, (*now, *inside))
            most = _MAX_ROUGH_TRIES if comparison.is_rough else _MAX_TRIES
            has_tries = self._tries[comparison, loop] < most
            # One that every iteration reaches is first tried by jumps, which cost less.
            may_visit = comparison.deciding_guards or not (inside or has_tries)
            iteration = None
            if len(comparison.answers) > 1:
                is_followed = comparison.has_a_schedule and self.series.is_affordable()
                times = _MAX_VISITS if is_followed else 1
                if self._tries[comparison, loop] < most + _MAX_TRIES * times:
                    iteration = self.comparisons.next_turn(comparison, now, lengths, times)
            elif count := counts.get(comparison):
                lengths = self._lengths(loop, loop.end - loop.iteration, count.loops)
                if (ahead := count.visits_until_a_turn(comparison)) and ahead <= visits_left:
                    visits.add(iteration := count.iteration_of_visit(1, now, lengths))
                elif ahead and self._tries[comparison, loop] < most + _MAX_TRIES:
                    iteration = count.iteration_of_visit(ahead, now, lengths)
            elif may_visit and visits_left and comparison.may_count_its_visits(visits_left):
                visits.add(iteration := comparison.first_iteration(None, now, lengths))
            elif has_tries and self._jumps < _MAX_JUMPS:
                iteration = comparison.first_iteration(False in comparison.answers, now, lengths)
            if iteration is not None:
                iterations[comparison] = iteration
        return iterations | self._turns_of_recurrences(loop), visits

    def _turns_of_recurrences(self, loop: Loop) -> dict[Comparison, int]:
        assert loop.pace is not None
        iterations = dict[Comparison, int]()
        for key in self._recurrences.keys() & loop.pace.rises.keys():
            statement, pace = self._recurrences[key], loop.pace.rises[key] / loop.pace.stride
            waiting = self.comparisons.waiting_for(statement.name) if pace else []
            tests = [x for x in waiting if len(x.answers) < 2 and self._tries[x, loop] < _MAX_TRIES]
            turns = statement.runs_until_each_turns(tests, (loop.end - loop.iteration) * pace)
            for test, runs in turns.items():
                iterations[test] = loop.iteration + max(math.ceil(runs / pace) - 1, 0)
        return iterations

    def _agree(self, loop: Loop, target: float, end: float) -> tuple[float, float]:
        """Ranks that train together must make the same jumps, even for a branch of one alone."""
        from torch.distributed import DistNetworkError

        from trainer_plugins._core import peers

        if self.count_collectives() == loop.collectives:
            return target, end
        key = f"{loop.site[:3]} {self._nests} {[*self._position().values()]}"
        try:
            least = peers.agree(key, (target, end), _least_of_each, self._wait, polls=True)
        except DistNetworkError:  # Rank 0 has ended, which the job's next collective will show.
            least = None
        # Once a rank has skipped a batch, the ranks are in different iterations for good.
        self._wait = _WAIT_SECONDS if least else max(self._wait / 2, _LEAST_WAIT_SECONDS)
        return least or (loop.iteration, max(end, loop.iteration + 1))

    def iterations_until_exit(self, loop: Loop) -> float:
        """Returns how many more iterations run before a test on a counter ends the loop."""
        now = self._position()
        iterations = (
            comparison.first_iteration(comparison.exit, now, {loop.site: math.inf})
            for comparison, _ in self.comparisons.asked_inside({})
            if comparison.exit is not None and loop.site in now
        )
        return min((at for at in iterations if at is not None), default=math.inf) - loop.iteration

    def is_in_a_cut(self, stack: "Stack") -> bool:
        """Whether an error arose in a loop over a loader, which a run with no jumps still cuts."""
        sites = [site for site, pace in self._paces.items() if pace.is_fed]
        return any(
            frame.f_code.co_filename == site.file and site.first_line <= line <= site.last_line
            for frame, line in stack
            for site in sites
        )

    @property
    def may_hide_code(self) -> bool:
        """Whether a longer run might take a branch that this one has not."""
        is_cut = bool(self.departures.made)
        return is_cut and self.comparisons.depend_on_data and bool(self.branches.not_taken)


def _least_of_each(parts: list[tuple[float, float]]) -> tuple[float, float]:
    return min(target for target, _ in parts), min(end for _, end in parts)
