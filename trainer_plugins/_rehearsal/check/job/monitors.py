"""Gives each training run of the job its own monitor, so that a second stage is seen too."""

import itertools

from torch import nn

from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.patching import Patches
from trainer_plugins._sanity.rules.eval_mode import EvalMode
from trainer_plugins._sanity.rules.files import Files
from trainer_plugins._sanity.rules.monitor import RULES, Monitor
from trainer_plugins._sanity.rules.not_finite import NotFinite
from trainer_plugins._sanity.rules.replicas import Replicas
from trainer_plugins._sanity.rules.rule import Context
from trainer_plugins._sanity.rules.schedule import Schedule
from trainer_plugins._sanity.rules.tracer import Tracer
from trainer_plugins._sanity.rules.weights import Weights

_LASTING = (NotFinite, Schedule, Replicas, Files, EvalMode)
_OF_A_WHOLE_TRAINING = (NotFinite, Schedule, Replicas, Weights)
_FEWEST_STEPS = 3  # that a verdict takes. A shorter loop shares its monitor with the next.
_MAX_LOOPS = 8  # A library may call a function with a small loop at each of its steps.


class Monitors:
    """While a trainer trains, only `of_the_trainer` hears of events.

    At all other times two monitors do. `lasting` has the rules that follow the whole job, such as
    that of its files. The other rules begin anew after each outermost training loop.
    """

    def __init__(self, context: Context, tracer: Tracer | None) -> None:
        self._context, self._tracer, self._patches = context, tracer, Patches()
        self._trainers, self._loops = itertools.count(), 0
        self.lasting = Monitor(context, "job", kinds=_LASTING)
        self.lasting.stays, self.lasting[NotFinite].tracer = _LASTING, tracer
        self._of_the_loop = self._for_the_next_loop()
        self.of_the_trainer: Monitor | None = None

    def _for_the_next_loop(self) -> Monitor:
        self._loops += 1
        kinds = [kind for kind in RULES if kind not in _LASTING]
        monitor = Monitor(self._context, f"loop {self._loops}", kinds=kinds)
        monitor.stays = (Weights,)
        return monitor

    @property
    def _active(self) -> list[Monitor]:
        return [self.of_the_trainer] if self.of_the_trainer else [self._of_the_loop, self.lasting]

    def install(self, patches: Patches) -> None:
        patches.on_undo(self._patches.undo)
        self._watch()

    def _watch(self) -> None:
        self._patches.undo()
        for monitor in self._active:
            if monitor is self.of_the_trainer:
                monitor.follow_trainer(self._patches)
            else:
                monitor.watch_passes(self._patches)
                monitor.watch_updates(self._patches)

    def on_batch(self, batch: object, loader: object) -> None:
        for monitor in () if self.of_the_trainer else self._active:
            monitor.on_batch(batch, loader)

    def after_call(self, module: nn.Module, args: object, kwargs: object) -> None:
        for monitor in self._active:
            monitor.after_call(module, args, kwargs)

    def close_windows(self) -> None:
        for monitor in self._active:
            monitor.close_window()

    def end_loop(self) -> None:
        has_a_verdict = self._of_the_loop.run.steps >= _FEWEST_STEPS
        has_a_verdict |= not self._of_the_loop.is_looking
        if has_a_verdict and self._loops < _MAX_LOOPS and not self.of_the_trainer:
            self._of_the_loop.finish()
            self._of_the_loop = self._for_the_next_loop()
            self._watch()

    def begin_training(self, trainer: Trainer) -> None:
        monitor = Monitor(self._context, f"trainer {next(self._trainers)}", trainer)
        monitor.stays, monitor[NotFinite].tracer = _OF_A_WHOLE_TRAINING, self._tracer
        monitor[Files].trained = self.lasting[Files].trained
        self.of_the_trainer = monitor
        self._watch()

    def end_training(self) -> None:
        if self.of_the_trainer:
            self.of_the_trainer.finish()
            self.of_the_trainer = None
            self._watch()

    def finish(self) -> None:
        self.end_training()
        for monitor in self._active:
            monitor.finish()
