"""Runs transformers' flash and flex attention as SDPA."""

from collections.abc import Callable
from typing import Any

from ..._base.notes import note
from ..._base.stand_ins import FROM_PRETRAINED, StandIn
from ..._base.upstream import CHOOSE_ATTENTION


def _simulable(implementation: Any) -> Any:
    if not any(kind in str(implementation) for kind in ("flash", "flex")):
        return implementation
    note(f"attn_implementation={implementation!r} runs as SDPA", stand_in="flash attention")
    return "sdpa"


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "attn_implementation" in kwargs:
        kwargs["attn_implementation"] = _simulable(kwargs["attn_implementation"])
    return original(*args, **kwargs)


def _choose(
    original: Callable[..., Any], model: Any, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(model, _simulable(attn_implementation), *args, **kwargs)


STAND_INS = (StandIn(FROM_PRETRAINED, _load), StandIn(CHOOSE_ATTENTION, _choose, is_optional=True))
