"""Gives a shortened trainer's `log_history` the real run's entries, for a job that plots them.

The values repeat those of the steps that ran. So a plot of two series fails or passes by their real
lengths.
"""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.notes import detail

from ....cut.evaluation import evaluation_strategy

Entry = dict[str, Any]
_MAX_EVENTS = 100_000  # logs, or evaluations


class _Series:
    """The logs or the evaluations that ran. One evaluation has an entry for each data set."""

    def __init__(self, entries: list[Entry]) -> None:
        self._unused = [[*group] for _, group in itertools.groupby(entries, lambda x: x["step"])]
        self._latest = self._unused[0] if entries else []

    def entries_at(self, step: int) -> list[Entry]:
        """One that ran keeps its step once, since the job may look its best checkpoint up by it."""
        if self._unused and self._unused[0][0]["step"] <= step:
            self._latest = self._unused.pop(0)
            return self._latest
        return [entry | {"step": step} for entry in self._latest]


def complete(trainer: Trainer, steps: int, steps_per_epoch: int) -> None:
    """Does nothing if the job has logged entries of its own, since their schedule is unknown."""
    history, periods = trainer.state.log_history, _periods(trainer, steps)
    if not history or "train_runtime" not in history[-1]:
        return
    logs = [entry for entry in history[:-1] if "loss" in entry]
    evaluations = [x for x in history[:-1] if any(key.endswith("_runtime") for key in x)]
    is_too_long = steps > min([steps_per_epoch, *periods.values()]) * _MAX_EVENTS
    if is_too_long or len(logs) + len(evaluations) != len(history) - 1:
        return
    series = {"should_log": _Series(logs), "should_evaluate": _Series(evaluations)}
    history[:-1] = [
        entry | {"epoch": step / steps_per_epoch}
        for step, control in _decisions(trainer, steps, steps_per_epoch, periods)
        for flag in series
        if getattr(control, flag)
        for entry in series[flag].entries_at(step)
    ]
    detail("the trainer's log_history has the real run's length, and repeats the values that ran")


def _periods(trainer: Trainer, steps: int) -> dict[str, int]:
    """A period below 1 is a share of the whole run."""
    args = trainer.args
    strategies = {"logging_steps": args.logging_strategy, "eval_steps": evaluation_strategy(args)}
    periods = {name: getattr(args, name) for name in strategies if strategies[name] == "steps"}
    return {name: math.ceil(n * steps if n < 1 else n) for name, n in periods.items()}


def _decisions(
    trainer: Trainer, steps: int, steps_per_epoch: int, periods: dict[str, int]
) -> Iterator[tuple[int, object]]:
    """Asks the library what the real run does after each step or epoch at which it may log."""
    from transformers import DefaultFlowCallback, TrainerControl

    state, flow = copy.copy(trainer.state), DefaultFlowCallback()
    vars(state).update(periods, max_steps=steps)
    multiples = (range(n, steps, n) for n in (steps_per_epoch, *periods.values()))
    for step in sorted({1, steps}.union(*multiples)):
        state.global_step, state.epoch = step, step / steps_per_epoch
        yield step, flow.on_step_end(trainer.args, state, TrainerControl())
        if step % steps_per_epoch == 0 or step == steps:
            yield step, flow.on_epoch_end(trainer.args, state, TrainerControl())
