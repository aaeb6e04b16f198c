"""The callbacks that a recipe adds. $CALLBACKS is "none" or "ours", or unset under `check`."""

import os

from transformers import TrainerCallback

from trainer_plugins import DevicePlacementCallback, SanityCheckCallback

STEPS = 3


class PrintLosses(TrainerCallback):
    """Prints the first losses, and then ends the process."""

    def on_step_end(self, args, state, control, **kwargs):
        control.should_log = True

    def on_log(self, args, state, control, logs, **kwargs):
        print("\nLOSS", repr(logs.get("loss", logs.get("embedding_loss"))), flush=True)
        if state.global_step == STEPS:
            raise SystemExit


def extra_callbacks():
    if "CALLBACKS" not in os.environ:
        return []
    if os.environ["CALLBACKS"] == "none":
        return [PrintLosses(), TrainerCallback(), TrainerCallback()]
    return [PrintLosses(), DevicePlacementCallback(), SanityCheckCallback()]
