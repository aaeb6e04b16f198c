"""Runs an unedited script with the plugin on, inside its trainers and around them."""

import functools
import os

from trainer_plugins._core.accelerators import hide_other_accelerators
from trainer_plugins._core.findings.ledger import AS_CUDA, Ledger
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.findings.reporter import Reporter
from trainer_plugins._core.notes import tell
from trainer_plugins._core.options import ConfigFile, DevicePlacementConfig, Sanity
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import MARK

from .every_trainer import attach_to_every_trainer, on_every_trainer


def protect(patches: Patches, file: ConfigFile, *, simulate: bool) -> None:
    """Do what the file asks for, until `patches` is undone."""
    if simulate and MARK not in os.environ:  # else `check` simulates already
        hide_other_accelerators(patches)
        from trainer_plugins import simulator

        patches.enter(simulator.simulate(as_cuda=True))
    if file.sanity is not None:
        on_every_trainer(patches, functools.partial(_check_sanity, file.sanity))
    if (config := file.config) is not None:
        attach_to_every_trainer(patches, config)
        patches.when_torch_is_imported(functools.partial(_watch, patches, config, simulate))


def _check_sanity(sanity: Sanity, trainer: object, handler: object) -> None:
    from trainer_plugins._sanity.callback import SanityCheckCallback, add_once

    if handler is not None:
        add_once(handler, SanityCheckCallback(sanity.strict))


def _watch(patches: Patches, config: DevicePlacementConfig, simulate: bool, _: object) -> None:
    from trainer_plugins._placement.repair.policy import Policy
    from trainer_plugins._placement.repair.repairer import Repairer
    from trainer_plugins._placement.repair.watching.watch import Watch, enclosing_policy
    from trainer_plugins._placement.trainers.global_patches import accelerate_patches

    if enclosing_policy().ledger is not None:  # `check` watches the script already
        return
    policy = Policy(device_names=AS_CUDA) if simulate else Policy()
    reporter = Reporter(report := Report())
    patches.on_undo(reporter.summarise)
    patches.when_imported("accelerate", lambda _: patches.enter(accelerate_patches))
    repairer = Repairer(config, Ledger(report, reporter.announce), policy)
    patches.enter(Watch(repairer)).step_aside_in_what_runs()


def simulator_limit(error: BaseException) -> int:
    """If the simulation is the cause of `error`, say so and return the exit status. Else 0."""
    from trainer_plugins.simulator._interface import as_simulator_error

    if (cause := as_simulator_error(error)) is None:
        return 0
    tell(str(cause))
    return 2
