"""Steers TRL away from the parts of Liger and vLLM that their stand-ins lack."""

import math
import sys
from collections.abc import Callable

from trainer_plugins._core.foreign import Trainer, TrainingArguments
from trainer_plugins._core.notes import detail
from trainer_plugins._core.ranks import launched_ranks, real_ranks
from trainer_plugins._core.stand_ins import CHECK_ARGUMENTS, StandIn

from .packages import announce


def _steer(args: TrainingArguments) -> None:
    # Before TRL 1.20, its preference and RL trainers computed their own losses with Liger.
    has_chunked_loss = hasattr(args, "beta") and "liger_kernel.chunked_loss" in sys.modules
    if has_chunked_loss:
        for option in ("use_liger_loss", "use_liger_kernel"):
            if getattr(args, option, False):
                from .packages.liger_kernel import hold_logits

                hold_logits(False)
                setattr(args, option, False)
    if getattr(args, "use_vllm", False):
        _steer_vllm(args)


def _steer_vllm(args: TrainingArguments) -> None:
    if not hasattr(args, "vllm_mode"):  # TRL before 0.18
        announce("vllm", "is left out, and the model's own generate() does its part")
        args.use_vllm = False
    elif args.vllm_mode == "server":
        detail("no vLLM server is contacted: TRL's colocated path runs, and takes no GPU memory")
        args.vllm_mode, args.vllm_gpu_memory_utilization = "colocate", 0
        args.vllm_tensor_parallel_size = 1
    elif real_ranks() % (size := args.vllm_tensor_parallel_size) == 0:
        args.vllm_tensor_parallel_size = math.gcd(size, launched_ranks())


def _arguments(original: Callable[[object], None], args: TrainingArguments) -> None:
    _steer(args)
    original(args)


def _construct(
    original: Callable[..., None], trainer: Trainer, *args: object, **kwargs: object
) -> None:
    for value in (*args, *kwargs.values()):  # the script may have set one since it made them
        if hasattr(value, "per_device_train_batch_size"):
            _steer(value)
    original(trainer, *args, **kwargs)


STAND_INS = (
    StandIn(CHECK_ARGUMENTS, _arguments),
    StandIn("transformers.trainer:Trainer.__init__", _construct),
)
