"""Skips the user's training loops ahead, to the iterations in which their code does something new.

We never answer a test for the job. A jump only raises the loop's index and the job's counters to
what they would be in that iteration. The code then takes its own branches, in the real run's order.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainer_plugins._core.frames import frames
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches

from ...messages import Branches, Departure, Moment
from ..departures import Departures
from .comparisons import Comparisons, Site
from .counters import Pace
from .counting import Counting
from .exits import ending_answer
from .items import ReadingLimits
from .loop import Loop, LoopSite
from .running import RunningLoops
from .series import Series
from .targets import Targets

if TYPE_CHECKING:
    from ..rows.passes import Stack
    from ..sizing.growth import Growth

_SHORT = 3  # iterations. Such a loop, as over the phases of a run, always runs whole.
# Two steps run up to a jump's target. In the first, each counter catches up at whichever line
# raises it, so that in the second all tests see true counts.
_RUN_UP = 2
_WAIT_SECONDS = 5.0  # for the other ranks. Without their answer, a loop takes its next iteration.
_LEAST_WAIT_SECONDS = 0.02


class Steering:
    """Hears what the rewritten code does, and decides where each loop goes next.

    `rewriting.py` makes the user's code call the methods under "Hooks", and those of `counting`.
    Through them we learn which comparisons the loop makes and how fast each counter rises. Once
    `is_due()` says that the job has taken enough steps, a loop jumps to just before the next
    comparison turns, or else it ends.

    Whoever cuts the job's loops sets `is_due` and `count_collectives`, and calls `on_step`.
    """

    def __init__(self, departures: Departures) -> None:
        self.departures, self.thread = departures, RunningLoops()
        self.is_due: Callable[[], bool] = bool
        self.count_collectives: Callable[[], int] = int
        self.watch_growth: Callable[[], Growth] | None = None
        self.after_training: list[Callable[[], object]] = []  # when an outermost loop has ended
        self.branches = Branches({}, set())
        self.take, self.identity = self.branches.taken.add, id
        self.series = Series(self.branches)
        self.latest: list[tuple[Loop, int]] = []  # each training loop, with its latest iteration
        self.shortened: dict[LoopSite, Loop] = {}  # the evaluations that have skipped iterations
        self.named_checkpoints: set[int] = set()  # the steps of those that the job's code names
        self.may_have_passed_an_end = False  # of a loop, by a jump
        self._limits, self._nests, self._wait = ReadingLimits(), 0, _WAIT_SECONDS
        self._begin_anew()

    def _begin_anew(self) -> None:
        """What we have learnt holds for one outermost training loop."""
        self.comparisons = Comparisons()
        self.counting = Counting(self.thread, self.comparisons)
        self._targets = Targets(self.thread, self.comparisons, self.counting, self.series)
        self.taken_at_the_turn: set[str] | None = None  # if a count has just changed an answer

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

    def see(self, site: tuple[Any, ...], number: int, value: Any) -> Any:
        thread = self.thread
        if thread.loops and (exits := thread.loops[-1].exits):
            exits.see(Site(*site), number, value)
        is_heard = thread.listens and thread.nest
        if is_heard and (values := self.comparisons.collect(Site(*site), number, value)):
            self.ask(Site(*site), values)
        return value

    def see_length(self, site: tuple[Any, ...], values: Any) -> Any:
        self.see(site, 0, len(values) if type(values) is list else None)
        return values

    def see_truth(self, site: tuple[Any, ...], value: Any) -> Any:
        return self.see(site, 0, value) if type(value) is int else value

    @contextlib.contextmanager
    def watching(self, errors: tuple[int, ...]) -> Iterator[None]:
        yield
        for error in errors:
            self.departures.on_passing(error, self.moment(self.latest))

    # What the loops and their cutters call

    def on_move(self, *, to_the_host: bool) -> None:
        """A training loop has moved a module between the host and the device."""
        self.comparisons.note_a_move(self.thread.position, to_the_host=to_the_host)

    def forget_the_running_loops(self) -> None:
        """Each forked rank was started in another iteration of its parent's loop."""
        self.thread.clear()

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
            self.may_have_passed_an_end |= bool(loop.ahead) and not self._knows_the_end_of(loop)
            self.thread.nest.remove(loop)
            self.thread.listens = bool(self.thread.nest)
            self.comparisons.begin_iteration()
            for listener in () if self.thread.nest else self.after_training:
                listener()

    def _knows_the_end_of(self, loop: Loop) -> bool:
        """Its length or a count must give the end, and no test on the data may come sooner."""
        has_a_test = loop.site.has_exit or not loop.site.head
        is_bounded = loop.end < math.inf or self.taken_at_the_turn is not None
        return is_bounded and not (has_a_test and self.comparisons.depend_on_data)

    def train(self, loop: Loop) -> None:
        if not self.thread.nest:
            self._nests += 1
            self._begin_anew()
        loop.pace = self._targets.paces.setdefault(loop.site, Pace())
        if self.watch_growth and loop.frame:  # A trainer watches its own.
            loop.growth = self.watch_growth()
            loop.growth.tick()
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

    def ask(self, site: Site, values: list[object]) -> None:
        indices = {loop.site.name: loop.pace.index for loop in self.thread.nest if loop.pace}
        may_refute = Departure.JUMP not in self.departures.made
        exit = functools.partial(ending_answer, self.thread.nest[-1], site)
        turns = self.comparisons.ask(
            site, values, self.thread.position, indices, exit, may_refute=may_refute
        )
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
            counts = self.counting.real_values()
            if loop.counts:
                loop.pace.measure(loop.iteration - loop.counts[0], loop.counts[1], counts)
            loop.counts = loop.iteration, counts
        may_leave = not loop.is_fed and loop.length > _SHORT
        is_due = (self.is_due() and may_leave and self.departures.may_leave_loops) or must_steer
        may_jump = goes_on and is_known and loop.iteration > loop.target
        if loop.growth:
            loop.growth.tick()
            may_jump = may_jump and not loop.growth.needs_more(self._iterations_left(loop))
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

    def advance(self, loop: Loop) -> bool:
        """Jumps to one step before the next one worth running. Returns False if none is left."""
        assert loop.pace is not None
        loop.pace.length = loop.end
        target, loop.end = self._agree(loop, self._next_target(loop), loop.end)
        target = self._read_on(loop, target)
        if target >= loop.end:
            if loop.growth:
                loop.growth.extend(loop.end - loop.iteration - loop.is_fed)
            return False
        loop.target, stride = int(target), loop.pace.stride
        strides = (loop.target + 1 - loop.iteration) // stride - _RUN_UP
        if loop.feed and loop.feed.lingers:  # Its reader may hold batches that are still to run.
            strides = int(min(strides * stride, loop.feed.longest_jump) // stride)
        if strides > 0:
            self._targets.owe(loop, strides)
            loop.jump(strides * stride)
            loop.counts = loop.counts and (loop.iteration, self.counting.real_values())
            self._depart(loop, f"skipped to iteration {loop.iteration + 1:,} of {{}}")
        return True

    def _iterations_left(self, loop: Loop) -> float:
        return min(loop.likely_end() - loop.iteration - 1, self.iterations_until_exit(loop))

    def _next_target(self, loop: Loop) -> float:
        if self.series.goes_on(loop):
            return loop.iteration
        # A pass that we have cut must raise its counters in any run, or a low count could pass
        # where the real one fails.
        if not (self.departures.allows(Departure.JUMP) or loop.is_fed):
            return math.inf
        return self._targets.next_for(loop)

    def _read_on(self, loop: Loop, target: float) -> float:
        """Returns the target, or the last iteration if the loop's own items end before that."""
        may_jump = self.departures.allows(Departure.JUMP)
        if not (may_jump and loop.can_read_on() and self._limits.allow_it):
            return target
        assert loop.pace is not None
        assert loop.source is not None
        target, keep = min(target, loop.end - 1), (_RUN_UP + 1) * loop.pace.stride
        if target + 1 - loop.iteration < keep:  # That is too near for a jump.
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

    def _depart(self, loop: Loop, words: str) -> None:
        self.series.on_cut(loop)
        site = loop.site
        place = f"the loop at {site.place}" if site.first_line else site.file
        self.departures.record(Departure.JUMP, words.format(place))
        detail(f"{place} runs only its first iterations and some later ones")

    def _agree(self, loop: Loop, target: float, end: float) -> tuple[float, float]:
        """Ranks that train together must make the same jumps, even for a branch of one alone."""
        from torch.distributed import DistNetworkError

        from trainer_plugins._core import peers

        if self.count_collectives() == loop.collectives:
            return target, end
        key = f"{loop.site[:3]} {self._nests} {[*self.thread.position.values()]}"
        try:
            least = peers.agree(key, (target, end), _least_of_each, self._wait, polls=True)
        except DistNetworkError:  # Rank 0 has ended, which the job's next collective will show.
            least = None
        # Once a rank has skipped a batch, the ranks are in different iterations for good.
        self._wait = _WAIT_SECONDS if least else max(self._wait / 2, _LEAST_WAIT_SECONDS)
        return least or (loop.iteration, max(end, loop.iteration + 1))

    def iterations_until_exit(self, loop: Loop) -> float:
        """Returns how many more iterations run before a test on a counter ends the loop."""
        comparisons, now = self.comparisons, self.thread.position
        if loop.exits and not loop.pace:
            comparisons, now = loop.exits.comparisons, {loop.site: loop.iteration}
        iterations = (
            comparison.first_iteration(comparison.exit, now, {loop.site: math.inf})
            for comparison, _ in comparisons.asked_inside({})
            if comparison.exit is not None and loop.site in now
        )
        return min((at for at in iterations if at is not None), default=math.inf) - loop.iteration

    def is_in_a_cut(self, stack: "Stack") -> bool:
        """Whether an error arose in a loop over a loader, which a run with no jumps still cuts."""
        sites = [site for site, pace in self._targets.paces.items() if pace.is_fed]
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
