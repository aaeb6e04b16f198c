"""Gives the job its batches in one pass over a DataLoader.

A pass first gives the job the loader's own batches. Once the job has done enough steps, the pass is
cut: it surveys the rest of the epoch without the model, picks the batches that stand out, and gives
the job those alone. That list of positions is its tail.
"""

import copy
import dataclasses
import itertools
import math
import pickle
from collections import UserDict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from trainer_plugins._core import peers
from trainer_plugins._core.groups import world_size

from .lockstep import Agreement, Share, agree_on, exchange
from .sources import MAX_KEPT, Budget, Indexed, IndexLists, Measuring, OwnLoader, Stream, as_rows
from .survey import MAX_PICKS, Survey
from .traits import ERROR, FEWEST_ROWS, Measure, Traits, merge

_MAX_FOLLOWED = 4096  # batches at the start of a pass, whose traits are noted
_UNEVEN = 3  # Shares that differ by less than this many iterations still differ after a cut.


@dataclasses.dataclass(frozen=True)
class PassPlan:
    """What the reader of a pass needs from its tail. All counts are of this rank's batches.

    Attributes:
        is_training: The batches lead to optimizer steps.
        reach: The real run reads this many batches of the epoch.
        per_step: One step of the real run takes this many batches.
        real_size: The real run's batch size, if we have capped it.
        step_size: One step of our run takes this many batches.
        copies: Each picked batch is repeated so often, because GRPO uses only every Nth batch.
        has_a_last_step: A whole step of ordinary batches follows the picks, before the last batch.
        ends: The pass may end after its tail. If not, ordinary batches follow without end.
        ends_steps: Each picked batch is the last of its step, so it runs beside the gradients.
        is_in_lockstep: The ranks meet in collectives, so all must run the same positions.
        may_read_on: A rank in lockstep gets batches after another rank's loader has ended.
        is_dealt_out: This rank reads for all, as with accelerate's `dispatch_batches`.
        is_own: A loop of the user's reads the pass, and no trainer does.
        follows_a_cut: An earlier pass was cut, and this one may look its rows up in what that made.
    """

    is_training: bool
    reach: float = math.inf
    per_step: float = 1
    real_size: int | None = None
    step_size: int = 1
    copies: int = 1
    has_a_last_step: bool = False
    ends: bool = True
    ends_steps: bool = False
    is_in_lockstep: bool = False
    may_read_on: bool = True
    is_dealt_out: bool = False
    is_own: bool = False
    follows_a_cut: bool = False


Stack = list[tuple[FrameType, int]]  # of an error, outermost first, with each frame's line


class Delivery(NamedTuple):
    """A batch that the job has been given. An ordinary one after the cut has no `position`."""

    position: int | None
    traits: Traits
    rows: list[Any]
    is_picked: bool = False


class Pass:
    """Gives the job its batches, and remembers what each of them was like.

    Whoever cuts the pass says how through `follow` and `replan`. Only the pass changes its state.

    Attributes:
        count: The job has read this many batches.
        delivered: The first batches that it has read, and all of the tail.
        earlier_length: That of a stream, when its loader was last read to the end.
        head: The count at which the pass was cut, and infinite until then.
        tail: The positions that follow the cut. None in it stands for an ordinary batch.
        survey: What stands out in the epoch, once we have looked.
        beside: The passes that the job reads in step with this one, as in a `zip()`.
        agreed: How the ranks that read this pass in lockstep end it.
        is_cut_alone: A rank that it meets in collectives knows nothing of the cut.
        last_common: The number of the last batch that all of those ranks get.
        holds_back: Asked with that number. While it says so, an ordinary batch comes first.
        running: Tells from a traceback in which batch an error arose. A reader may be ahead.
    """

    def __init__(self, loader: DataLoader[Any], key: str, measure: Measuring) -> None:
        self.loader, self.key, self._measure = loader, key, measure
        self.plan = PassPlan(is_training=True)
        self.count, self.head, self.has_ended = 0, math.inf, False
        self.earlier_length = math.inf
        self.delivered: list[Delivery] = []
        self.tail: list[int | None] | None = None
        self.survey: Survey | None = None
        self.beside: list[Pass] = []
        self.agreed, self.last_common, self.is_cut_alone = Agreement(), math.inf, False
        self.running: Callable[[Stack], int | None] = lambda stack: None
        self.holds_back: Callable[[int], bool] = lambda number: False
        self._picks: dict[int, Traits] = {}
        self._live: Callable[[], object] = tuple  # reads the next batch of the job's own iterator
        self._live_indices: Iterator[Any] = iter(())  # that iterator's sampler
        self._issued = IndexLists()  # what the sampler has given so far
        self._batches: Iterator[object] | None = None  # those of the tail
        self._ordinary: list[object] = []  # a stream's first batch
        self._from_a_worker = b""  # the first batch, pickled, as a new worker is slow to start
        self.source: Stream | Indexed = self._indexed(self._issued, iter(()), None)
        if isinstance(loader.dataset, IterableDataset):
            self.source = Stream(loader, measure, lambda: self._live())

    def follow(self, plan: PassPlan, running: Callable[[Stack], int | None]) -> None:
        """A trainer or a loop has been found to read this pass."""
        self.plan, self.running = plan, running

    def replan(self, **changes: Any) -> None:
        self.plan = dataclasses.replace(self.plan, **changes)

    def connect(self, live: Callable[[], object], beside: "list[Pass]") -> None:
        """Before each batch: `live` reads the next of the job's own iterator."""
        self._live = live
        if self.tail is None:
            self.beside = beside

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
    def likely_length(self) -> float:
        """Of ranks' loaders that differ in length, the shortest counts."""
        own = self.length if self.length < math.inf else self.earlier_length
        return min(own, self.agreed.shortest)

    @property
    def place(self) -> str:
        return self.key.rpartition("#")[0]

    @property
    def first_size(self) -> int:
        return len(self.delivered[0].rows) if self.delivered else 1

    def release_the_sampler(self) -> None:
        """A shuffling sampler holds 40 bytes a row, which the job frees when its epoch ends."""
        self._live_indices = iter(())
        if isinstance(self.source, Indexed):
            self.source.release_the_sampler()

    def release_the_data(self) -> None:
        """Keeps only the counts, since a job may load a new data set for each epoch."""
        length = length_of(self.loader) or self.source.length
        self.loader, self._live_indices, self._batches = OwnLoader(()), iter(()), iter(())  # type: ignore[arg-type]
        self.source = self._indexed(IndexLists(), iter(()), length)
        self._ordinary, self._from_a_worker = [], b""

    def remeasure(self, batch: object) -> None:
        """Measures the newest batch again, after we have changed it."""
        if self.count == len(self.delivered):
            given = self.delivered[-1]
            traits = self._measure(batch) | {FEWEST_ROWS: given.traits[FEWEST_ROWS]}
            self.delivered[-1] = given._replace(traits=traits)

    def on_indices(self, indices: Any, sampler: Iterator[Any]) -> Any:
        """Records the indices that the sampler gives for a batch, and returns those to use.

        With a capped batch size, our last batch has a single row only if the real run's has.
        """
        self._live_indices = sampler
        if isinstance(self.source, Stream):
            return indices
        size, is_last = self.plan.real_size, len(self._issued) + 1 == length_of(self.loader)
        if size and is_last and isinstance(self.loader.batch_sampler, BatchSampler):
            is_single = len(self.loader.dataset) % size == 1 and not self.loader.drop_last  # type: ignore[arg-type]
            if not peers.has_peers():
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
            source.kept.pop(self.count - MAX_KEPT, None)
            self._ordinary = self._ordinary or [copied(kept.batch)]
            return _given(kept.batch)
        try:
            batch = self._live()
        except StopIteration:
            raise
        except Exception:
            self._follow(Delivery(self.count, {ERROR: 1}, self._issued_rows()))
            raise
        if self.loader.num_workers and not self.count:
            self._from_a_worker = pickle.dumps(batch)
        if len(self.delivered) < _MAX_FOLLOWED:
            rows = self._issued_rows()
            traits = self._measure(batch) | {FEWEST_ROWS: -len(rows)}
            self._follow(Delivery(self.count, traits, rows))
        return batch

    def _issued_rows(self) -> list[Any]:
        return self._issued[self.count] if self.count < len(self._issued) else []

    def _follow(self, delivery: Delivery) -> None:
        if len(self.delivered) == self.count and (self.count < _MAX_FOLLOWED or self.tail):
            self.delivered.append(delivery)

    def traits_before(self, end: int) -> Traits:
        ran = merge({}, (pair for given in self.delivered[:end] for pair in given.traits.items()))
        if self.plan.real_size and FEWEST_ROWS in ran:  # a capped batch stands for a whole one
            ran[FEWEST_ROWS] = ran[FEWEST_ROWS] if ran[FEWEST_ROWS] == -1 else -2
        return ran

    def look(self, budget: Budget, ran: Traits) -> Survey:
        """Surveys the rest of the epoch without the model. It is called once at most."""
        self.survey = Survey(ran)
        if isinstance(self.source, Stream):
            for given in self.delivered:
                self.survey.add(given.position or 0, given.traits)
        elif (sampler := _at_size(self.loader.batch_sampler, self.plan.real_size)) is not None:
            live = self._live_indices
            if self.length > _MAX_FOLLOWED and isinstance(live, Generator):
                live.close()  # It holds its own order of all rows, and no more of that is read.
            self.source = self._indexed(IndexLists(), iter(sampler), length_of(sampler))
        else:
            self.replan(real_size=None)
            self.source = self._indexed(self._issued, self._live_indices, length_of(self.loader))
        self.source.survey(self.survey, budget)
        return self.survey

    def pick(self, budget: Budget, measures: Collection[Measure]) -> set[int]:
        """The positions of the batches that should run."""
        self._picks = self.look(budget, self.traits_before(self.count)).picks(measures)
        source, size = self.source, self.plan.real_size
        # With a capped batch size or `dispatch_batches`, a stream's last batch is not the real one.
        is_end_true = isinstance(source, Indexed) or not (
            self.plan.is_dealt_out or (size and source.rows_seen % size != 1)
        )
        last = source.last_position() if Measure.FEWEST_ROWS in measures else None
        wants_the_last = last is not None and bool(size or last >= self.count)
        return self._agree(source.length, is_end_true, wants_the_last)

    def pick_nothing(self) -> set[int]:
        """For rows that were surveyed before. The other ranks may have picks, or fewer batches."""
        is_indexed = isinstance(self.source, Indexed) and not self.plan.real_size
        return self._agree(length_of(self.loader) if is_indexed else None, True, False)

    def _agree(self, length: int | None, is_end_true: bool, wants_the_last: bool) -> set[int]:
        plan = self.plan
        reads = min(length or self.source.seen, plan.reach)
        own = Share(list(self._picks), length, reads, is_end_true, wants_the_last)
        shares, own = exchange(self.key, own) if plan.is_in_lockstep else ([own], own)
        self.is_cut_alone = plan.is_in_lockstep and peers.has_peers() and len(shares) < world_size()
        self.agreed, positions = agree_on(shares, own, plan.step_size, may_read_on=plan.may_read_on)
        return positions

    def pick_a_short_end(self) -> set[int]:
        """The last batch of a later epoch, if it is short. Code that starts late has not met it."""
        sampler = self.loader.batch_sampler
        if type(sampler) is not BatchSampler or sampler.drop_last or self.plan.reach < self.length:
            return set()
        rows = length_of(sampler.sampler) or 0  # A stream's sampler has no length.
        if rows % sampler.batch_size == 0:
            return set()
        self.source = self._indexed(self._issued, self._live_indices, len(sampler))
        last = self.source.last_position()
        return {last} if last and last >= self.count else set()

    def cut(self, picks: list[int], start: int) -> None:
        """Go on as far as the position `start`, and then with those batches alone."""
        self.head = self.count
        if isinstance(self.source, Indexed):
            self.source.walk_to({*range(self.count, start), *picks})
        room = (length_of(self.loader) or math.inf) - self.count
        common_room = min(room, self.agreed.shortest - self.count)
        common = [position for position in picks if position < self.agreed.shortest]
        positions = self._levelled(common, room - (start - self.count))
        tail = self._in_steps(start, positions, self.plan.has_a_last_step)
        tail = tail if len(tail) <= common_room else self._in_steps(start, positions, False)
        self.last_common = self.count + len(tail) - 1
        self.tail = tail + self._in_steps(self.count, [*picks[len(common) :]], False)
        if len(self.tail) > room and self.plan.real_size:  # so few that all may as well run
            self.tail = list(range(int(room)))
            return
        # A loader may give one epoch's length, and keep its workers by a sampler with no end.
        sampler = self.loader.batch_sampler
        if isinstance(self.source, Indexed) and sampler is not None and length_of(sampler) is None:
            room = math.inf
        self._batches = self._deliver(self.tail, room)

    def _levelled(self, picks: list[int], room: float) -> list[int | None]:
        """Returns the picks, after as many ordinary batches as make all ranks' tails equal.

        Ranks that do not meet in a pass cannot share their picks, but may gather its results.
        """
        is_apart = self.plan.is_own and peers.has_peers() and not self.plan.is_in_lockstep
        if not (is_apart and self.survey):
            return [*picks]
        most = (MAX_PICKS + 1) * (1 + len(self.beside)) + uneven_share(self.length)
        return [*[None] * int(min(most, room) - len(picks)), *picks]

    def _in_steps(
        self, start: int, positions: list[int | None], has_a_last_step: bool
    ) -> list[int | None]:
        """Returns the tail: the batches up to `start`, and then the picks, laid out in steps."""
        plan, tail = self.plan, list[int | None](range(self.count, start))
        for position in positions:
            if plan.ends_steps:  # Ordinary batches fill the step up.
                tail += [None] * (-plan.copies % plan.step_size)
            tail += [position] * plan.copies
        if has_a_last_step:  # The epoch's own last batch must stay the last.
            last = min(self.length, self.agreed.shortest) - 1
            at = len(tail) - 1 if tail[-1:] == [last] else len(tail)
            tail[at:at] = [None] * (-(self.count + at) % plan.step_size + plan.step_size)
        return tail

    def _deliver(self, tail: list[int | None], room: float) -> Iterator[object]:
        for position in list(tail):
            while self.count == self.last_common and self.holds_back(self.count):
                tail.insert(self.count - int(self.head), None)
                self.last_common += 1
                yield self._fetch(None, {})
            yield self._fetch(position, {} if position is None else self._picks.get(position, {}))
        if not self.plan.ends:
            for count in itertools.count(len(tail)):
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
                batch = _given(copied(self._ordinary[0] if kept is None else kept.batch))
            elif position is None and self._from_a_worker:
                batch = pickle.loads(self._from_a_worker)
            else:
                some = self._within_the_cap(position, wanted) if position is not None else None
                batch = next(source.read([some or self._issued[0]]))
            traits = self._measure(batch) | {FEWEST_ROWS: -len(rows) or -math.inf}
            delivery = delivery._replace(traits=traits)
        finally:
            self._follow(delivery)
        return batch

    def _within_the_cap(self, position: int, wanted: Traits) -> list[Any]:
        """Returns the rows that make a real batch unusual, and others up to the capped size."""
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


def uneven_share(length: float) -> int:
    """Returns the iterations that a cut loop adds, so that uneven shares of ranks stay uneven."""
    return int(length) % _UNEVEN if peers.has_peers() and length < math.inf else 0


def is_making_a_batch(stack: Iterable[FrameType]) -> bool:
    return any(frame.f_code is Pass.read.__code__ for frame in stack)


def _given(batch: object) -> object:
    if isinstance(batch, Exception):
        raise batch
    return batch


def copied(batch: Any) -> Any:
    """Copies a batch that is to run again, since a loop may change it or take its labels out."""
    if isinstance(batch, Tensor):
        return batch.clone()
    if type(batch) in (tuple, list):
        return type(batch)(map(copied, batch))
    batch = copy.copy(batch) if hasattr(batch, "pop") or dataclasses.is_dataclass(batch) else batch
    if isinstance(batch, dict | UserDict):
        for key in list(batch):  # transformers' outputs are dicts that refuse `update`.
            batch[key] = copied(batch[key])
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
