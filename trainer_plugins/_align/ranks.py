"""Finds the faults of a parallel run that need no comparison, and that one would misname."""

from .._base.foreign import Trainer
from .._base.patching import Patches
from .._base.ranks import rank
from .._cut.trainers import Progress
from .._findings.finding import Finding
from .._launch.folder import RunFolder
from .._learning.monitor import Monitor
from .._learning.ranks import Ranks
from .._learning.schedule import base_of
from .._learning.subject import Setting


class RanksWatch(Progress, Setting):
    """Posts each finding to `folder`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._patches = folder, Patches()

    def on_train(self, trainer: Trainer, rows: object, steps: int, last: int) -> None:
        monitor = Monitor(self, trainer, [Ranks])
        monitor.follow_trainer(self._patches, optimizer=base_of(trainer.optimizer))
        self._patches.on_undo(monitor.judge)

    def after_train(self) -> None:
        self._patches.undo()

    def report(self, finding: Finding) -> None:
        self._folder.post(finding, (finding.operation, rank()))
