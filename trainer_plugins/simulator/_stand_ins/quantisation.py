"""Loads a model for bitsandbytes in floats, and then swaps in the stand-in's layers."""

from typing import Any

from torch import nn

from ..._base.foreign import Method, PreTrainedModel
from ..._base.stand_ins import FROM_PRETRAINED, StandIn
from .._state import SimulatorError, doubt, machine
from .device_maps import place_model

_METHOD = "bitsandbytes"


def _load(original: Method, *args: object, **kwargs: object) -> object:
    from transformers import BitsAndBytesConfig

    config = kwargs.pop("quantization_config", None)
    flags = {name: True for name in ("load_in_4bit", "load_in_8bit") if kwargs.pop(name, False)}
    config = config or (flags and BitsAndBytesConfig(**flags))
    if not config:
        return original(*args, **kwargs)
    if isinstance(config, dict):
        config = (
            BitsAndBytesConfig.from_dict(config)
            if config.get("quant_method", _METHOD) == _METHOD
            else config
        )
    if not isinstance(config, BitsAndBytesConfig):
        raise SimulatorError(
            f"{type(config).__name__} cannot be simulated: it needs a real GPU. Check the script "
            "with BitsAndBytesConfig, or without quantisation."
        )
    device_map = kwargs.pop("device_map", None)
    result = original(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if (config.load_in_4bit or config.load_in_8bit) and not hasattr(model, "quantization_method"):
        quantise(model, config)
    place_model(model, {"": machine.current} if device_map is None else device_map)
    return result


def quantise(model: PreTrainedModel, config: Any) -> None:
    from transformers.quantizers import AutoHfQuantizer

    from .packages.bitsandbytes import Linear4bit, Linear8bitLt

    layers: dict[str, Any] = {
        name: part for name, part in model.named_modules() if type(part) is nn.Linear
    }
    head = model.get_output_embeddings() or list(model.children())[-1]
    skipped = set(config.llm_int8_skip_modules or ())
    for name, layer in layers.items():
        if layer is not head and not skipped & {name, *name.split(".")}:
            layer.__class__ = Linear4bit if config.load_in_4bit else Linear8bitLt
            layer.take_over(config.bnb_4bit_compute_dtype)
            layer.weight.compress_statistics = config.bnb_4bit_use_double_quant
            layer.weight.quantise()
    model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    model.is_quantized, model.quantization_method = True, config.quant_method
    setattr(model, "is_loaded_in_4bit" if config.load_in_4bit else "is_loaded_in_8bit", True)
    model.config.quantization_config = config


def place_as_loaded(model: nn.Module, stored: dict[str, object], device_map: object) -> Any:
    """For a model that was built from its config. `stored` is that config's quantisation."""
    from transformers import BitsAndBytesConfig

    if stored.get("quant_method") == _METHOD:
        quantise(model, BitsAndBytesConfig.from_dict(stored))
        device_map = device_map or "cuda"
    elif stored and machine.full_size:
        _pack_like(model, stored)
    return place_model(model, device_map)


def _pack_like(model: Any, stored: dict[str, Any]) -> None:
    """Give a checkpoint that another quantiser has saved about the size that it has."""
    from transformers import BitsAndBytesConfig

    method = str(stored.get("quant_method"))
    bits = stored.get("bits") or (4 if "fp4" in method or "'num_bits': 4" in str(stored) else 8)
    quantise(model, BitsAndBytesConfig(load_in_4bit=bits <= 4, load_in_8bit=bits > 4))
    doubt(f"{method} weights are counted as bitsandbytes', and only in nn.Linear layers")


STAND_INS = (StandIn(FROM_PRETRAINED, _load),)
