"""Leaves bitsandbytes to transformers' own loader, and names any other quantiser as a limit."""

from typing import Any

from trainer_plugins._core.foreign import Method
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, StandIn

from .._state import SimulatorError, add_uncertainty, machine

_METHOD = "bitsandbytes"


def _load(original: Method, *args: object, **kwargs: object) -> object:
    config = kwargs.get("quantization_config")
    settings = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    if settings.get("quant_method", _METHOD) != _METHOD and not settings.get("dequantize"):
        raise SimulatorError(
            f"{type(config).__name__} cannot be simulated: it needs a real GPU. Check the script "
            "with BitsAndBytesConfig, or without quantisation."
        )
    return original(*args, **kwargs)


def quantisation_for(stored: dict[str, Any], asked: Any) -> object:
    """How to load float weights in place of a checkpoint whose config has `stored`."""
    from transformers import BitsAndBytesConfig

    method = stored.get("quant_method")
    if method == _METHOD:
        return BitsAndBytesConfig.from_dict(stored)
    if getattr(asked, "dequantize", False):
        return None
    if not (stored and machine.full_size):
        return asked
    bits = stored.get("bits") or (4 if "fp4" in str(method) or "bits': 4" in str(stored) else 8)
    add_uncertainty(f"{method} weights are counted as bitsandbytes', and only in nn.Linear layers")
    return BitsAndBytesConfig(load_in_4bit=bits <= 4, load_in_8bit=bits > 4)


STAND_INS = (StandIn(FROM_PRETRAINED, _load),)
