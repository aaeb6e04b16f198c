"""Reaches every trainer that an unedited script builds."""

from collections.abc import Callable
from typing import Any

from trainer_plugins._core import stand_ins
from trainer_plugins._core.discovery import trainer_of
from trainer_plugins._core.foreign import CallbackHandler, Trainer
from trainer_plugins._core.options import DevicePlacementConfig
from trainer_plugins._core.patching import Patches


def on_every_trainer(patches: Patches, action: Callable[[object, object], None]) -> None:
    """Call `action(trainer, callback_handler)` during each trainer's construction."""

    def build_handler(
        original: Callable[..., None], handler: CallbackHandler, *args: object, **kwargs: object
    ) -> None:
        original(handler, *args, **kwargs)
        if found := trainer_of(handler):
            action(*found)

    def build_legacy_ppo(
        original: Callable[..., None], trainer: Trainer, *args: object, **kwargs: object
    ) -> None:
        original(trainer, *args, **kwargs)
        action(trainer, None)

    def in_trl(module: Any) -> None:
        if hasattr(module.PPOTrainer, "step"):  # later ones have a handler
            patches.wrap(module.PPOTrainer, "__init__", build_legacy_ppo)

    # The handler and not Trainer.__init__, which TRL's PPO trainers never call.
    target = "transformers.trainer_callback:CallbackHandler.__init__"
    stand_ins.install(patches, [stand_ins.StandIn(target, build_handler)])
    patches.when_imported("trl.trainer.ppo_trainer", in_trl)


def attach_to_every_trainer(patches: Patches, config: DevicePlacementConfig) -> None:
    def attach(trainer: Trainer, handler: CallbackHandler) -> None:
        from trainer_plugins._core.findings.report import Report
        from trainer_plugins._placement.trainers.plugin import plug

        options = None if config == DevicePlacementConfig() else config
        plug(trainer, object(), options, Report()).follow_handler(handler)

    on_every_trainer(patches, attach)
