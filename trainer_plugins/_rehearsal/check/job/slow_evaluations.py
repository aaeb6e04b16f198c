"""Cuts an evaluation of the user's that a GPU finishes in seconds, and a CPU in many minutes."""

import functools
import math

import torch

from trainer_plugins._core import peers
from trainer_plugins._core.frames import frames
from trainer_plugins._core.notes import note
from trainer_plugins.simulator._interface import work_so_far

from ...cut.evaluation import WHOLE_UP_TO
from ..messages import Departure, Settings
from .coverage import CoverageLog
from .later.loop import Loop
from .later.reading import is_in_a_model
from .later.steering import Steering
from .rows.passes import uneven_share

# Work, in about the seconds that a laptop takes for it: what runs first, and what is too much.
_SAMPLE, _TOO_SLOW = 1, 60
_LAST_ITERATIONS = 2  # which run too, since a sampler's last step is often a branch of its own


class SlowEvaluations:
    """Projects an evaluation's work from its first iterations.

    A pass over a loader asks `work_to_spare`. For any other `for`, `on_eval_mode` notes where it
    began to run a model in eval mode, and the loop then asks its `skip` before each iteration.
    """

    def __init__(self, settings: Settings, coverage: CoverageLog, steering: Steering) -> None:
        self._settings, self._coverage, self._steering = settings, coverage, steering

    def work_to_spare(self, place: str, since: float, done: int, left: float) -> float:
        """Returns the work of the iterations that are left if they should not run, and else 0."""
        # At full size, kernels compute nothing.
        if done < self._settings.steps or self._settings.is_full_size:
            return 0
        # Until it has a buffer to learn from, an agent's training loop looks like an evaluation.
        if torch.is_grad_enabled() and not self._coverage.now.trained:
            return 0
        if not self._steering.departures.allows(Departure.EVALUATION):
            return 0
        spent = work_so_far() - since
        is_slow = spent >= _SAMPLE and spent / done * left >= _TOO_SLOW
        # Ranks differ in work, and would cut apart if each went by its own.
        return peers.first_answer(f"slow {place} {done}", spent / done * left if is_slow else 0)

    def on_eval_mode(self) -> None:
        """A trained module runs in eval mode."""
        for loop in self._steering.thread.loops:
            loop.skip = loop.skip or functools.partial(self._skip, loop.iteration, work_so_far())

    def on_backward(self) -> None:
        """A loop with a backward pass in it is no evaluation."""
        for loop in self._steering.thread.loops:
            loop.skip = _never

    def _skip(self, first: int, since: float, loop: Loop) -> int:
        """Returns how many iterations the loop leaves out. It has evaluated from the `first` on."""
        if loop.feed or loop.pace or loop.iteration - first < self._settings.steps:
            return 0
        if not WHOLE_UP_TO < loop.length < math.inf:
            return 0
        place = loop.site.place
        left = int(loop.length) - loop.iteration - _LAST_ITERATIONS - uneven_share(loop.length)
        work = self.work_to_spare(place, since, loop.iteration - first, left)
        if not work or left <= 0:
            return 0
        if is_in_a_model(frames()):  # as in a loop over a sequence's time steps
            return 0
        loop.skip = _never
        self._steering.shorten(loop)
        self._steering.departures.record(Departure.EVALUATION, f"cut the loop at {place} short")
        self._steering.departures.spare(work)
        self._coverage.update(cut=True)
        note(f"the loop at {place} is slow on a CPU, so only its first and last iterations run")
        return left


def _never(loop: Loop) -> int:
    return 0
