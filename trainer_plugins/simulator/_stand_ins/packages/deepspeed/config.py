"""Reads DeepSpeed's config, and refuses what DeepSpeed refuses."""

import difflib
import functools
import importlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer_plugins._core.findings.finding import Kind, counted
from trainer_plugins._core.groups import world_size
from trainer_plugins._core.notes import note
from trainer_plugins._core.ranks import real_ranks
from trainer_plugins.simulator._faults import refusal

from .. import is_installed

Config = dict[str, Any]
# The sections that take no unknown key, and the class that validates each.
SECTIONS = {
    "zero_optimization": "deepspeed.runtime.zero.config:DeepSpeedZeroConfig",
    "fp16": "deepspeed.runtime.precision_config:DeepSpeedFP16Config",
    "bf16": "deepspeed.runtime.precision_config:DeepSpeedBF16Config",
}
RECORD = Path(__file__).with_name("sections.json")  # of those classes, by tools/packages
_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_NO_AUTO = 'only Trainer and accelerate fill in "auto": give deepspeed.initialize a number'


def refuse(problem: str, fix: str, error_type: type[Exception] = AssertionError) -> Exception:
    return refusal(problem, "deepspeed", kind=Kind.SETUP, fix=fix, error_type=error_type)


def read(source: Config | str | os.PathLike[str]) -> Config:
    """The config, with its sections validated."""
    config = source if isinstance(source, dict) else json.loads(Path(source).read_bytes())
    for name in SECTIONS:
        if isinstance(section := config.get(name), dict):
            for problem in _problems_in(name, section):
                raise refuse(problem, "correct that entry of the DeepSpeed config", ValueError)
    if _is_on(config, "fp16") and _is_on(config, "bf16"):
        raise refuse("the DeepSpeed config enables both fp16 and bf16", "enable one of them")
    return config


def _problems_in(name: str, section: Config) -> Iterator[str]:
    module, _, validator = SECTIONS[name].partition(":")
    if is_installed("deepspeed"):
        try:
            getattr(importlib.import_module(module), validator)(**section)
            return
        except (ValueError, AssertionError) as error:
            yield f"DeepSpeed refuses {name}: {' '.join(str(error).split())}"
        except ImportError as error:
            note(f"the installed DeepSpeed did not validate {name}: {error}")
            if name != "zero_optimization":  # older versions take any key in the others
                return
    yield from _against_the_record(name, section, _record()[name])


@functools.cache
def _record() -> Config:
    return json.loads(RECORD.read_bytes())


def _against_the_record(path: str, value: Any, allowed: object) -> Iterator[str]:
    """`allowed` is a section's keys, a list of choices, "integer", or None for anything."""
    who = f"DeepSpeed {_record()['version']}"
    if value in (None, "auto"):
        return
    if isinstance(allowed, dict) and isinstance(value, dict):
        for key, item in value.items():
            if key in allowed:
                yield from _against_the_record(f"{path}.{key}", item, allowed[key])
            elif item != "auto":
                hints = (f" (is it {k}?)" for k in difflib.get_close_matches(key, allowed, 1))
                yield f"{who} has no setting {path}.{key}{''.join(hints)}"
    elif isinstance(allowed, dict):
        yield f"{who} takes a section for {path}, and not {value!r}"
    elif isinstance(allowed, list) and str(value) not in map(str, allowed):
        yield f"{who} takes one of {allowed} for {path}, and not {value!r}"
    elif allowed == "integer" and isinstance(value, float) and not value.is_integer():
        yield f"{who} takes a whole number for {path}, and not {value}"


def _is_on(config: Config, section: str) -> bool:
    return config.get(section, {}).get("enabled") in (True, "true")


def weights_dtype(config: Config) -> torch.dtype | None:
    if _is_on(config, "bf16") or _is_on(config, "bfloat16"):
        return torch.bfloat16
    return torch.float16 if _is_on(config, "fp16") else None


def zero_options(config: Config) -> Config:
    options = config.get("zero_optimization", {})
    options = {"stage": int(options)} if isinstance(options, bool) else options
    return options | {"stage": int(str(options.get("stage", 0)).replace("auto", "0"))}


def without_auto(values: Mapping[str, Any], where: str = "") -> Config:
    if left := [f"{where}{key}" for key, value in values.items() if value == "auto"]:
        raise refuse(f'DeepSpeed got "auto" for {", ".join(left)}', _NO_AUTO, TypeError)
    return dict(values)


def batch_sizes(config: Config) -> tuple[int, int, int]:
    """The whole batch, one GPU's part of one pass, and the passes: given or derived."""
    total, micro, passes = without_auto({key: config.get(key) for key in _BATCH}).values()
    if total is None and micro is None:
        raise refuse("the DeepSpeed config has no batch size", f"set {_BATCH[0]} or {_BATCH[1]}")
    for ranks in (real_ranks(), world_size()):  # accelerate has filled it in for those that run
        derived = total // micro // ranks if total and micro else 1
        steps = derived if passes is None else passes
        size = micro if micro is not None else total // ranks // steps
        if min(size, steps) > 0 and total in (None, math.prod((size, steps, ranks))):
            return size * steps * ranks, size, steps
    given = ", ".join(f"{key}={config[key]}" for key in _BATCH if key in config)
    raise refuse(
        f"DeepSpeed's batch sizes do not multiply out for {counted(real_ranks(), 'GPU')}: {given}",
        f"{_BATCH[0]} must be {_BATCH[1]} x {_BATCH[2]} x GPUs. If the real job has more GPUs, "
        "check it with its launcher",
    )
