"""Runs DeepSpeed's ZeRO, and the FSDP that the simulator cannot run, as DDP with their rules."""

import json
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..._base.foreign import Accelerator, Function, TrainingArguments
from ..._base.frames import frames, owner_of
from ..._base.groups import is_distributed
from ..._base.notes import note
from ..._base.ranks import own_ranks
from ..._base.stand_ins import CHECK_ARGUMENTS, FROM_PRETRAINED, StandIn
from ..._base.upstream import MOVE_MODEL
from ..._findings.finding import Kind
from .._faults import refusal
from .._state import NAME, machine
from .zero_memory import ZeroMemory

# How `accelerate launch` tells its ranks: the config that its flags make, or its file.
_SETTINGS, _CONFIG = "TRAINER_PLUGINS_ZERO_SETTINGS", "TRAINER_PLUGINS_ZERO_CONFIG"
_counted: weakref.WeakKeyDictionary[Any, ZeroMemory] = weakref.WeakKeyDictionary()


def stand_in_for_zero(config: dict[str, object] | None = None) -> None:
    note("DeepSpeed runs as DDP, with nothing really sharded or offloaded", stand_in="DeepSpeed")
    machine.patches.set(machine, "shards", True)
    machine.patches.set_environment(_SETTINGS, json.dumps(config or _zero_config(), default=str))


def _zero_config() -> dict[str, Any]:
    return json.loads(os.environ.get(_SETTINGS, "{}"))


def read_config(config: Any) -> dict[str, Any]:
    return config if isinstance(config, dict) else json.loads(Path(config).read_bytes())


def count_as_zero(model: Any, precision: str) -> ZeroMemory:
    """At full size: cast the model as DeepSpeed does, and count only this rank's part of it."""
    config = _zero_config()
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if precision == name or _value(config, f"{name}.enabled") is True:
            torch.nn.Module.to(model, dtype)
    assert machine.full_size is not None
    return ZeroMemory(machine.full_size, config.get("zero_optimization", {}), model)


def _is_counting_zero() -> bool:
    return bool(machine.full_size) and _SETTINGS in os.environ


def _prepare_model(
    original: Function,
    accelerator: Accelerator,
    model: torch.nn.Module,
    *args: object,
    **kwargs: object,
) -> object:
    if _is_counting_zero():
        accelerator.native_amp, accelerator.scaler = False, None
        if model not in _counted:
            _counted[model] = count_as_zero(model, accelerator.mixed_precision)
        if not kwargs.get("evaluation_mode"):
            owners = accelerator, *_trainers_arguments()
            steps = max(getattr(owner, "gradient_accumulation_steps", 1) for owner in owners)
            _counted[model].train(model, accumulates=steps > 1)
    return original(accelerator, model, *args, **kwargs)


def _trainers_arguments() -> list[object]:
    """A trainer that prepares a model accumulates by itself, and does not tell accelerate."""
    return [getattr(owner_of(frame), "args", None) for frame in frames()]


def _save_or_load_state(original: Function, *args: object, **kwargs: object) -> object:
    """Each rank holds a shard of the optimizer's state, so all must make the call."""
    if machine.shards and is_distributed():
        torch.distributed.all_reduce(torch.zeros(1, device=f"{NAME}:{machine.current}"))
    return original(*args, **kwargs)


def _move_model(original: Callable[..., None], *args: object) -> None:
    if not _is_counting_zero():  # a trainer leaves that to DeepSpeed
        original(*args)


def _can_run(fsdp_version: object) -> bool:
    return bool(own_ranks()) and (str(fsdp_version) == "2" or bool(machine.full_size))


def _stand_in_for_fsdp() -> None:
    note("FSDP runs as DDP; version 2 on two ranks or more runs as itself", stand_in="FSDP")
    machine.patches.set(machine, "shards", True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def _launch(original: Callable[[object], None], args: Any) -> None:
    options = {"stage": args.zero_stage or 2}
    for what in ("optimizer", "param"):
        options[f"offload_{what}"] = {"device": getattr(args, f"offload_{what}_device")}
    os.environ[_SETTINGS] = json.dumps({"zero_optimization": options})
    if str(args.deepspeed_config_file).lower() != "none":
        os.environ[_CONFIG] = args.deepspeed_config_file
        os.environ[_SETTINGS] = json.dumps(read_config(args.deepspeed_config_file))
    args.use_deepspeed, args.mixed_precision = False, args.mixed_precision or "no"
    sys.modules[original.__module__].multi_gpu_launcher(args)


def _follow_the_launcher() -> None:
    if os.environ.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true" or _SETTINGS in os.environ:
        stand_in_for_zero()
    is_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if is_fsdp and not _can_run(os.environ.get("FSDP_VERSION")):
        _stand_in_for_fsdp()


def _arguments(original: Callable[[object], None], args: TrainingArguments) -> None:
    _follow_the_launcher()
    config, args.deepspeed = args.deepspeed, None
    written = args.per_device_train_batch_size, args.gradient_accumulation_steps  # before --shrink
    if args.fsdp and not own_ranks():
        _drop_fsdp(args)
    original(args)
    if args.fsdp and not _can_run(
        (getattr(args, "fsdp_plugin_args", None) or {}).get("fsdp_version")
    ):
        _drop_fsdp(args)
    if config:
        _compare(config, args, *written)
    elif _CONFIG in os.environ:
        _compare(os.environ[_CONFIG], args, *written)


def _drop_fsdp(args: TrainingArguments) -> None:
    args.fsdp, args.fsdp_plugin_args = type(args).fsdp or [], None
    _stand_in_for_fsdp()


def _compare(config: object, args: TrainingArguments, batch_size: int, accumulation: int) -> None:
    """Trainer refuses a config whose values are neither "auto" nor its own."""
    stand_in_for_zero(config := read_config(config))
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


def _value(config: object, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _construct_accelerator(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _follow_the_launcher()
    for name in ("deepspeed_plugin", "deepspeed_plugins"):
        if plugins := kwargs.pop(name, None):
            first = next(iter(plugins.values())) if isinstance(plugins, dict) else plugins
            stand_in_for_zero(first.deepspeed_config)
    plugin = kwargs.get("fsdp_plugin")
    if plugin and not _can_run(getattr(plugin, "fsdp_version", 1)):
        del kwargs["fsdp_plugin"]
        _stand_in_for_fsdp()
    original(*args, **kwargs)


def _load(original: Function, *args: object, **kwargs: object) -> object:
    if (
        str(_value(_zero_config(), "zero_optimization.stage")) == "3"
        and kwargs.get("device_map") is not None
    ):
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
    StandIn("accelerate.accelerator:Accelerator.prepare_model", _prepare_model),
    StandIn("accelerate.accelerator:Accelerator.save_state", _save_or_load_state),
    StandIn("accelerate.accelerator:Accelerator.load_state", _save_or_load_state),
    StandIn(MOVE_MODEL, _move_model, is_optional=True),
    StandIn(FROM_PRETRAINED, _load),
)
