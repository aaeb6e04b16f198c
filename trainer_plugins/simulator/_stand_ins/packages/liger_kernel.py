"""Runs Liger's kernels as the plain layers. As in Liger, a call with labels returns no logits."""

import functools
from typing import Any

from torch import Tensor, nn

from trainer_plugins._core.foreign import Method, PreTrainedModel

from ..._memory.meter import Use
from ..._state import add_uncertainty, machine
from . import announce

# The model types of Liger 0.8.7. It leaves any other as it is.
_TYPES = """
    deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma4 glm4 glm4v
    glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llava ministral
    mistral mixtral mllama muse_glimmer nemotron olmo2 olmo3 paligemma phi3 pixtral qwen2 qwen2_5_vl
    qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 smolvlm
"""
_OWN_OPTIONS = ("return_token_accuracy", "return_predicted_tokens", "use_token_scaling")
_fused: set[type] = set()


def _say() -> None:
    announce("liger_kernel", "runs as the plain layers")
    add_uncertainty(
        "Liger's fused loss is taken to hold no logits, and its other savings are not counted"
    )


def hold_logits(are_held: bool) -> None:
    """For the passes that follow, forward and backward."""
    _say()
    if machine.tracker is not None:
        machine.tracker.shares[Use.LOGITS] = float(are_held)


def _forward(
    original: Method, model: nn.Module, *args: object, skip_logits: object = None, **kwargs: object
) -> object:
    asked = {name: kwargs.pop(name, False) for name in _OWN_OPTIONS}
    labels = next((t for n in ("shift_labels", "labels") if (t := kwargs.get(n)) is not None), None)
    is_fused = labels is not None and (model.training if skip_logits is None else skip_logits)
    hold_logits(not is_fused)
    output = original(model, *args, **kwargs)
    if not (is_fused and isinstance(output, dict) and isinstance(labels, Tensor)):
        return output
    fused: Any = type(output)(**{**output, "logits": None})
    fused.token_accuracy = fused.predicted_tokens = None
    if any(asked.values()):
        fused.predicted_tokens = guesses = output["logits"].argmax(-1)
        targets = labels if "shift_labels" in kwargs else labels.roll(-1, -1)
        fused.token_accuracy = (guesses == targets).sum() / (targets != -100).sum().clamp(min=1)
    return fused


def _fuse(kind: type | None, cross_entropy: bool = False, **options: object) -> None:
    _say()
    is_fused = options.get("fused_linear_cross_entropy", True)
    if cross_entropy and is_fused:
        raise AssertionError("Liger takes cross_entropy or fused_linear_cross_entropy, not both")
    if is_fused and kind is not None and kind not in _fused:
        _fused.add(kind)
        machine.patches.on_undo(_fused.remove, kind)
        machine.patches.wrap(kind, "forward", _forward)


def _apply_liger_kernel_to_instance(model: PreTrainedModel, **options: Any) -> None:
    is_known = model.config.model_type.partition("_text")[0] in _TYPES.split()
    _fuse(type(model) if is_known and model.get_output_embeddings() else None, **options)


def _apply_liger_kernel(model_type: str, model: PreTrainedModel = None, **options: Any) -> None:
    import transformers

    if model is not None:
        return _apply_liger_kernel_to_instance(model, **options)
    config = transformers.CONFIG_MAPPING[model_type]
    heads = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING"
    kinds = (getattr(transformers, name).get(config, None) for name in heads)
    return _fuse(next(filter(None, kinds), None), **options)


class AutoLigerKernelForCausalLM:
    @staticmethod
    def from_pretrained(*args: object, **kwargs: object) -> object:
        from transformers import AutoModelForCausalLM

        names = "rope", "rms_norm", "swiglu", "geglu", "cross_entropy", "fused_linear_cross_entropy"
        options = {name: kwargs.pop(name) for name in names if name in kwargs}
        model = AutoModelForCausalLM.from_pretrained(*args, **kwargs)
        _apply_liger_kernel_to_instance(model, **options)
        return model


class LigerFusedLinearCrossEntropyLoss(nn.CrossEntropyLoss):
    """Computes the logits and their loss in the plain way, and counts no memory for the logits."""

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        **options: object,
    ) -> None:
        super().__init__(ce_weight, ignore_index=ignore_index, reduction=reduction)

    def forward(self, weight: Tensor, hidden: Tensor, target: Tensor, bias: Any = None) -> Tensor:  # type: ignore[override]
        hold_logits(False)
        return super().forward(nn.functional.linear(hidden, weight, bias).float(), target)


class LigerRMSNorm(nn.RMSNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-6, **options: object) -> None:
        _say()
        super().__init__(hidden_size, eps)


def __getattr__(name: str) -> object:
    if name.startswith("apply_liger_kernel_to_"):
        return functools.partial(_apply_liger_kernel, name.removeprefix("apply_liger_kernel_to_"))
    if name in ("LigerCrossEntropyLoss", "LigerLayerNorm"):
        _say()
        return getattr(nn, name.removeprefix("Liger"))
    raise AttributeError(name)
