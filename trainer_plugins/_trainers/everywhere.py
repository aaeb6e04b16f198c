"""Reaches every trainer that an unedited script builds."""

from collections.abc import Callable
from typing import Any

from .._config import DevicePlacementConfig
from .._patching import Patches
from .discovery import trainer_of


def on_every_trainer(patches: Patches, action: Callable[[Any, Any], None]) -> None:
    """Call `action(trainer, callback_handler)` during each trainer's construction."""

    def build_handler(
        original: Callable[..., None], handler: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(handler, *args, **kwargs)
        if found := trainer_of(handler):
            action(*found)

    def build_legacy_ppo(
        original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(trainer, *args, **kwargs)
        action(trainer, None)

    def in_trl(module: Any) -> None:
        if hasattr(module.PPOTrainer, "step"):  # later ones have a handler
            patches.wrap(module.PPOTrainer, "__init__", build_legacy_ppo)

    # The handler and not Trainer.__init__, which TRL's PPO trainers never call.
    patches.wrap_when_imported(
        "transformers.trainer_callback", "CallbackHandler", "__init__", build_handler
    )
    patches.when_imported("trl.trainer.ppo_trainer", in_trl)


def attach_to_every_trainer(patches: Patches, config: DevicePlacementConfig) -> None:
    def attach(trainer: Any, handler: Any) -> None:
        from .._report import Report
        from .plugin import plug

        plug(trainer, object(), config, Report()).follow_handler(handler)

    on_every_trainer(patches, attach)
