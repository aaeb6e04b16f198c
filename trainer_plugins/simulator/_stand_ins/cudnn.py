"""Applies cuDNN's rules for recurrent layers and CTC, which the CPU's kernels do not have."""

from typing import Any

import torch

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.torch_compat import tensors_in

from .._faults import refusal
from .._settings import require_determinism


def _refuse_the_backward_pass(gradient: torch.Tensor) -> None:
    raise refusal(
        "cudnn RNN backward can only be called in training mode",
        "rnn",
        kind=Kind.SETUP,
        fix="call .train() on the recurrent layer, or run it under cudnn.flags(enabled=False)",
    )


def _recur(forward: Method, layer: torch.nn.RNNBase, *args: object, **kwargs: object) -> object:
    output: Any = forward(layer, *args, **kwargs)
    if not layer.training and torch.backends.cudnn.enabled:
        for tensor in tensors_in(output):
            # Whether cuDNN takes bfloat16 depends on its version.
            if tensor.requires_grad and not tensor.is_cpu and tensor.dtype != torch.bfloat16:
                tensor.register_hook(_refuse_the_backward_pass)
    return output


def _ctc_loss(
    compute: Method, log_probs: torch.Tensor, targets: torch.Tensor, *args: object, **kwargs: object
) -> object:
    """Only cuDNN's kernel is deterministic, and that takes only concatenated int32 targets."""
    loss = compute(log_probs, targets, *args, **kwargs)
    fits_cudnn = torch.backends.cudnn.enabled and targets.dtype == torch.int32 and targets.ndim == 1
    if loss.requires_grad and not (loss.is_cpu or fits_cudnn):
        loss.register_hook(lambda _: require_determinism("ctc_loss_backward", {}))
    return loss


STAND_INS = (
    *(StandIn(f"torch.nn.modules.rnn:{name}.forward", _recur) for name in ("RNN", "LSTM", "GRU")),
    StandIn("torch.nn.functional:ctc_loss", _ctc_loss),
)
