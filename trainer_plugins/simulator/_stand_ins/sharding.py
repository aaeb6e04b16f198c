"""Runs DeepSpeed's ZeRO, and the FSDP that the simulator cannot run, as DDP with their rules."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._base.notes import note
from ..._base.ranks import own_ranks
from ..._base.stand_ins import CHECK_ARGUMENTS, FROM_PRETRAINED, StandIn
from ..._findings.finding import Kind
from .._faults import refusal
from .._state import machine

# How `accelerate launch` tells its ranks: the stage, and the config file if there is one.
_STAGE, _CONFIG = "TRAINER_PLUGINS_ZERO_STAGE", "TRAINER_PLUGINS_ZERO_CONFIG"


def stand_in_for_zero(stage: Any = None) -> None:
    note("DeepSpeed runs as DDP, with nothing sharded or offloaded", stand_in="DeepSpeed")
    machine.shards = True
    os.environ[_STAGE] = str(stage or os.environ.get(_STAGE, ""))


def _stand_in_for_fsdp() -> None:
    note("FSDP runs as DDP; version 2 on two ranks or more runs as itself", stand_in="FSDP")
    machine.shards = True
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def _launch(original: Callable[[Any], None], args: Any) -> None:
    os.environ[_STAGE] = str(args.zero_stage)
    if str(args.deepspeed_config_file).lower() != "none":
        os.environ[_CONFIG] = args.deepspeed_config_file
    args.use_deepspeed, args.mixed_precision = False, args.mixed_precision or "no"
    sys.modules[original.__module__].multi_gpu_launcher(args)


def _follow_the_launcher() -> None:
    if os.environ.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true" or _STAGE in os.environ:
        stand_in_for_zero()
    is_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if is_fsdp and not (os.environ.get("FSDP_VERSION") == "2" and own_ranks()):
        _stand_in_for_fsdp()


def _arguments(original: Callable[[Any], None], args: Any) -> None:
    _follow_the_launcher()
    config, args.deepspeed = args.deepspeed, None
    written = args.per_device_train_batch_size, args.gradient_accumulation_steps  # before --shrink
    if args.fsdp and not own_ranks():
        _drop_fsdp(args)
    original(args)
    if args.fsdp and (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version") != 2:
        _drop_fsdp(args)
    if config:
        _compare(config, args, *written)
    elif _CONFIG in os.environ:
        _compare(os.environ[_CONFIG], args, *written)


def _drop_fsdp(args: Any) -> None:
    args.fsdp, args.fsdp_plugin_args = type(args).fsdp or [], None
    _stand_in_for_fsdp()


def _compare(config: Any, args: Any, batch_size: int, accumulation: int) -> None:
    """Trainer refuses a config whose values are neither "auto" nor its own."""
    config = config if isinstance(config, dict) else json.loads(Path(config).read_bytes())
    stand_in_for_zero(_value(config, "zero_optimization.stage"))
    total, share = _value(config, "train_batch_size"), batch_size * accumulation * args.world_size
    expected = {
        # The real job may have more ranks.
        "train_batch_size": total if isinstance(total, int) and total % share == 0 else share,
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": args.max_grad_norm,
        "optimizer.params.lr": args.learning_rate,
        "optimizer.params.betas": [args.adam_beta1, args.adam_beta2],
        "optimizer.params.eps": args.adam_epsilon,
        "optimizer.params.weight_decay": args.weight_decay,
        "scheduler.params.warmup_max_lr": args.learning_rate,
        "fp16.enabled": bool(args.fp16 or args.fp16_full_eval),
        "bf16.enabled": bool(args.bf16 or args.bf16_full_eval),
    }
    problems = [
        f"{key} is {_value(config, key)}, and the trainer has {value}"
        for key, value in expected.items()
        if _value(config, key) not in (None, "auto", value)
    ]
    if problems:  # reported and not raised: the rest of the job can still be checked
        message = f"the DeepSpeed config disagrees with the trainer: {'; '.join(problems)}"
        refusal(message, "deepspeed", kind=Kind.SETUP, fix='set those values to "auto"')


def _value(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _construct_accelerator(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _follow_the_launcher()
    if any([kwargs.pop(name, None) for name in ("deepspeed_plugin", "deepspeed_plugins")]):  # noqa: C419
        stand_in_for_zero()
    plugin = kwargs.get("fsdp_plugin")
    if plugin and not (getattr(plugin, "fsdp_version", 1) == 2 and own_ranks()):
        del kwargs["fsdp_plugin"]
        _stand_in_for_fsdp()
    original(*args, **kwargs)


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if os.environ.get(_STAGE) == "3" and kwargs.get("device_map") is not None:
        message = "DeepSpeed Zero-3 is not compatible with passing a `device_map`"
        refusal(
            message,
            "from_pretrained",
            kind=Kind.SETUP,
            fix="remove device_map: ZeRO places the model",
        )
        kwargs["device_map"] = None
    return original(*args, **kwargs)


STAND_INS = (
    StandIn("accelerate.commands.launch:deepspeed_launcher", _launch),
    StandIn(CHECK_ARGUMENTS, _arguments),
    StandIn("accelerate.accelerator:Accelerator.__init__", _construct_accelerator),
    StandIn(FROM_PRETRAINED, _load),
)
