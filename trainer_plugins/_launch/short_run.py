"""Cuts a script's training to a few steps that leave nothing behind, for `check` and `align`."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._base.notes import note
from .._base.patching import Patches
from .._base.stand_ins import CHECK_ARGUMENTS, StandIn


def silence_trackers(patches: Patches) -> None:
    patches.set_environment("WANDB_MODE", "disabled")
    patches.set_environment("HF_HUB_DISABLE_TELEMETRY", "1")


class ShortRun:
    """Stand-ins that stop each trainer after `steps`, and have it write into `directory`."""

    def __init__(
        self, steps: int, directory: Path, adjust_arguments: Callable[[Any], None]
    ) -> None:
        self._steps, self._directory, self._adjust_arguments = steps, directory, adjust_arguments

    def stand_ins(self) -> list[StandIn]:
        trainer = "transformers.trainer:Trainer"
        handler = "transformers.trainer_callback:CallbackHandler"
        return [
            StandIn(CHECK_ARGUMENTS, self._arguments),
            StandIn(f"{trainer}.__init__", self._construct),
            StandIn(f"{trainer}.train", self._train),
            StandIn(f"{trainer}.evaluation_loop", self._evaluation_loop),
            StandIn(f"{trainer}.save_model", self._save_model),
            StandIn(f"{trainer}.push_to_hub", _skip_push),
            StandIn("transformers.utils.hub:PushToHubMixin.push_to_hub", _skip_push),
            StandIn(f"{handler}.add_callback", _add_callback),
            StandIn(f"{handler}.on_train_begin", self._begin),
            StandIn(f"{handler}.on_step_end", self._end_step),
            StandIn("accelerate.accelerator:Accelerator.__init__", _construct_accelerator),
        ]

    def _redirected(self, path: Any) -> str:
        if Path(path).is_relative_to(self._directory):
            return str(path)
        return str(self._directory / hashlib.sha256(str(Path(path)).encode()).hexdigest()[:8])

    def _contain(self, args: Any) -> None:
        args.output_dir = self._redirected(args.output_dir or "trainer_output")
        args.report_to, args.push_to_hub = [], False

    def _arguments(self, original: Callable[..., None], args: Any) -> None:
        self._contain(args)
        self._adjust_arguments(args)
        original(args)

    def _construct(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original).bind_partial(*args, **kwargs).arguments.get("args")
        if arguments is not None:  # the script may have changed them since it made them
            self._contain(arguments)
        original(*args, **kwargs)

    def _train(
        self,
        original: Callable[..., Any],
        trainer: Any,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if resume_from_checkpoint:
            note("training starts from step 0, not from the checkpoint")
        return original(trainer, None, *args, **kwargs)

    def _begin(
        self, original: Callable[..., Any], handler: Any, args: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        self._contain(args)
        if getattr(args, "num_total_batches", None):  # PPO's loop ignores should_training_stop
            args.num_total_batches = min(args.num_total_batches, self._steps)
        return original(handler, args, *rest, **kwargs)

    def _end_step(
        self,
        original: Callable[..., Any],
        handler: Any,
        args: Any,
        state: Any,
        *rest: Any,
        **kwargs: Any,
    ) -> Any:
        control = original(handler, args, state, *rest, **kwargs)
        if state.global_step >= min(self._steps, state.max_steps):
            evaluation = getattr(args, "eval_strategy", None) or args.evaluation_strategy
            control.should_training_stop = control.should_log = True
            # The "epoch" strategies fire by themselves, since stopping ends the epoch.
            control.should_evaluate |= evaluation == "steps"
            control.should_save |= args.save_strategy == "steps"
        return control

    def _evaluation_loop(
        self,
        original: Callable[..., Any],
        trainer: Any,
        dataloader: Any,
        description: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if description != "Prediction":  # a script uses every row of what predict() returns
            dataloader = _FirstBatches(dataloader, self._steps)
        return original(trainer, dataloader, description, *args, **kwargs)

    def _save_model(
        self,
        original: Callable[..., Any],
        trainer: Any,
        output_dir: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        redirected = self._redirected(output_dir or trainer.args.output_dir)
        if output_dir and redirected != str(output_dir):
            note(f"save_model() writes to a temporary folder, not to {output_dir}")
        return original(trainer, redirected, *args, **kwargs)


class _FirstBatches:
    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._count = loader, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return min(len(self._loader), self._count)

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._loader, start=1):
            is_cut = number == self._count and not getattr(self._loader, "end_of_dataloader", False)
            if is_cut:  # batch_eval_metrics finishes on the last batch
                self._loader.end_of_dataloader, self._loader.remainder = True, 0
            yield batch
            if is_cut:
                if hasattr(self._loader, "end"):
                    self._loader.end()
                return


def _skip_push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    note("push_to_hub() is skipped")


def _add_callback(original: Callable[..., None], handler: Any, callback: Any) -> None:
    cls = callback if isinstance(callback, type) else type(callback)
    if cls.__module__.startswith("transformers.integrations"):
        note(f"{cls.__name__} is left out")
    else:
        original(handler, callback)


def _construct_accelerator(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.pop("log_with", None):
        note("accelerate's trackers are off")
    original(*args, **kwargs)
