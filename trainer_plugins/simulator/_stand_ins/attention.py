"""Sends transformers' flash attention to flash_attn's stand-in or to SDPA, and flex to SDPA."""

import inspect
import re
from typing import Any

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Function, PreTrainedModel
from trainer_plugins._core.frames import STOCK, calling_package, layers_of
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, StandIn
from trainer_plugins._core.upstream import CHOOSE_ATTENTION, FLASH_CHOICES

from .._faults import refusal
from .._state import SimulatorError, add_uncertainty, machine
from .packages import announce, offer_flash_attention

# Any other name is left to transformers, which refuses a misspelt one.
_FLASH = re.compile(r"(paged\|)?(flash_attention_[234]|.+/.*flash.*)")
_FLASH_2 = "flash_attention_2"


def require_flash_attention(operator: str) -> None:
    if not machine.card.is_ampere_or_later:  # not raised: the rest can still be checked
        card = machine.card.name
        message = f"FlashAttention only supports Ampere GPUs or newer, and not the {card}"
        refusal(message, operator, kind=Kind.SETUP, fix='use attn_implementation="sdpa"')


def _as_sdpa(implementation: object) -> object:
    is_flash = _FLASH.fullmatch(str(implementation))
    if not (is_flash or implementation == "flex_attention"):
        return implementation
    detail(f"attn_implementation={implementation!r} runs as SDPA", stand_in="flash attention")
    add_uncertainty(f"{implementation} is counted as SDPA, with a whole mask")
    machine.patches.set(machine, "has_replaced_attention", True)
    if is_flash:
        require_flash_attention("attn_implementation")
    if implementation == _FLASH_2 and machine.offered_packages:
        announce("flash_attn", "runs as SDPA")
    return "sdpa"


def _load(original: Function, cls: type, *args: object, **kwargs: object) -> object:
    if "attn_implementation" in kwargs and not hasattr(cls, CHOOSE_ATTENTION.rpartition(".")[2]):
        kwargs["attn_implementation"] = _as_sdpa(kwargs["attn_implementation"])
    return original(cls, *args, **kwargs)


def _choose(
    original: Function,
    model: PreTrainedModel,
    attn_implementation: object,
    *args: object,
    **kwargs: object,
) -> object:
    if not (machine.offered_packages and _FLASH.fullmatch(str(attn_implementation))):
        return original(model, _as_sdpa(attn_implementation), *args, **kwargs)
    if attn_implementation != _FLASH_2:
        detail(
            f"attn_implementation={attn_implementation!r} runs as SDPA", stand_in="flash attention"
        )
    elif not machine.has_chosen_flash_attention:  # else the name may be one that we have set
        announce("flash_attn", "runs as SDPA")
    require_flash_attention("attn_implementation")
    machine.patches.set(machine, "has_chosen_flash_attention", True)
    offer_flash_attention()
    with Patches() as patches:
        patches.set(model, FLASH_CHOICES, None)  # kernels from the Hub, which it would prefer
        return original(model, _FLASH_2, *args, **kwargs)


def _is_available(original: Function, *args: object, **kwargs: object) -> object:
    """A job or a framework that asks gets the answer that the other GPU packages give."""
    if calling_package() not in STOCK:
        offer_flash_attention()
    for layer in layers_of(original):
        getattr(layer, "cache_clear", tuple)()
    return original(*args, **kwargs)


def _varlen_attention(original: Function, *args: object, **kwargs: object) -> object:
    """torch's own entry to its flash kernel, which has no form for the CPU."""
    from .packages.flash_attn import attend_packed

    call: dict[str, Any] = inspect.signature(original).bind(*args, **kwargs).arguments
    for option in ("return_aux", "seqused_k", "block_table"):
        if call.get(option) is not None:
            raise SimulatorError(f"varlen_attn with {option} cannot be simulated.")
    tensors = (call[name] for name in ("query", "key", "value", "cu_seq_q", "cu_seq_k"))
    rest = call.get("scale"), call.get("is_causal", False), call.get("window_size", (-1, -1))
    return attend_packed("varlen_attn", *tensors, 0.0, *rest)


STAND_INS = (
    StandIn(FROM_PRETRAINED, _load),
    StandIn(CHOOSE_ATTENTION, _choose, is_optional=True),
    StandIn("transformers.utils.import_utils:is_flash_attn_2_available", _is_available, True),
    StandIn("torch.nn.attention.varlen:varlen_attn", _varlen_attention, is_optional=True),
)
