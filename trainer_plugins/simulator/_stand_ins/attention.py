"""Runs transformers' flash and flex attention as SDPA."""

from ..._base.foreign import Function
from ..._base.notes import note
from ..._base.stand_ins import FROM_PRETRAINED, StandIn
from ..._base.upstream import CHOOSE_ATTENTION
from ..._findings.finding import Kind
from .._faults import refusal
from .._state import doubt, machine


def _simulable(implementation: object) -> object:
    if not any(kind in str(implementation) for kind in ("flash", "flex")):
        return implementation
    note(f"attn_implementation={implementation!r} runs as SDPA", stand_in="flash attention")
    if "flash" not in str(implementation):
        doubt("flex attention is counted as SDPA, with a whole mask")
        return "sdpa"
    require_flash_attention("attn_implementation")
    return _without_a_mask() if machine.full_size else "sdpa"


def require_flash_attention(operator: str) -> None:
    if (
        not machine.card.is_ampere_or_later
    ):  # reported and not raised: the rest can still be checked
        message = (
            f"FlashAttention only supports Ampere GPUs or newer, and not the {machine.card.name}"
        )
        refusal(message, operator, kind=Kind.SETUP, fix='use attn_implementation="sdpa"')


def _without_a_mask() -> str:
    """Flash attention makes none, and transformers makes none for a name that it does not know."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    type(ALL_ATTENTION_FUNCTIONS).register("unmasked", ALL_ATTENTION_FUNCTIONS["sdpa"])
    return "unmasked"


def _load(original: Function, *args: object, **kwargs: object) -> object:
    if "attn_implementation" in kwargs:
        kwargs["attn_implementation"] = _simulable(kwargs["attn_implementation"])
    return original(*args, **kwargs)


def _choose(
    original: Function, model: object, attn_implementation: object, *args: object, **kwargs: object
) -> object:
    return original(model, _simulable(attn_implementation), *args, **kwargs)


STAND_INS = (StandIn(FROM_PRETRAINED, _load), StandIn(CHOOSE_ATTENTION, _choose, is_optional=True))
