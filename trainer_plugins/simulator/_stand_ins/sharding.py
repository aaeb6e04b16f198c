"""Lets a job for FSDP or DeepSpeed start where it has one process, or one machine."""

import argparse
import os
from collections.abc import Callable

from trainer_plugins._core.foreign import TrainingArguments
from trainer_plugins._core.notes import detail
from trainer_plugins._core.ranks import own_ranks
from trainer_plugins._core.stand_ins import CHECK_ARGUMENTS, StandIn

from .._state import machine


def _leave_out_fsdp() -> None:
    detail("FSDP is left out on one rank; on two or more it runs as itself", stand_in="FSDP")
    machine.patches.set(machine, "has_left_out_fsdp", True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def _is_launched_for_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def _arguments(original: Callable[[object], None], args: TrainingArguments) -> None:
    if (args.fsdp or _is_launched_for_fsdp()) and not own_ranks():
        args.fsdp = type(args).fsdp or []
        _leave_out_fsdp()
    original(args)


def _construct_accelerator(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    if (kwargs.get("fsdp_plugin") or _is_launched_for_fsdp()) and not own_ranks():
        kwargs.pop("fsdp_plugin", None)
        _leave_out_fsdp()
    original(*args, **kwargs)


def _launch(original: Callable[[object], None], args: argparse.Namespace) -> None:
    args.deepspeed_multinode_launcher = "standard"  # torchrun, where the others would use ssh
    original(args)


STAND_INS = (
    StandIn("accelerate.commands.launch:deepspeed_launcher", _launch),
    StandIn(CHECK_ARGUMENTS, _arguments),
    StandIn("accelerate.accelerator:Accelerator.__init__", _construct_accelerator),
)
