"""Gives `from_pretrained` made-up weights, so that it fetches none and still applies its rules."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

from trainer_plugins._core.foreign import Method, PretrainedConfig, PreTrainedModel
from trainer_plugins._core.notes import detail
from trainer_plugins._core.upstream import ATTENTION

from . import stored_shapes

_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")
_WEIGHTS = (
    *("model*.safetensors", "pytorch_model*.bin", "consolidated*", "original/*.pth"),
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*/weight.bin"),
)
_FILE_OPTIONS = ("state_dict", "variant", "gguf_file", "use_safetensors", "adapter_kwargs")


def from_config_alone(
    shrink: Callable[[PretrainedConfig], None] | None,
    load: Method,
    cls: PreTrainedModel,
    pretrained_model_name_or_path: object,
    *args: object,
    **kwargs: Any,
) -> object:
    """`load` is `from_pretrained`, whose arguments follow. `shrink` changes the config."""
    from trainer_plugins.simulator._interface import quantisation_for, simulable_device_map

    name = str(pretrained_model_name_or_path)
    hub = {option: value for option in _HUB_OPTIONS if (value := kwargs.pop(option, None))}
    config = _config_for(cls, name, hub, kwargs)
    stored = vars(config).pop("quantization_config", None) or {}
    own = {n: kwargs[n] for n in inspect.signature(cls.__init__).parameters if n in kwargs}
    if pretrained_model_name_or_path and not kwargs.get("ignore_mismatched_sizes"):
        stored_shapes.require_to_fit(name, hub, config, lambda each: cls(each, *args, **own))
    if shrink:
        shrink(config)
    donor = _random_model(cls, config, *args, **own)
    how = f"--shrink built {name} as a random" if shrink else f"--gpu built {name} as an empty"
    detail(f"{how} {cls.__name__} of {donor.num_parameters():,} parameters")

    options = {option: value for option, value in kwargs.items() if option not in _FILE_OPTIONS}
    options["device_map"] = simulable_device_map(donor, kwargs.get("device_map"))
    options["quantization_config"] = quantisation_for(stored, kwargs.get("quantization_config"))
    result = load(cls, None, *args, config=config, state_dict=dict(donor.state_dict()), **options)
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = name
    if getattr(model, "generation_config", None) and "generation_config" not in kwargs:
        with contextlib.suppress(OSError):  # It has no such file, so its config's settings hold.
            model.generation_config = type(model.generation_config).from_pretrained(name, **hub)
    return result


def without_weights(download: Method, *args: object, **kwargs: Any) -> object:
    """Stands in for `snapshot_download`, whose folder the job then gives to `from_pretrained`."""
    if kwargs.get("repo_type") in (None, "model"):
        ignored = kwargs.get("ignore_patterns") or []
        ignored = [ignored] if isinstance(ignored, str) else ignored
        kwargs["ignore_patterns"] = [*ignored, *_WEIGHTS]
        detail("snapshot_download() leaves out the model's weights")
    return download(*args, **kwargs)


def _config_for(
    cls: PreTrainedModel, name: str, hub: dict[str, Any], kwargs: dict[str, Any]
) -> PretrainedConfig:
    """Takes from `kwargs` those that `from_pretrained` would give to the config's loader."""
    config = kwargs.pop("config", None)
    if hasattr(config, "model_type"):
        return copy.deepcopy(config)
    config = cls.config_class.from_pretrained(config or name, **hub)
    for option in kwargs.keys() - {"dtype", "torch_dtype", "quantization_config"}:
        if hasattr(config, option):
            setattr(config, option, kwargs.pop(option))
    return config


def _random_model(
    cls: PreTrainedModel, config: PretrainedConfig, *args: object, **kwargs: object
) -> PreTrainedModel:
    import torch

    setattr(config := copy.deepcopy(config), ATTENTION, "eager")
    with torch.random.fork_rng(devices=[]):  # a reference model equals its policy, as it would
        torch.manual_seed(0)
        return cls(config, *args, **kwargs)
