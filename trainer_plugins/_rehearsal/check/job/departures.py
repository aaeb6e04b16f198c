"""Records what we have done differently from the real run, and what a rerun may still do."""

import os
import time

from ...folder import RunFolder
from ..messages import CUTS, Departed, Departure, Moment, Passed, Settings, Spared
from .coverage import CoverageLog


class Departures:
    """Records the first departure of each kind, and enforces what a rerun must go without.

    Any code that changes the run asks `allows` first, and then calls `record`. In a rerun,
    `on_passing` hears when the statement at which an earlier run failed has run well.
    """

    def __init__(self, folder: RunFolder, settings: Settings, coverage: CoverageLog) -> None:
        self._folder, self._rerun, self._coverage = folder, settings.rerun, coverage
        self.is_relaunched = settings.earlier_files is not None
        self.made: set[Departure] = set()
        self.has_started = self.is_relaunched  # to train, or to read batches
        self.narrow_widths: dict[int, int] = {}  # of shrunk models, by their real width
        self._spared = 0.0
        self._passed: set[int] = set()
        self._is_past_all = False  # the errors that this run is to settle

    @property
    def has_learnt(self) -> bool:
        """Whether a backward pass has run, in this launch or the first one of --resume."""
        return self._coverage.now.trained or self.is_relaunched

    def places_in(self, file: str) -> dict[int, int]:
        """The lines at which earlier runs failed in this launch, by the number of their error."""
        return {
            number: place.line
            for number, place in enumerate(self._rerun.places)
            if (place.file, place.is_relaunched) == (file, self.is_relaunched)
        }

    def allows(self, kind: Departure) -> bool:
        return kind not in self._rerun.without or (kind is Departure.STEPS and self._is_past_all)

    @property
    def may_leave_loops(self) -> bool:
        return self.allows(Departure.JUMP) or self._is_past_all

    def record(self, kind: Departure, words: str) -> None:
        """`words` complete "we had ..."."""
        if kind not in self.made:
            self.made.add(kind)
            steps = self._coverage.now.all_steps if kind in CUTS else 0  # The rest hold throughout.
            self._folder.post_once(Departed(time.time(), steps, kind, words), kind)
            self._coverage.update(cut=self._coverage.now.cut or kind is Departure.JUMP)

    def spare(self, seconds: float) -> None:
        """A slow evaluation was cut. If an error follows, the reruns get that time on top."""
        self._spared += seconds
        self._folder.post(Spared(self._spared), os.getpid())

    def on_passing(self, error: int, now: Moment) -> None:
        """The statement at which an earlier run failed has just run well."""
        places = self._rerun.places
        # With cuts and no jumps, a run comes to the same iteration with lower counts.
        is_behind = Departure.STEPS in self.made and not self.allows(Departure.JUMP)
        if error in self._passed or (is_behind and places[error].is_in_a_cut):
            return
        if now >= places[error].moment:
            self._passed.add(error)
            self._folder.post(Passed(error), error)
            # Outside a training loop we cannot tell which visit to a line was the one that failed.
            is_past_all = len(self._passed) == len(places) and all(p.moment for p in places)
            self._is_past_all = is_past_all and self._coverage.now.ranks == 1
