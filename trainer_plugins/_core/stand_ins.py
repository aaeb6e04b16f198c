"""Wraps other libraries' functions once those are imported, in a stated order.

A stand-in names its target as "module:Class.method", and gets the original as its first argument.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .instances import Around
from .keywords import taking_the_keywords_of
from .patching import Patches

# The targets that several stand-ins share.
FROM_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
SNAPSHOT = "huggingface_hub._snapshot_download:snapshot_download"
CHECK_ARGUMENTS = "transformers.training_args:TrainingArguments.__post_init__"


class Package(NamedTuple):
    """A package that the simulator stands in for. An installed one keeps its own `version`."""

    name: str
    version: str
    submodules: str  # a verbose pattern


STOOD_IN_PACKAGES = {
    "bitsandbytes": Package(
        "bitsandbytes", "0.51.0", r"nn(\.modules)? | functional | optim(\.[a-z]+)?"
    ),
    "deepspeed": Package(
        "DeepSpeed",
        "0.20.4",
        r"""zero | comm | accelerator | utils(\.logging)? | checkpoint(\.utils)? | checkpointing
        | launcher(\.runner)? | ops(\.(adam|adagrad|lamb|lion)(\.(cpu|fused)_\w+)?)?
        | runtime(\.(engine|utils|lr_schedules|zero|zero\.partition_parameters))?""",
    ),
    "flash_attn": Package("flash_attn", "2.8.0", "flash_attn_interface | bert_padding"),
    "liger_kernel": Package("Liger", "0.8.7", r"transformers(\.monkey_patch)? | chunked_loss"),
    "vllm": Package(
        "vLLM", "0.30.0", r"sampling_params | (distributed|utils|lora)(\.[a-z]+(_[a-z]+)?)*"
    ),
}


class StandIn(NamedTuple):
    """Takes over the calls of `target`, such as "transformers.trainer:Trainer.train"."""

    target: str
    around: Around
    is_optional: bool = False  # some supported versions lack the target


def stand_ins_for(table: Mapping[str, Around]) -> list[StandIn]:
    return [StandIn(target, around) for target, around in table.items()]


def owner_and_name(module: object, path: str) -> tuple[object, str]:
    """Follows a path such as "Trainer.train". The owner is None if this version lacks it."""
    *parents, name = path.split(".")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), parents, module), name


def install(patches: Patches, stand_ins: Iterable[StandIn]) -> None:
    """Wrap each target once, when its module is imported. Earlier stand-ins see a call first."""
    by_target = defaultdict(list)
    for stand_in in stand_ins:
        by_target[stand_in.target].append(stand_in)
    for target, chain in by_target.items():
        module, _, path = target.partition(":")
        patches.when_imported(module, functools.partial(_wrap, patches, path, chain))


def _wrap(patches: Patches, path: str, chain: list[StandIn], module: object) -> None:
    owner, name = owner_and_name(module, path)
    if hasattr(owner, name) or not all(stand_in.is_optional for stand_in in chain):
        target = inspect.getattr_static(owner, name)
        target = getattr(target, "__func__", target)
        arounds = [taking_the_keywords_of(target, stand_in.around) for stand_in in chain]
        patches.wrap(owner, name, functools.partial(_call, arounds))


def _call(chain: list[Around], function: Any, /, *args: object, **kwargs: object) -> object:
    for around in reversed(chain):
        inner, function = function, functools.partial(around, function)
        function.__wrapped__ = inner  # so that inspect.signature sees the library's
    return function(*args, **kwargs)
