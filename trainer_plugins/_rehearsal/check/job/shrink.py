"""Makes a job tiny: its models of transformers, its batches and what it generates."""

import ast
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from trainer_plugins._core.foreign import Function, PretrainedConfig, TrainingArguments
from trainer_plugins._core.notes import detail
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, SNAPSHOT, StandIn

from ..messages import Departure, Settings
from . import stored_shapes
from .coverage import CoverageLog, cap
from .departures import Departures
from .from_config import from_config_alone, without_weights

BATCH_SIZE, NEW_TOKENS = 2, 8
_WIDTH, _HEADS, _DEPTH = 64, 2, 2
_WIDER_BY = 32  # for each further real width, so that models which differ still do
_SMALL_ENOUGH = 256  # the width up to which a model that the job builds itself is left as it is
_WIDTHS = (
    *("hidden_size", "n_embd", "d_model", "dim", "embed_dim"),
    *("out_hidden_size", "word_embed_proj_dim", "cross_attention_hidden_size"),
)
_HEAD_COUNTS = (
    *("num_attention_heads", "num_heads", "n_head", "n_heads"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
# Sizes that no script sees from outside the model, and the most that each keeps.
_INNER_SIZES = {
    **dict.fromkeys(("intermediate_size", "n_inner", "d_ff", "ffn_dim", "hidden_dim"), 128),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_groups"), 1),
    **dict.fromkeys(("rotary_dim", "hidden_size_per_layer_input"), 8),
}
# A trainer's arguments, and the most that each keeps.
_CAPS = {
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), BATCH_SIZE),
    **dict.fromkeys(("num_generations", "num_generations_eval"), BATCH_SIZE),
    "gradient_accumulation_steps": BATCH_SIZE,
    **dict.fromkeys(("max_completion_length", "response_length"), NEW_TOKENS),
}


# Words by which code can treat one layer differently from another.
_ABOUT_LAYERS = re.compile(
    r"(?i)layer|block|depth|'h'|\bh\.|named_|'modules'|children|hidden_states"
)


def may_tell_layers_apart(tree: ast.Module) -> bool:
    """Such a file may have a fault in a deep layer alone, so its models must keep every layer."""
    return bool(_ABOUT_LAYERS.search(ast.dump(tree)))


def stand_ins(
    settings: Settings, departures: Departures, coverage: CoverageLog, may_drop: Callable[[], bool]
) -> list[StandIn]:
    def shrink(config: PretrainedConfig) -> None:
        coverage.update(shrunk=True)
        width, widths = None, departures.narrow_widths
        if not (settings.keep_width or _has_uneven_heads(config)):
            width = widths.setdefault(_widest_in(config), _WIDTH + _WIDER_BY * len(widths))
        kind = Departure.WIDTH if width else Departure.WEIGHTS
        departures.record(kind, "made the model small and random")
        shrink_config(config, width)
        setattr(config, stored_shapes.SHRUNK, True)
        if may_drop() and _drop_layers(config):
            coverage.update(is_shallow=True)

    def construct(
        original: Function, model: object, config: PretrainedConfig, *args: object, **kwargs: object
    ) -> None:
        """The job's own config changes, so a head that it sizes by that config still fits."""
        is_large = _widest_in(config) > _SMALL_ENOUGH
        if settings.shrinks_own_configs and is_large and not stored_shapes.is_measuring():
            shrink(config)
        original(model, config, *args, **kwargs)

    return [
        StandIn(FROM_PRETRAINED, functools.partial(from_config_alone, shrink)),
        StandIn("transformers.modeling_utils:PreTrainedModel.__init__", construct),
        StandIn("transformers.generation.utils:GenerationMixin.generate", _generate),
        StandIn(SNAPSHOT, without_weights),
    ]


def _parts_of(config: PretrainedConfig) -> list[PretrainedConfig]:
    """Its text, vision and audio configs."""
    return [value for value in vars(config).values() if hasattr(value, "model_type")]


def _text_part_of(config: PretrainedConfig) -> PretrainedConfig:
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _sizes_of(config: PretrainedConfig) -> dict[str, int]:
    """Its integers, also by the common names that transformers maps to a model's own."""
    aliases = getattr(config, "attribute_map", {})
    common = {name: vars(config).get(own) for name, own in aliases.items()}
    return {name: value for name, value in (vars(config) | common).items() if type(value) is int}


def _widest_in(config: PretrainedConfig) -> int:
    own = (value for name, value in _sizes_of(config).items() if name in _WIDTHS)
    return max([0, *own, *map(_widest_in, _parts_of(config))])


def _has_uneven_heads(config: PretrainedConfig) -> bool:
    """Such a model is likely to fail, and narrow it would not: two heads divide any width."""
    sizes = _sizes_of(_text_part_of(config))
    if not (heads := sizes.get("num_attention_heads")):
        return False
    sizes_its_heads = not sizes.keys().isdisjoint({"head_dim", "d_kv"})
    width = 0 if sizes_its_heads else sizes.get("hidden_size", 0)
    return width % heads > 0 or heads % (sizes.get("num_key_value_heads") or heads) > 0


def _drop_layers(config: PretrainedConfig) -> bool:
    """Keep the first few, if those have every type of layer. Returns whether any went."""
    text = _text_part_of(config)
    depth = vars(text).get("num_hidden_layers", 0)
    by_layer = {k: v for k, v in vars(text).items() if isinstance(v, list) and len(v) == depth}
    firsts = [values.index(value) for values in by_layer.values() for value in values]
    if depth <= (kept := max(_DEPTH, *(first + 1 for first in firsts), 0)):
        return False
    vars(text).update({name: values[:kept] for name, values in by_layer.items()})
    text.num_hidden_layers = kept
    return True


def cap_arguments(args: TrainingArguments) -> None:
    """The vocabulary stays, so at a real batch size the logits alone would fill a laptop."""
    capped = {name: most for name, most in _CAPS.items() if (getattr(args, name, None) or 0) > most}
    for name, most in capped.items():
        detail(f"--shrink caps {name} at {most}")
        cap(args, name, most)
    if hasattr(args, "num_generations"):  # these must divide by it, and are derived again if unset
        args.generation_batch_size = args.steps_per_generation = None
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            cap(args, name, BATCH_SIZE)


def shrink_config(config: PretrainedConfig, width: int | None = _WIDTH) -> None:
    """With no `width`, the model keeps its own, and its heads."""
    for part in _parts_of(config):
        shrink_config(part, width)
    sizes = _sizes_of(config)
    if sizes.keys().isdisjoint(_WIDTHS):  # It is no transformer, so the names mean other things.
        return
    for name in sizes.keys() & _INNER_SIZES.keys():
        setattr(config, name, min(sizes[name], _INNER_SIZES[name]))
    # A model in stages, such as Swin, doubles its width at each, and has heads to match.
    if not width or any(isinstance(vars(config).get(name), list | tuple) for name in _HEAD_COUNTS):
        return
    heads = next((sizes[name] for name in _HEAD_COUNTS if name in sizes), None)
    rope = str([getattr(config, name, None) for name in ("rope_parameters", "rope_scaling")])
    if heads and "head_dim" not in sizes and ("mrope_section" in rope or "long_factor" in rope):
        width = config.hidden_size // heads * _HEADS  # those tables fit one size of head only
    for name in sizes.keys() & _WIDTHS:
        setattr(config, name, min(sizes[name], width))
    for name in sizes.keys() & _HEAD_COUNTS:
        setattr(config, name, min(sizes[name], _HEADS))
    if heads and "num_key_value_heads" in sizes:
        is_grouped = sizes["num_key_value_heads"] != heads
        config.num_key_value_heads = 1 if is_grouped else min(heads, _HEADS)


def _generate(original: Function, model: object, *args: object, **kwargs: Any) -> object:
    """A random model never stops by itself."""
    import torch
    from transformers import StoppingCriteriaList

    calls = itertools.count(1)

    def is_long_enough(ids: torch.Tensor, scores: object, **options: object) -> torch.Tensor:
        if is_over := next(calls) >= NEW_TOKENS:
            detail(f"--shrink ends each generate() after {NEW_TOKENS} tokens")
        return torch.full(ids.shape[:1], is_over, device=ids.device)

    criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), is_long_enough])
    return original(model, *args, **kwargs | {"stopping_criteria": criteria})
