"""Runs torch's `flex_attention` on the simulated device, for which it has no kernel.

torch still validates the call. Its own reference implementation then computes all scores, and
autograd follows that.
"""

import torch
from torch import Tensor

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.notes import detail
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.upstream import VALIDATE_FLEX_DEVICE

from .. import _private as private
from .._state import add_uncertainty, machine


def _validate_device(original: Function, query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.is_cpu:
        original(query, key, value)


def _attend(
    original: Function, query: Tensor, key: Tensor, value: Tensor, *rest: object, **named: object
) -> object:
    if query.is_cpu:
        return original(query, key, value, *rest, **named)
    detail("flex_attention computes every score, with no fused kernel")
    if not machine.full_size:
        return private.dense_flex_attention(query, key, value, *rest, **named)
    # The compiled kernel never holds all scores, and neither does SDPA's.
    add_uncertainty("flex_attention is counted as SDPA, which holds as little once it is compiled")
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    statistics = output[..., 0].float()
    return output, statistics, statistics


STAND_INS = (
    StandIn(VALIDATE_FLEX_DEVICE, _validate_device, is_optional=True),
    StandIn("torch.nn.attention.flex_attention:flex_attention_hop", _attend, is_optional=True),
)
