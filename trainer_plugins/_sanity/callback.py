"""Defines `SanityCheckCallback`, which tests in a real run whether the model learns."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import TrainerCallback

from trainer_plugins._core import discovery
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.foreign import CallbackHandler, Trainer, TrainerState, TrainingArguments
from trainer_plugins._core.options import SANITY_KEY, ConfigFile, as_boolean
from trainer_plugins._core.pickles import pickled_by_public_name
from trainer_plugins._core.ranks import is_rehearsal

if TYPE_CHECKING:
    from .rules.real_run import RealRun

_logger = logging.getLogger("trainer_plugins")


@pickled_by_public_name
class SanityCheckCallback(TrainerCallback):
    """Stops a run that is seen not to learn in its first 20 steps, and logs what else looks wrong.

    Args:
        strict: Raise a `RuntimeError` at such a run, on every rank. With False, only log it.

    Attributes:
        report: What has been found; see `report.findings`.
    """

    def __init__(self, strict: bool = True) -> None:
        self.strict, self.report = as_boolean("strict", strict), Report()
        self._is_on = True
        self._run: RealRun | None = None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "SanityCheckCallback":
        """Configure from a file's `sanity_check` key. False or absent makes it inert."""
        sanity = ConfigFile.read(path).sanity
        if sanity is None:
            _logger.warning("%s does not turn %r on: the callback is off", path, SANITY_KEY)
        callback = cls(sanity.strict if sanity else True)
        callback._is_on = sanity is not None
        return callback

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_run": None}

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._end()  # a run that has crashed fires no last event
        if not self._is_on or is_rehearsal():  # `check` has the same tests, and knows its values
            return
        from .rules.real_run import RealRun

        self._run = RealRun(_trainer, self.report)

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        """A step is judged only now, when it is known not to have been the run's last."""
        if self._run is not None and (harm := self._run.review(may_stop=self.strict)):
            self._end()
            raise RuntimeError(harm)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if self._run is not None:
            self._run.has_stepped = True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, *rest: object, **kwargs: object
    ) -> None:
        if self._run is not None and args.should_save:
            self._run.on_save(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if self._run is not None:
            self._run.review(may_stop=False, is_over=True)
        self._end()

    def _end(self) -> None:
        if self._run is not None:
            self._run.stop_looking()
        self._run = None


def _trainer() -> Trainer:
    found = discovery.trainer_firing_an_event()
    return found[0] if found and hasattr(found[0], "training_step") else None


def add_once(handler: CallbackHandler, callback: SanityCheckCallback) -> None:
    """Adds the callback, unless the script has given its trainer one of its own."""
    if not any(isinstance(known, SanityCheckCallback) for known in handler.callbacks):
        handler.callbacks.append(callback)
