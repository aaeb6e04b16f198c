"""Saves a result for the backward pass, where CUDA's kernel does and the CPU's does not."""

from typing import Any

import torch

from trainer_plugins._core.findings.finding import Kind

from .. import _private as private
from .._faults import refusal

_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
_FIX = (
    "on CUDA, the backward pass reads an RNN's output and an LSTMCell's new cell state. Change "
    "those out of place, as with `x = x * mask` or inplace=False, or clone() them first"
)


class FusedRnn(torch.autograd.Function):
    """Returns a copy that autograd holds on to, so torch notices a later change in place."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(copy := result.clone())
        return copy

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        try:
            _ = context.saved_tensors
        except RuntimeError as error:
            if not str(error).startswith(_CHANGED):
                raise
            raise refusal(_CHANGED, "rnn", kind=Kind.SETUP, fix=_FIX) from None
        return gradient


def kept(result: torch.Tensor) -> torch.Tensor:
    """A kernel cannot call a Function under one of `torch.func`'s transforms."""
    is_kept = result.requires_grad and not private.is_in_a_transform()
    return FusedRnn.apply(result) if is_kept else result
