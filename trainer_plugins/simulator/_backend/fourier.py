"""Runs a Fourier transform in half precision, which CUDA has and the CPU has not.

torch tests the device's type twice: in the functions of `torch.fft`, and in the three kernels that
they and `torch.stft` call. We compute in float32 at either level, and apply cuFFT's limit on sizes.
"""

import contextvars
import functools
from typing import Any

import torch
from torch import Tensor

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Method

from .. import _private as private
from .._faults import refusal
from .kernels import run_on_host
from .widening import WIDER

_is_half = contextvars.ContextVar("is_half", default=False)  # of the transform that is running


def _widened(transform: Method, signal: Tensor, *args: object) -> Any:
    if signal.dtype not in WIDER:
        return transform(signal, *args)
    with private.without_modes():
        # The meta device follows CUDA, which takes bfloat16 only from torch 2.14.
        spectrum = torch.fft.fft(torch.empty(2, dtype=signal.dtype, device="meta")).dtype
        token = _is_half.set(spectrum == torch.complex32)
        try:
            result = transform(signal.to(WIDER[signal.dtype]), *args)
        finally:
            _is_half.reset(token)
        return result.to(spectrum if result.is_complex() else spectrum.to_real())


def _kernel(name: str, signal: Tensor, dimensions: list[int], *args: Any) -> Any:
    sizes = [signal.shape[dimension] for dimension in dimensions]
    if name == "_fft_c2r":  # Its input is half a spectrum, and its last argument the real size.
        sizes[-1] = args[-1]
    if _is_half.get() and any(size.bit_count() != 1 for size in sizes):
        raise refusal(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of{sizes}",
            "fft",
            kind=Kind.DTYPE,
            fix="transform the tensor's .float(), or pad it to a power of two",
        )
    return run_on_host(name, signal, dimensions, *args)


KERNELS: dict[str, Method] = {
    name: functools.partial(_widened, functools.partial(_kernel, name))
    for name in ("_fft_r2c", "_fft_c2r", "_fft_c2c")
}
_FUNCTIONS = [
    f"fft_{inverse}{symmetry}fft{dimensions}"
    for inverse in ("", "i")
    for symmetry in ("", "r", "h")
    for dimensions in ("", "2", "n")
]
COMPOSITES: dict[str, Method] = {
    name: functools.partial(
        _widened, functools.partial(private.composite, private.find_operator(name))
    )
    for name in _FUNCTIONS
}
