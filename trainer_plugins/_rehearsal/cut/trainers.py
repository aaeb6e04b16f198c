"""Stops each `Trainer` after a few steps, once it has evaluated and saved."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_plugins._core.foreign import (
    CallbackHandler,
    Function,
    Method,
    Trainer,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from trainer_plugins._core.notes import detail, note
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import CHECK_ARGUMENTS, StandIn, stand_ins_for

from . import trackers
from .evaluation import WHOLE_UP_TO, FirstBatches, evaluate_briefly, evaluation_strategy

_EVENTS = (
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_step_end"),
    *("on_prediction_step", "on_save", "on_epoch_end", "on_train_end"),
)


class Progress:
    """Hears what a short run does, and may take it further."""

    def before_train(self) -> None: ...

    def on_train(self, trainer: Trainer, rows: object, steps: int, last: int) -> None:
        """Of the `steps` that a trainer plans over its data set, those up to `last` will run."""

    def on_event(self, event: str, state: TrainerState) -> None:
        """Before the callbacks hear of it."""

    def goes_on(self, state: TrainerState, control: TrainerControl) -> bool:
        """After each step: whether there should be another, even past the last."""
        return False

    def is_whole(self, state: TrainerState) -> bool:
        """Whether every step has run. We then add no log and no evaluation."""
        return bool(state.global_step >= state.max_steps)

    def after_train(self) -> None: ...

    def on_resume(self) -> None: ...

    def has_written(self, checkpoint: str) -> bool:
        """Whether an earlier launch of this short run has written that checkpoint."""
        return False

    def shorten(self, trainer: Trainer, loader: object, batches: int, *, for_all: bool) -> object:
        """Returns an evaluation's loader, cut. With `for_all`, the job reads each row's result."""
        return FirstBatches(loader, max(batches, WHOLE_UP_TO) if for_all else batches)

    def on_metric_error(self, error: Exception) -> None:
        """`compute_metrics` has failed on fewer rows than the set has."""
        note(f"compute_metrics is left out: on the first batches alone it raised {error!r}")


class ShortRun:
    """Stops each `train()` after `steps`, at which it logs, evaluates and saves as if at its end.

    It wraps the callback handler's events, and tells `progress` of each. With `resumes`, a job that
    asks to resume first saves a checkpoint of its own. Without it, each run starts from step 0.
    """

    def __init__(
        self,
        steps: int,
        directory: Path,
        adjust_arguments: Callable[[TrainingArguments], None] | None,
        progress: Progress,
        *,
        resumes: bool = False,
    ) -> None:
        self._steps, self._directory, self._adjust_arguments = steps, directory, adjust_arguments
        self._progress, self._resumes = progress, resumes
        self._steps_to_take, self._last_step = steps, steps
        self._must_save = False
        self._trainer: Trainer = None  # the one that is training
        self._saved: set[str] = set()  # the checkpoints that this run has written

    def stand_ins(self) -> list[StandIn]:
        trainer, callbacks = "transformers.trainer:Trainer", "transformers.trainer_callback:"
        table: dict[str, Function] = {
            CHECK_ARGUMENTS: self._arguments,
            f"{trainer}.__init__": _construct,
            f"{trainer}.train": self._train,
            f"{trainer}.evaluation_loop": self._evaluation_loop,
            f"{callbacks}ProgressCallback.on_train_begin": self._show_progress,
        }
        for event in _EVENTS:  # SetFit 1.2 replaces the `call_event` that each of these calls.
            around = functools.partial(self._at_an_event, event)
            table[f"{callbacks}CallbackHandler.{event}"] = around
        return [*stand_ins_for(table), *trackers.STAND_INS]

    def _arguments(self, original: Method, args: TrainingArguments) -> None:
        trackers.turn_off(args)
        if self._adjust_arguments is not None:
            self._adjust_arguments(args)
        original(args)

    def _train(
        self,
        original: Method,
        trainer: Trainer,
        resume_from_checkpoint: str | bool | None = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        self._progress.before_train()
        self._steps_to_take = self._steps
        checkpoint = resume_from_checkpoint
        if checkpoint and not self._is_ours(checkpoint, trainer):
            if self._resumes:
                train = functools.partial(original, trainer, None, *args, **kwargs)
                checkpoint = self._make_checkpoint(train, trainer)
            else:
                note("training starts from step 0, not from the checkpoint")
                checkpoint = None
        if checkpoint:
            self._progress.on_resume()
        with Patches() as patches:
            patches.set(self, "_trainer", trainer)
            output = original(trainer, checkpoint, *args, **kwargs)
        self._progress.after_train()
        return output

    def _is_ours(self, checkpoint: str | bool, trainer: Trainer) -> bool:
        """Whether this short run has written it. True stands for the trainer's newest."""
        from transformers.trainer_utils import get_last_checkpoint

        if checkpoint is True:
            folder = trainer.args.output_dir
            checkpoint = os.path.isdir(folder) and get_last_checkpoint(folder)
        if not (path := checkpoint and str(checkpoint)):
            return False
        return os.path.realpath(path) in self._saved or self._progress.has_written(path)

    def _make_checkpoint(self, train: Callable[[], object], trainer: Trainer) -> str:
        """The script's own may be on another machine, or of a model that we have shrunk."""
        detail(
            "training saves after one step and resumes from that, not from the script's checkpoint"
        )
        args, folder = trainer.args, self._directory / f"resume.{len(self._saved)}"
        settings = args.output_dir, args.load_best_model_at_end
        args.output_dir, args.load_best_model_at_end = str(folder), False
        self._steps_to_take, self._must_save = 1, True
        try:
            train()
        finally:
            args.output_dir, args.load_best_model_at_end = settings
            self._steps_to_take, self._must_save = max(self._steps - 1, 1), False
        trainer.accelerator.wait_for_everyone()
        return str(folder / "checkpoint-1")

    def _at_an_event(
        self,
        event: str,
        original: Method,
        handler: CallbackHandler,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> TrainerControl:
        if event == "on_train_begin":
            self._begin(handler, args, state)
        elif event == "on_save":
            self._saved.add(os.path.realpath(f"{args.output_dir}/checkpoint-{state.global_step}"))
        self._progress.on_event(event, state)
        control = original(handler, args, state, control, **kwargs)
        if event == "on_step_end":
            self._end_step(args, state, control)
        return control

    def _begin(
        self, handler: CallbackHandler, args: TrainingArguments, state: TrainerState
    ) -> None:
        trackers.turn_off(args)
        if getattr(args, "num_total_batches", None):  # PPO's loop ignores should_training_stop
            args.num_total_batches = min(args.num_total_batches, self._steps)
        self._last_step = min(state.global_step + self._steps_to_take, state.max_steps)
        if self._trainer is not None:  # else this run only makes a checkpoint for the next
            rows = getattr(handler.train_dataloader, "dataset", None)
            self._progress.on_train(self._trainer, rows, state.max_steps, self._last_step)

    def _show_progress(self, original: Function, *call: Any, **kwargs: object) -> object:
        callback, args, state, *rest = call
        (shown := copy.copy(state)).max_steps = self._last_step
        return original(callback, args, shown, *rest, **kwargs)

    def _end_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl
    ) -> None:
        is_stopped = control.should_training_stop and state.global_step < state.max_steps
        if self._progress.goes_on(state, control) and not is_stopped:
            control.should_training_stop = False
        elif state.global_step >= self._last_step:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps" or self._must_save
            if not self._progress.is_whole(state):
                control.should_evaluate |= _would_miss_its_evaluation(args, state)
                control.should_log = True

    def _evaluation_loop(
        self, original: Function, trainer: Trainer, loader: object, *args: object, **kwargs: object
    ) -> object:
        def evaluate(batches: object) -> object:
            return original(trainer, batches, *args, **kwargs)

        settings, progress = trainer.args, self._progress
        is_by_batch = getattr(settings, "batch_eval_metrics", False)
        predicts = kwargs.get("description", args[:1] and args[0]) == "Prediction"
        reads_each_row = predicts or (trainer.compute_metrics and not is_by_batch)
        generates = getattr(settings, "predict_with_generate", False)
        for_all = bool(reads_each_row and not generates)
        short = progress.shorten(trainer, loader, self._steps, for_all=for_all)
        return evaluate_briefly(trainer, short, evaluate, progress.on_metric_error)


def _would_miss_its_evaluation(args: TrainingArguments, state: TrainerState) -> bool:
    """Stopping ends the epoch, so the "epoch" strategy fires by itself unless it is delayed."""
    strategy = evaluation_strategy(args)
    return bool(strategy == "steps" or (strategy == "epoch" and args.eval_delay > state.epoch))


def _construct(original: Method, *args: object, **kwargs: object) -> None:
    arguments = inspect.signature(original).bind_partial(*args, **kwargs).arguments.get("args")
    if arguments is not None:  # the script may have changed them since it made them
        trackers.turn_off(arguments)
    original(*args, **kwargs)
