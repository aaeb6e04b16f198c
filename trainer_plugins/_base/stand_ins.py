"""Stand-ins for other libraries' functions, applied in a stated order."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from .instances import Around
from .patching import Patches

# The targets that several stand-ins share.
FROM_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
CHECK_ARGUMENTS = "transformers.training_args:TrainingArguments.__post_init__"
# The packages that the simulator stands in for: the version that each claims, and its submodules.
STOOD_IN_PACKAGES = {
    "bitsandbytes": ("0.49.0", {"nn", "nn.modules", "optim", "functional"}),
    "deepspeed": ("0.18.0", {"zero", "ops", "ops.adam"}),
    "flash_attn": ("2.8.0", {"flash_attn_interface", "bert_padding"}),
    "liger_kernel": ("0.8.0", {"transformers", "transformers.monkey_patch"}),
}


class StandIn(NamedTuple):
    """Takes over the calls of `target`, such as "transformers.trainer:Trainer.train"."""

    target: str
    around: Around
    is_optional: bool = False  # some supported versions lack the target


def install(patches: Patches, stand_ins: Iterable[StandIn]) -> None:
    """Wrap each target once, when its module is imported. Earlier stand-ins see a call first."""
    by_target = defaultdict(list)
    for stand_in in stand_ins:
        by_target[stand_in.target].append(stand_in)
    for target, chain in by_target.items():
        module, _, path = target.partition(":")
        patches.when_imported(module, functools.partial(_wrap, patches, path, chain))


def _wrap(patches: Patches, path: str, chain: list[StandIn], owner: object) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if hasattr(owner, name) or not all(stand_in.is_optional for stand_in in chain):
        patches.wrap(owner, name, functools.partial(_call, chain))


def _call(chain: list[StandIn], function: Any, /, *args: object, **kwargs: object) -> object:
    for stand_in in reversed(chain):
        inner, function = function, functools.partial(stand_in.around, function)
        function.__wrapped__ = inner  # so that inspect.signature sees the library's
    return function(*args, **kwargs)
