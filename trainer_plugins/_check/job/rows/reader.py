"""Follows every pass over a DataLoader in this process, and shares out the time for surveys."""

import collections
import functools
import math
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from torch import nn
from torch.utils.data import DataLoader

from .... import _peers
from ...._base.foreign import Method
from ...._base.patching import Patches
from ...._base.stand_ins import StandIn, install
from ...._base.upstream import FINGERPRINT, LOADER_NEXT, NEXT_INDICES, SAMPLER_ITERATOR
from ...._findings.site import Site
from ..coverage import CoverageLog
from .passes import Pass, length_of
from .sources import Budget, OwnLoader, Stream
from .traits import Measure, traits_of

SECONDS = 20  # for all surveys of a process, unless --rows says how much to read
_FOR_TRAINING = 0.75  # of the time that is left, so that evaluation gets some
_PASS = "_trainer_plugins_pass"  # on a loader's iterator
_MEDIA = ("image", "video", "audio")


class Driver(Protocol):
    def begin(self, current: Pass) -> None:
        """The job starts a pass."""

    def before_a_batch(self, current: Pass) -> None:
        """The moment to cut it."""


class Rows:
    """`limit` is what --rows says. `on_batch` may change a batch on its way to the job."""

    def __init__(self, limit: float | None, coverage: CoverageLog) -> None:
        self._limit, self._coverage, self._seconds = limit, coverage, float(SECONDS)
        self.drivers: list[Driver] = []
        self.on_batch: list[Callable[[Pass, Any], object]] = []
        self.measures: Collection[Measure] = set(Measure)
        self.recent: collections.deque[Pass] = collections.deque(maxlen=8)  # the newest last
        self._placeholders: set[int] = set()
        self._starting: Pass | None = None
        self._visits = collections.Counter[str]()
        self._surveyed: set[object] = set()
        self._counts: dict[object, tuple[int, int | None]] = {}  # rows seen, and of how many
        self._shown = 0.0

    def install(self, patches: Patches) -> None:
        stand_ins: dict[str, Method] = {
            "torch.utils.data:DataLoader.__iter__": self._begin,
            NEXT_INDICES: self._next_indices,
            LOADER_NEXT: self._next_batch,
            "transformers.modeling_utils:PreTrainedModel.post_init": self._notice_model,
        }
        install(patches, [StandIn(*row) for row in stand_ins.items()])

    def _notice_model(self, original: Method, model: nn.Module) -> None:
        original(model)
        for name, value in vars(model.config).items():
            if name.startswith(_MEDIA) and name.endswith(("_token_id", "_token_index")) and value:
                self._placeholders.add(value)

    def _begin(self, original: Method, loader: DataLoader[Any]) -> object:
        if isinstance(loader, OwnLoader):
            return original(loader)
        place = Site.of_caller().place
        self._visits[place] += 1
        measure = functools.partial(traits_of, placeholders=self._placeholders)
        current = Pass(loader, f"{place}/{self._visits[place]}", measure)
        _peers.enter(current.key)
        for driver in self.drivers:
            driver.begin(current)
        with Patches() as patches:
            patches.set(self, "_starting", current)  # workers take their first indices at once
            if isinstance(current.source, Stream) and not loader.num_workers:
                patches.set(loader, "collate_fn", current.source.collate)
            iterator = original(loader)
        if hasattr(iterator, SAMPLER_ITERATOR):
            setattr(iterator, _PASS, current)
            indices = getattr(iterator, SAMPLER_ITERATOR)
            current.live_indices = lambda: indices
        return iterator

    def _next_indices(self, original: Callable[[object], object], iterator: object) -> object:
        indices, current = original(iterator), self._starting or vars(iterator).get(_PASS)
        return current.on_indices(indices) if current else indices

    def _next_batch(self, original: Callable[[object], object], iterator: Iterator[Any]) -> object:
        if (current := vars(iterator).get(_PASS)) is None:
            return original(iterator)
        reference = weakref.ref(iterator)  # so that its workers end when the job lets go of it
        current.live = lambda: original(reference())
        if not self.recent or self.recent[-1] is not current:
            if current in self.recent:
                self.recent.remove(current)
            self.recent.append(current)
        for driver in self.drivers:
            driver.before_a_batch(current)
        try:
            batch = current.read()
        finally:
            if current.count > 1 or current.has_ended:  # until then, its role is not known
                self._count(current)
        for change in self.on_batch:
            change(current, batch)
        return batch

    def cut(self, current: Pass) -> None:
        """End the first batches of a pass. A data set is surveyed once."""
        plan, collator = current.plan, type(current.loader.collate_fn)
        name = _name_of(current), collator, plan.is_training, plan.reach
        is_new = name not in self._surveyed and self._limit != 0
        self._surveyed.add(name)
        start = time.monotonic()
        current.cut(self.budget(current) if is_new else None, self.measures)
        self._seconds -= time.monotonic() - start
        self._count(current)
        self._publish()

    def forget(self, is_over: Callable[[Pass], bool]) -> None:
        for current in list(filter(is_over, self.recent)):
            self.recent.remove(current)

    def budget(self, current: Pass) -> Budget:
        seconds = max(self._seconds * (_FOR_TRAINING if current.plan.is_training else 1), 1)
        self._shown = time.monotonic() + 1  # a short survey shows no progress
        deadline = time.monotonic() + seconds if self._limit is None else math.inf
        return Budget(deadline, self._limit or math.inf, current.plan.reach, self._show_progress)

    def _show_progress(self, rows: int) -> None:
        if time.monotonic() > self._shown + 0.5:
            self._shown = time.monotonic()
            self._coverage.update(rows_being_read=rows)

    def _count(self, current: Pass) -> None:
        """In rows of the whole data set, since the other ranks read their shares."""
        source, reach = current.source, current.plan.reach
        size = length_of(current.loader.dataset)
        if isinstance(source, Stream):
            is_whole = source.length is not None or source.seen >= reach
            seen, total = source.rows_seen, source.rows_seen if is_whole else size
        else:
            length = source.length if current.survey else length_of(current.loader)
            batches = source.seen if current.survey else min(current.count, current.head)
            if current.plan.real_size and not current.survey:
                reach *= current.plan.real_size / max(current.first_size, 1)
            per_batch = (size or 0) / (length or math.inf)
            total = round(min(reach, length) * per_batch) if length and size else None
            seen = min(round(batches * per_batch), total) if total else source.rows_seen
        name = _name_of(current)
        if seen >= self._counts.get(name, (0,))[0]:
            self._counts[name] = seen, total

    def _publish(self) -> None:
        totals = [total for _, total in self._counts.values()]
        self._coverage.update(
            rows=sum(seen for seen, _ in self._counts.values()),
            total_rows=0 if None in totals else sum(filter(None, totals)),
            rows_being_read=0,
        )

    finish = _publish


def _name_of(current: Pass) -> object:
    """One data set may be a new object in each evaluation of a trainer, or in each epoch."""
    dataset, place = current.loader.dataset, current.key.rpartition("/")[0]
    is_own_training = current.plan.is_training and current.plan.ends
    identity = (place, type(dataset)) if is_own_training else id(dataset)
    return getattr(dataset, FINGERPRINT, None) or (identity, length_of(dataset))
