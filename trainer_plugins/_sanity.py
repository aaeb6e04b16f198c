"""`SanityCheckCallback`: the tests of whether a run learns, in a real run."""

import logging
import os
import warnings
from pathlib import Path

from transformers import TrainerCallback

from . import _peers
from ._base.foreign import CallbackHandler, Trainer, TrainerControl, TrainerState, TrainingArguments
from ._base.options import SANITY_KEY, ConfigFile, as_boolean
from ._base.patching import Patches
from ._base.pickles import pickled_by_public_name
from ._base.ranks import is_rehearsal, rank
from ._findings.finding import Finding
from ._findings.report import Report
from ._findings.site import Site, is_ignored
from ._hf import discovery
from ._learning.files import Files
from ._learning.monitor import WINDOW, Monitor
from ._learning.ranks import Ranks
from ._learning.schedule import base_of
from ._learning.subject import Setting

_logger = logging.getLogger("trainer_plugins")


class _RealRun(Setting):
    """One call of `train()`. `news` holds the findings that the ranks have not yet shared."""

    def __init__(self, trainer: Trainer) -> None:
        self.news: list[Finding] = []
        self.patches, self.steps, self._trainer = Patches(), 0, trainer
        self.monitor = Monitor(self, trainer)
        self.checkpoint: Path | None = None  # the first, until it has been looked at
        self.has_saved = False

    def planned_steps(self) -> int:
        return self._trainer.state.max_steps

    def report(self, finding: Finding) -> None:
        if not is_ignored(finding):
            self.news.append(finding)

    def note(self, message: str) -> None:
        if rank() == 0:
            _logger.warning("%s", message)


@pickled_by_public_name
class SanityCheckCallback(TrainerCallback):
    """Stops a run that cannot learn, in its first 20 steps or at its first save.

    Args:
        strict: Raise a `RuntimeError` with the finding, on every rank. With False, only log it.

    Attributes:
        report: What has been found; see `report.findings`.
    """

    def __init__(self, strict: bool = True) -> None:
        self.strict, self.report = as_boolean("strict", strict), Report()
        self._is_on = True
        self._run: _RealRun | None = None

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

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        self._end()  # a run that has crashed fires no last event
        if not self._is_on or is_rehearsal():  # `check` has the same tests, and knows its values
            return
        found = discovery.trainer_firing_an_event()
        if found is None or not hasattr(found[0], "training_step"):
            warnings.warn(
                "SanityCheckCallback needs a Trainer with a training_step: it is off", stacklevel=2
            )
            return
        self._run = run = _RealRun(trainer := found[0])
        run.monitor.follow_trainer(run.patches, optimizer=base_of(vars(trainer)["optimizer"]))

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        if self._run is not None and self._run.checkpoint is not None:
            self._look_at_the_checkpoint(self._run)

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        if (run := self._run) is None or run.steps >= WINDOW:
            return
        run.steps += 1
        is_last = run.steps == WINDOW or state.global_step >= state.max_steps
        if is_last or (run.monitor.can_judge and not run.monitor[Ranks].awaits_a_call):
            run.monitor.judge()
        if run.steps == WINDOW:
            run.patches.undo()
        self._share(run, f"step {run.steps}")

    def on_save(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        """The checkpoint is looked at later, since another callback may add to it."""
        if (run := self._run) is not None and not run.has_saved:
            run.checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
            run.has_saved = True

    def on_train_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        self.on_step_begin(args, state, control)
        self._end()

    def _look_at_the_checkpoint(self, run: _RealRun) -> None:
        folder, run.checkpoint = run.checkpoint, None
        files, model = run.monitor[Files], run.monitor.run.trainer.model
        if (
            folder
            and run.monitor.run.trainer.args.should_save
            and any(folder.rglob("adapter_model.*"))
        ):
            for path in folder.rglob("*"):
                files.on_file(path)
            files.on_adapter_saved(model, Site.of_caller())
            files.judge_saves()
        self._share(run, "save")

    def _share(self, run: _RealRun, moment: str) -> None:
        parts = _peers.share(f"{run.monitor.run.key}/{moment}", run.news, with_all=True)
        run.news, known = [], len(self.report.findings)
        findings = {id(held): held for part in parts for held in map(self.report._add, part)}
        if findings and self.strict:
            self._end()
            raise RuntimeError(
                "This run cannot learn as it should.\n" + "\n".join(map(str, findings.values()))
            )
        for finding in self.report.findings[known:] if rank() == 0 else ():
            _logger.warning("%s", finding)

    def _end(self) -> None:
        if self._run is not None:
            self._run.patches.undo()
        self._run = None


def add_once(handler: CallbackHandler, callback: SanityCheckCallback) -> None:
    """One that the script has given to its trainer comes first."""
    if not any(isinstance(known, SanityCheckCallback) for known in handler.callbacks):
        handler.callbacks.append(callback)
