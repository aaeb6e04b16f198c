"""Applies cuDNN's rules for recurrent layers and CTC, which the CPU's kernels do not have."""

from typing import Any

import torch

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.torch_compat import tensors_in

from .._backend.kept_results import differentiable_once, kept
from .._faults import refusal
from .._preconditions import require_preconditions
from .._state import NAME

_WITHOUT_CUDNN = "run it under torch.backends.cudnn.flags(enabled=False)"


def _refuse_the_backward_pass(gradient: torch.Tensor) -> None:
    message = "cudnn RNN backward can only be called in training mode"
    fix = f"call .train() on the recurrent layer, or {_WITHOUT_CUDNN}"
    raise refusal(message, "rnn", kind=Kind.SETUP, fix=fix)


def _no_second_pass() -> Exception:
    message = "Double backwards is not supported for CuDNN RNNs"
    return refusal(
        message, "rnn", kind=Kind.SETUP, fix=_WITHOUT_CUDNN, error_type=NotImplementedError
    )


def _recur(forward: Method, layer: torch.nn.RNNBase, input: Any, hx: object = None) -> object:
    if torch.jit.is_tracing():  # The trace would hold the operations that we add.
        return forward(layer, input, hx)
    data = input if isinstance(input, torch.Tensor) else input.data
    # Whether cuDNN takes bfloat16 depends on its version.
    is_autocast = torch.is_autocast_enabled(NAME)
    dtype = torch.get_autocast_dtype(NAME) if is_autocast else data.dtype
    if data.is_cpu or dtype == torch.bfloat16 or not torch.backends.cudnn.enabled:
        return forward(layer, input, hx)
    # Autocast copies the state, and so does a packed batch that was not sorted.
    is_copied = is_autocast or getattr(input, "sorted_indices", None) is not None
    if not (is_copied or all(state.is_contiguous() for state in tensors_in(hx))):
        fix = "cuDNN takes no strided state, though the CPU does: pass it with .contiguous()"
        raise refusal("rnn: hx is not contiguous", "rnn", kind=Kind.SETUP, fix=fix)
    if input is data:
        input = differentiable_once(data, _no_second_pass)
    sequence, state = forward(layer, input, hx)
    if isinstance(sequence, torch.Tensor):
        output = kept(sequence, "rnn"), state
    else:
        output = sequence._replace(data=kept(sequence.data, "rnn")), state
    for tensor in () if layer.training else tensors_in(output):
        if tensor.requires_grad:
            tensor.register_hook(_refuse_the_backward_pass)
    return output


def _ctc_loss(
    compute: Method, log_probs: torch.Tensor, targets: torch.Tensor, *args: object, **kwargs: object
) -> object:
    """Only cuDNN's kernel is deterministic, and that takes only concatenated int32 targets."""
    loss = compute(log_probs, targets, *args, **kwargs)
    fits_cudnn = torch.backends.cudnn.enabled and targets.dtype == torch.int32 and targets.ndim == 1
    if loss.requires_grad and not (loss.is_cpu or fits_cudnn):
        loss.register_hook(lambda _: require_preconditions("ctc_loss_backward", {}))
    return loss


STAND_INS = (
    *(StandIn(f"torch.nn.modules.rnn:{name}.forward", _recur) for name in ("RNN", "LSTM", "GRU")),
    StandIn("torch.nn.functional:ctc_loss", _ctc_loss),
)
