"""Runs an unedited script in this process, with the plugin on."""

from collections.abc import Mapping

from .._base.options import DevicePlacementConfig
from .._base.patching import Patches
from .._findings.ledger import Ledger
from .._findings.report import Report
from .._findings.reporter import Reporter
from .every_trainer import attach_to_every_trainer


def protect(patches: Patches, config: DevicePlacementConfig | None, *, simulate: bool) -> None:
    """Repair what runs until `patches` is undone. With no `config`, only simulate."""
    device_names: Mapping[str, str] = {}
    if simulate:
        from .. import simulator
        from ..simulator._state import AS_CUDA

        device_names = AS_CUDA
        patches.enter(simulator.simulate(as_cuda=True))
        _watch_script(patches, config, device_names)
    if config is not None:
        attach_to_every_trainer(patches, config)


def _watch_script(
    patches: Patches, config: DevicePlacementConfig | None, device_names: Mapping[str, str]
) -> None:
    from .._repair.policy import Policy
    from .._repair.repairer import Repairer
    from .._repair.watching.watch import Watch

    report = Report()
    ledger = Ledger(report, Reporter(report).announce)
    repairer = Repairer(
        config or DevicePlacementConfig(), ledger, Policy(device_names=device_names)
    )
    repairer.is_on = False
    patches.enter(Watch(repairer))
