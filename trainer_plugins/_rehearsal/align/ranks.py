"""Finds the faults of a parallel run that need no comparison, and that one would misname."""

from trainer_plugins._core import peers
from trainer_plugins._core.findings.finding import Finding
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Trainer, TrainerState
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import rank
from trainer_plugins._sanity.rules.accumulation import Accumulation
from trainer_plugins._sanity.rules.batches import SameBatches
from trainer_plugins._sanity.rules.monitor import Monitor
from trainer_plugins._sanity.rules.replicas import Replicas
from trainer_plugins._sanity.rules.rule import Context

from ..cut.trainers import Progress
from ..folder import RunFolder


class _AcrossRanks(Accumulation):
    """The accumulation is the same in both runs, so only the ranks make them differ."""

    def _judge(self, steps: int, ranks: int) -> None:
        if ranks > 1:
            super()._judge(steps, ranks)

    def _report(self, users_code: Site | None, problem: str, fix: str) -> None:
        super()._report(users_code or Site.of_caller(), problem, fix)


class RanksWatch(Progress, Context):
    """Posts each finding to `folder`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._patches = folder, Patches()
        self._monitor: Monitor | None = None

    def on_train(self, trainer: Trainer, rows: object, steps: int, last: int) -> None:
        rules = SameBatches, Replicas, _AcrossRanks
        self._monitor = Monitor(self, peers.new_key("align"), trainer, rules)
        self._monitor.follow_trainer(self._patches)

    def on_event(self, event: str, state: TrainerState) -> None:
        if event == "on_step_end" and self._monitor is not None:
            self._monitor.end_step()

    def after_train(self) -> None:
        monitor, self._monitor = self._monitor, None
        self._patches.undo()
        if monitor is not None:
            monitor.finish()

    def report(self, finding: Finding) -> None:
        self._folder.post(finding, (finding.operation, rank()))
