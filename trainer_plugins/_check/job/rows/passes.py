"""One pass over a loader: its first batches, and then those of the rest that stand out."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .... import _peers
from .sources import MOST_KEPT, Budget, Indexed, IndexLists, Measuring, Stream, as_rows
from .survey import Survey
from .traits import ERROR, FEWEST_ROWS, Measure, Traits, merge

_MOST_FOLLOWED = 4096  # batches at the start of a pass, whose traits are noted


@dataclasses.dataclass
class Plan:
    """How a pass goes on after its first batches. Counts are of this rank's real batches."""

    is_training: bool
    reach: float = math.inf  # how many the real run reads
    per_step: float = 1
    real_size: int | None = None  # of a batch, if we have capped that
    step_size: int = 1  # batches of the short run
    copies: int = 1  # of each unusual batch, for a reader that uses one of so many
    has_a_last_step: bool = False  # of ordinary batches, after all picks but the epoch's last
    ends: bool = True  # else ordinary batches follow the unusual ones
    ends_steps: bool = False  # each unusual batch ends a step, and so runs beside the gradients
    is_in_lockstep: bool = False  # with other ranks, which must then run the same positions
    is_dealt_out: bool = False  # this rank reads for all
    is_own: bool = False  # a loop of the user's reads it, and no trainer


Stack = list[tuple[FrameType, int]]  # of an error, outermost first, with each frame's line


class Delivery(NamedTuple):
    """A batch that the job has been given. An ordinary one after the cut has no `position`."""

    position: int | None
    traits: Traits
    rows: list[Any]
    is_picked: bool = False


class Pass:
    """`running` tells which of `delivered` an error arose in, since a reader may be ahead."""

    def __init__(self, loader: DataLoader[Any], key: str, measure: Measuring) -> None:
        self.loader, self.key, self._measure = loader, key, measure
        self.plan = Plan(is_training=True)
        self.delivered: list[Delivery] = []
        self.count = 0
        self.running: Callable[[Stack], int | None] = lambda stack: None
        self.head = math.inf  # the batches before the cut
        self.live: Callable[[], object] = tuple  # the next of the job's own iterator
        self.tail: list[int | None] | None = None  # what follows the cut
        self.survey: Survey | None = None
        self.has_ended = False
        self.beside: list[Pass] = []  # those that the job reads in step with it, as in a zip()
        self._picks: dict[int, Traits] = {}
        self.lengths: set[int] = set()  # of the ranks' loaders, where they differ
        self.live_indices: Callable[[], Iterator[Any]] = lambda: iter(())
        self._issued = IndexLists()
        self._batches: Iterator[object] | None = None  # in the place of the live ones
        self._ordinary: list[object] = []  # a stream's first batch
        is_stream = isinstance(loader.dataset, IterableDataset)
        self.source: Stream | Indexed = (
            Stream(loader, measure, lambda: self.live())
            if is_stream
            else self._indexed(self._issued, iter(()), None)
        )

    def _indexed(self, known: IndexLists, rest: Iterator[Any], length: int | None) -> Indexed:
        return Indexed(self.loader, self._measure, known, rest, length)

    @property
    def has_more(self) -> bool:
        """Whether unusual batches are still to come."""
        left = self.tail[self.count - int(self.head) :] if self.tail else ()
        return any(position is not None for position in left)

    @property
    def length(self) -> float:
        return length_of(self.loader) or self.source.length or math.inf

    @property
    def place(self) -> str:
        return self.key.rpartition("#")[0]

    @property
    def first_size(self) -> int:
        return len(self.delivered[0].rows) if self.delivered else 1

    def release_the_sampler(self) -> None:
        """A shuffling sampler holds 40 bytes a row, which the job frees when its epoch ends."""
        self.live_indices = lambda: iter(())
        if isinstance(self.source, Indexed):
            self.source.release_the_sampler()

    def remeasure(self, batch: object) -> None:
        """The newest batch, which has been changed."""
        if self.count == len(self.delivered):
            given = self.delivered[-1]
            traits = self._measure(batch) | {FEWEST_ROWS: given.traits[FEWEST_ROWS]}
            self.delivered[-1] = given._replace(traits=traits)

    def on_indices(self, indices: Any) -> Any:
        """The sampler's next. Under a cap, the last batch has one row only if the real one has."""
        if isinstance(self.source, Stream):
            return indices
        size, is_last = self.plan.real_size, len(self._issued) + 1 == length_of(self.loader)
        if size and is_last and isinstance(self.loader.batch_sampler, BatchSampler):
            is_single = len(self.loader.dataset) % size == 1 and not self.loader.drop_last  # type: ignore[arg-type]
            if not _peers.has_peers():
                indices = indices[:1] if is_single else (indices * 2)[: max(len(indices), 2)]
        self._issued.append(as_rows(self.loader, indices))
        return indices

    def read(self) -> object:
        """The job's next batch."""
        try:
            batch = self._next_live() if self._batches is None else next(self._batches)
        except StopIteration:
            self.has_ended = True
            raise
        self.count += 1
        return batch

    def _next_live(self) -> object:
        if isinstance(source := self.source, Stream):
            kept, traits = source.take()
            source.kept[self.count] = kept
            self._follow(Delivery(self.count, traits, source.rows_at(self.count)))
            source.kept.pop(self.count - MOST_KEPT, None)
            self._ordinary = self._ordinary or [copy.copy(kept.batch)]
            return _given(kept.batch)
        try:
            batch = self.live()
        except StopIteration:
            raise
        except Exception:
            self._follow(Delivery(self.count, {ERROR: 1}, self._issued_rows()))
            raise
        if len(self.delivered) < _MOST_FOLLOWED:
            rows = self._issued_rows()
            self._follow(
                Delivery(self.count, self._measure(batch) | {FEWEST_ROWS: -len(rows)}, rows)
            )
        return batch

    def _issued_rows(self) -> list[Any]:
        return self._issued[self.count] if self.count < len(self._issued) else []

    def _follow(self, delivery: Delivery) -> None:
        if len(self.delivered) == self.count and (self.count < _MOST_FOLLOWED or self.tail):
            self.delivered.append(delivery)

    def traits_before(self, end: int) -> Traits:
        ran = merge({}, (pair for given in self.delivered[:end] for pair in given.traits.items()))
        if self.plan.real_size and FEWEST_ROWS in ran:  # a capped batch stands for a whole one
            ran[FEWEST_ROWS] = ran[FEWEST_ROWS] if ran[FEWEST_ROWS] == -1 else -2
        return ran

    def look(self, budget: Budget, ran: Traits) -> Survey:
        """Go through the epoch, once."""
        self.survey = Survey(ran)
        if isinstance(self.source, Stream):
            for given in self.delivered:
                self.survey.add(given.position or 0, given.traits)
        elif (sampler := _at_size(self.loader.batch_sampler, self.plan.real_size)) is not None:
            live = self.live_indices()
            if self.length > _MOST_FOLLOWED and isinstance(live, Generator):
                live.close()  # It holds its own order of all rows, and no more of that is read.
            self.source = self._indexed(IndexLists(), iter(sampler), length_of(sampler))
        else:
            self.plan.real_size = None
            self.source = self._indexed(self._issued, self.live_indices(), length_of(self.loader))
        self.source.survey(self.survey, budget)
        return self.survey

    def pick(self, budget: Budget, measures: Collection[Measure]) -> set[int]:
        """The positions of the batches that should run."""
        self._picks = self.look(budget, self.traits_before(self.count)).picks(measures)
        return self._agree(wants_the_last=Measure.FEWEST_ROWS in measures)

    def cut(self, positions: list[int], start: int) -> None:
        """Go on as far as the position `start`, and then with those batches alone."""
        self.head = self.count
        if isinstance(self.source, Indexed):
            self.source.walk_to({*range(self.count, start), *positions})
        room = (length_of(self.loader) or math.inf) - self.count
        tail = self._in_steps(start, positions, self.plan.has_a_last_step)
        self.tail = tail if len(tail) <= room else self._in_steps(start, positions, False)
        if len(self.tail) > room and self.plan.real_size:  # so few that all may as well run
            self.tail = list(range(int(room)))
        else:
            self._batches = self._deliver(self.tail, room)

    def _agree(self, wants_the_last: bool) -> set[int]:
        plan, source, last = self.plan, self.source, self.source.last_position()
        # A stream's end is another with a cap, and with a reader that deals its batches out.
        is_end_true = isinstance(source, Indexed) or not (
            plan.is_dealt_out or (plan.real_size and source.rows_seen % plan.real_size != 1)
        )
        own = list(self._picks), source.length, source.length or source.seen
        shared = _peers.share(self.key, own) if plan.is_in_lockstep else [own]
        positions = {position for theirs, _, _ in shared for position in theirs}
        lengths = {length for _, length, _ in shared}
        shortest = min(filter(None, lengths), default=math.inf)
        if shortest <= plan.reach and any(count > shortest for _, _, count in shared):
            extra = range(int(shortest), min(own[2], int(shortest) + plan.step_size))
            positions = {p for p in positions if p < shortest} | {*extra}  # for which others wait
            self.lengths = {count for _, _, count in shared}
        elif not is_end_true or None in lengths:
            positions -= {shortest - 1}
        elif last is not None and last < plan.reach and wants_the_last:
            positions |= {last} if plan.real_size or last >= self.count else set()
        return positions

    def _in_steps(
        self, start: int, positions: list[int], has_a_last_step: bool
    ) -> list[int | None]:
        plan, tail = self.plan, list[int | None](range(self.count, start))
        for position in positions:
            tail += [None] * (-plan.copies % plan.step_size) * plan.ends_steps
            tail += [position] * plan.copies
        if has_a_last_step:
            at = len(tail) - (tail[-1:] == [self.length - 1])
            tail[at:at] = [None] * (-(self.count + at) % plan.step_size + plan.step_size)
        return tail

    def _deliver(self, tail: list[int | None], room: float) -> Iterator[object]:
        for position in tail:
            yield self._fetch(position, {} if position is None else self._picks.get(position, {}))
        for count in () if self.plan.ends else itertools.count(len(tail)):
            if count >= room:
                return
            yield self._fetch(None, {})

    def _fetch(self, position: int | None, wanted: Traits) -> object:
        source = self.source
        rows = [] if position is None else source.rows_at(position)
        position = position if rows else None
        delivery = Delivery(position, {ERROR: 1}, rows, is_picked=position is not None)
        try:
            if isinstance(source, Stream):
                kept = None if position is None else source.at(position)
                batch = _given(copy.copy(self._ordinary[0] if kept is None else kept.batch))
            else:
                some = self._within_the_cap(position, wanted) if position is not None else None
                batch = next(source.read([some or self._issued[0]]))
            delivery = delivery._replace(
                traits=self._measure(batch) | {FEWEST_ROWS: -len(rows) or -math.inf}
            )
        finally:
            self._follow(delivery)
        return batch

    def _within_the_cap(self, position: int, wanted: Traits) -> list[Any]:
        """The rows that make a real batch unusual, and others up to the capped size."""
        rows, size = self.source.rows_at(position), len(self._issued[0])
        if not self.plan.real_size or len(rows) <= size or ERROR in wanted:
            return rows
        alone = [traits for _, traits in self.source.traits_by_row(position)] if wanted else []
        places: list[int] = []
        for trait in wanted:
            values = [traits.get(trait, -math.inf) for traits in alone]
            if trait.measure is Measure.FORM and max(values) < 0:
                return rows  # only the mix of rows has that form
            if not any(values[place] == max(values) for place in places):
                places.append(values.index(max(values)))
        places = list(dict.fromkeys([*places, *range(size)]))[: max(size, len(places))]
        return [rows[place] for place in sorted(places)]


def is_making_a_batch(stack: Iterable[FrameType]) -> bool:
    return any(frame.f_code is Pass.read.__code__ for frame in stack)


def _given(batch: object) -> object:
    if isinstance(batch, Exception):
        raise batch
    return batch


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):  # a stream, or a sampler with no end
        return None


def _at_size(sampler: Any, size: int | None) -> Any:
    """A copy of a batch sampler for batches of that size, or None if it has rules of its own."""
    if not (size and type(sampler).__module__.startswith(("torch.", "accelerate."))):
        return None
    sampler = copy.copy(sampler)
    if hasattr(sampler, "batch_sampler"):  # one of accelerate's, around torch's
        sampler.batch_sampler = _at_size(sampler.batch_sampler, size)
        if sampler.batch_sampler is None:
            return None
    sampler.batch_size = size
    return sampler
