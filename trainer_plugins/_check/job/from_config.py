"""Builds a `from_pretrained` model from its config alone, and fetches no weights."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from ..._base.foreign import PretrainedConfig, PreTrainedModel
from ..._base.notes import note
from ..._base.upstream import ATTENTION

_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")


def from_config_alone(
    shrink: Callable[[PretrainedConfig], None] | None,
    cls: PreTrainedModel,
    pretrained_model_name_or_path: object,
    *args: object,
    **kwargs: Any,
) -> object:
    """Takes `from_pretrained`'s arguments after `shrink`, which changes the config."""
    import torch
    import transformers

    from ...simulator._interface import place_as_loaded

    name = str(pretrained_model_name_or_path)
    hub = {option: kwargs[option] for option in _HUB_OPTIONS if kwargs.get(option)}
    config = kwargs.pop("config", None)
    if not hasattr(config, "model_type"):
        config = cls.config_class.from_pretrained(config or name, **hub)
    config = copy.deepcopy(config)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
    own_arguments = {
        n: kwargs.pop(n) for n in inspect.signature(cls.__init__).parameters if n in kwargs
    }
    for option, value in kwargs.items():
        if option == "attn_implementation" and value:
            setattr(config, ATTENTION, value)
        elif hasattr(config, option):
            setattr(config, option, value)
    stored = vars(config).pop("quantization_config", None)
    config.name_or_path = name
    if shrink:
        shrink(config)

    with torch.random.fork_rng(devices=[]):  # a reference model equals its policy, as it would
        torch.manual_seed(0)
        model = cls(config, *args, **own_arguments).eval()
    if dtype == "auto" or (dtype is None and not transformers.__version__.startswith("4.")):
        dtype = vars(config).get("dtype") or vars(config).get("torch_dtype")
    if dtype is not None:
        model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    how = f"--shrink built {name} as a random" if shrink else f"--gpu built {name} as an empty"
    note(f"{how} {cls.__name__} of {model.num_parameters():,} parameters")
    model = place_as_loaded(model, stored or {}, kwargs.get("device_map"))
    return (model, {}) if kwargs.get("output_loading_info") else model
