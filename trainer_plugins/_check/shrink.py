"""Builds a `from_pretrained` model from its config alone, tiny and random."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._base.notes import note
from .._base.stand_ins import FROM_PRETRAINED, StandIn
from .._base.upstream import ATTENTION

BATCH_SIZE = 2
_LAYERS, _WIDTH, _HEADS = 2, 64, 2
_DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"),
    *("num_decoder_layers", "encoder_layers", "decoder_layers"),
)
_WIDTHS = (
    "hidden_size",
    "n_embd",
    "d_model",
    "dim",
    "embed_dim",
    "out_hidden_size",
    "word_embed_proj_dim",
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
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    "num_kv_shared_layers": 0,
}
_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "local_files_only")


def stand_ins(*, keep_width: bool) -> list[StandIn]:
    return [StandIn(FROM_PRETRAINED, functools.partial(_from_config_alone, keep_width))]


def cap_batch_size(args: Any) -> None:
    """The vocabulary stays, so at a real batch size the logits alone would fill a laptop."""
    for name in (
        *(
            "per_device_train_batch_size",
            "per_device_eval_batch_size",
            "gradient_accumulation_steps",
        ),
        *("num_generations", "num_generations_eval"),
    ):
        if (getattr(args, name, None) or 0) > BATCH_SIZE:
            note(f"--shrink caps {name} at {BATCH_SIZE}")
            setattr(args, name, BATCH_SIZE)
    if hasattr(args, "num_generations"):  # these must divide by it, and are derived again if unset
        args.generation_batch_size = args.steps_per_generation = None
        args.per_device_train_batch_size = args.per_device_eval_batch_size = BATCH_SIZE


def shrink_config(config: Any, *, keep_width: bool) -> None:
    sizes = {name: value for name, value in vars(config).items() if type(value) is int}
    for value in vars(config).values():
        if hasattr(value, "model_type"):  # the text, vision or audio part
            shrink_config(value, keep_width=keep_width)
    for name in sizes.keys() & _INNER_SIZES.keys():
        setattr(config, name, min(sizes[name], _INNER_SIZES[name]))
    for name in sizes.keys() & _DEPTHS:
        _cut_layers(config, name)
    if keep_width:
        return
    heads = next((sizes[name] for name in _HEAD_COUNTS if name in sizes), None)
    width = _WIDTH
    rope = str([getattr(config, name, None) for name in ("rope_parameters", "rope_scaling")])
    if heads and "head_dim" not in sizes and ("mrope_section" in rope or "long_factor" in rope):
        width = config.hidden_size // heads * _HEADS  # those tables fit one size of head only
    for name in sizes.keys() & _WIDTHS:
        setattr(config, name, min(sizes[name], width))
    for name in sizes.keys() & _HEAD_COUNTS:
        setattr(config, name, min(sizes[name], _HEADS))
    if heads and "num_key_value_heads" in sizes:
        config.num_key_value_heads = (
            min(heads, _HEADS) if sizes["num_key_value_heads"] == heads else 1
        )


def _cut_layers(config: Any, name: str) -> None:
    depth = getattr(config, name)
    kinds = getattr(config, "layer_types", None) or []
    # One layer of each kind, so that sliding and full attention both run.
    layers = {kinds.index(kind) for kind in kinds} if len(kinds) == depth else set()
    kept = sorted(layers | set(range(min(depth, _LAYERS))))
    for other, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth and "layer" in other:
            setattr(config, other, [value[index] for index in kept])
    setattr(config, name, len(kept))


def _from_config_alone(
    keep_width: bool,
    original: Callable[..., Any],
    cls: Any,
    pretrained_model_name_or_path: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    import torch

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
    vars(config).pop("quantization_config", None)
    config.name_or_path = name
    shrink_config(config, keep_width=keep_width)

    with torch.random.fork_rng(devices=[]):  # a reference model equals its policy, as it would
        torch.manual_seed(0)
        model = cls(config, *args, **own_arguments).eval()
    if dtype not in (None, "auto"):
        model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    note(
        f"--shrink built {name} as a random {cls.__name__} of {model.num_parameters():,} parameters"
    )
    model = _placed(model, kwargs.get("device_map"))
    return (model, {}) if kwargs.get("output_loading_info") else model


def _placed(model: Any, device_map: Any) -> Any:
    if device_map is None:
        return model
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return model.to(0)
    if not isinstance(device_map, dict):
        return model.to(device_map)
    from accelerate import dispatch_model

    parts = {name for name, _ in (*model.named_modules(), *model.state_dict().items())}
    return dispatch_model(
        model, {name: place for name, place in device_map.items() if name in parts}
    )
