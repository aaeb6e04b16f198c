"""Computes in a wide dtype what CUDA has a kernel for and the CPU has not."""

import torch

from trainer_plugins._core.torch_compat import map_tensors, tensors_in

from .. import _private as private

WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def run_widened(
    op: private.Operator,
    arguments: dict[str, object],
    written: frozenset[str],
    dtypes: list[torch.dtype] | None,
) -> object:
    """`dtypes` are those of the results. Without them, each gets the half dtype of the call."""
    tensors = tensors_in(arguments)
    floats = {t.dtype for t in tensors if t.is_floating_point() or t.is_complex()}
    wide = torch.float32 if floats and torch.float64 not in floats else torch.float64
    values = tensors_in([tensors[0], *map(arguments.get, written)])  # and no index
    originals: dict[int, torch.Tensor] = {}

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        is_value = tensor.is_floating_point() if floats else any(tensor is t for t in values)
        copy = tensor.to(wide if is_value else WIDER.get(tensor.dtype, tensor.dtype))
        originals[id(copy)] = tensor
        return copy

    widened = map_tensors(widen, arguments)
    result = op(**widened)
    for copy in tensors_in([widened.get(name) for name in written]):
        if (original := originals[id(copy)]) is not copy:
            (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
    expected = iter(dtypes or ())
    half = next((dtype for dtype in WIDER if dtype in floats), wide).to_real()

    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        dtype = half if tensor.is_floating_point() else tensor.dtype
        if tensor.is_complex() and torch.complex32 in floats:
            dtype = torch.complex32
        dtype = next(expected, dtype)
        return originals[id(tensor)] if id(tensor) in originals else tensor.to(dtype)

    return map_tensors(narrow, result)
