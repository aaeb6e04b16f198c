"""Refuses a config that a checkpoint's weights would not fit, as `from_pretrained` does.

Under --shrink and --gpu no weights are read. The checkpoint's own config tells their shapes.
"""

import contextvars
import copy
from collections.abc import Callable
from typing import Any

from trainer_plugins._core.foreign import PretrainedConfig, PreTrainedModel
from trainer_plugins._core.upstream import ATTENTION

SHRUNK = "shrunk_by_trainer_plugins"  # on a config, and so in a checkpoint that the job saves
Build = Callable[[PretrainedConfig], PreTrainedModel]
_is_measuring = contextvars.ContextVar("is_measuring", default=False)
# Whether a model is being built for its shapes alone, and so must keep its real sizes.
is_measuring = _is_measuring.get


def require_to_fit(name: str, hub: dict[str, Any], config: PretrainedConfig, build: Build) -> None:
    """`build` makes the job's model, and `hub` has the options for finding the checkpoint."""
    import transformers

    try:
        stored, _ = config.get_config_dict(name, **hub)
    except OSError:  # The job has brought its own config to a folder of weights alone.
        return
    architecture, *_ = stored.get("architectures") or [""]
    if not hasattr(transformers, architecture):  # We cannot build it, so its shapes are unknown.
        return
    saved_class = getattr(transformers, architecture)
    saved_config = saved_class.config_class.from_dict(stored)
    are_comparable = hasattr(saved_config, SHRUNK) == hasattr(config, SHRUNK)
    if not are_comparable or _sizes_in(saved_config) == _sizes_in(config):
        return
    saved, wanted = _shapes(saved_class, saved_config), _shapes(build, config)
    for weight, shape in wanted.items():
        if saved.get(weight, shape) != shape:
            raise RuntimeError(
                f"size mismatch for {weight}: {name} has shape {saved[weight]}, and the model "
                f"{shape}. Pass ignore_mismatched_sizes=True to start that weight anew"
            )


def _sizes_in(config: PretrainedConfig) -> dict[str, object]:
    """Its integers and its count of labels, and those of its text, vision and audio configs."""
    values = vars(config).items()
    parts = {key: _sizes_in(value) for key, value in values if hasattr(value, "model_type")}
    integers = {key: value for key, value in values if type(value) is int}
    return {**parts, **integers, "num_labels": config.num_labels}


def _shapes(build: Build, config: PretrainedConfig) -> dict[str, list[int]]:
    """A frozen weight, such as a table of sines, may be computed and not stored."""
    import torch

    setattr(config := copy.deepcopy(config), ATTENTION, "eager")
    token = _is_measuring.set(True)
    try:
        with torch.device("meta"):
            model = build(config)
    finally:
        _is_measuring.reset(token)
    prefix = f"{model.base_model_prefix}."
    weights = ((key, weight) for key, weight in model.named_parameters() if weight.requires_grad)
    return {key.removeprefix(prefix): list(weight.shape) for key, weight in weights}
