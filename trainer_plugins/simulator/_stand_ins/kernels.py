"""Turns off the options that need Liger or vLLM. The plain path gives the same tensors."""

from collections.abc import Callable
from typing import Any

from ..._base.notes import note
from ..._base.stand_ins import CHECK_ARGUMENTS, StandIn

_LIGER = "Liger's kernels run as the plain layers", "Liger"
_OPTIONS = {
    **dict.fromkeys(("use_liger_kernel", "use_liger_loss", "use_liger"), _LIGER),
    "use_vllm": ("vLLM's part is done by the model's own generate(), with no server", "vLLM"),
}


def _arguments(original: Callable[[Any], None], args: Any) -> None:
    for option, (message, name) in _OPTIONS.items():
        if getattr(args, option, False):
            note(message, stand_in=name)
            setattr(args, option, False)
    original(args)


def _construct(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    for value in (*args, *kwargs.values()):  # the script may have set one since it made them
        if hasattr(value, "per_device_train_batch_size"):
            _arguments(lambda _: None, value)
    original(trainer, *args, **kwargs)


STAND_INS = (
    StandIn(CHECK_ARGUMENTS, _arguments),
    StandIn("transformers.trainer:Trainer.__init__", _construct),
)
