"""Seeds the job and sums up its results under --fix, so that an edited run can be compared."""

import itertools
import multiprocessing
import os
import random
import zlib
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import users_frame
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import rank
from trainer_plugins._core.torch_compat import (
    RUN_BACKWARD,
    is_transformed,
    tensors_in,
    without_modes,
)

from ...folder import RunFolder
from ..messages import LOSSES, Numbers, Sample

_MAX_CALLS, _MAX_ELEMENTS = 256, 4096  # for each operation of a line; of each result
_MOVES = ("to", "cpu", "cuda", "__get__", "__set__")  # which an edit adds or takes away


class Checksums(TorchFunctionMode):
    """Records a checksum of the result of each torch call, under the user's line that made it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._numbers, self._moments = Numbers({}), itertools.count()

    def install(self, patches: Patches) -> None:
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(_own_number())
        patches.wrap(*RUN_BACKWARD, self._backward)
        patches.enter(self)

    def finish(self) -> None:
        if self._numbers.samples:
            self._folder.post(self._numbers, os.getpid())

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name not in _MOVES and "empty" not in name and (frame := users_frame()):
            written = args[:1] if result is None and name.endswith("_") else result
            self._keep((frame.f_code.co_filename, frame.f_lineno), name, tensors_in(written))
        return result

    def _backward(
        self, original: Function, roots: Iterable[Tensor], *args: object, **kwargs: object
    ) -> object:
        self._keep(LOSSES, "", tensors_in(roots))
        return original(roots, *args, **kwargs)

    def _keep(self, line: tuple[str, int], operation: str, tensors: list[Tensor]) -> None:
        for tensor in filter(_has_plain_values, tensors[:1]):
            samples = self._numbers.samples.setdefault((line, _own_number(), operation), [])
            if len(samples) < _MAX_CALLS:
                with without_modes():
                    flat = tensor.detach().flatten()
                    part = flat[:: len(flat) // _MAX_ELEMENTS + 1].cpu().double()
                    part = part.nan_to_num(0, 0, 0) * torch.linspace(1, 2, len(part), device="cpu")
                    total, size = float(part.sum()), float(part.abs().sum())
                samples.append(Sample(next(self._moments), total, size))


def _own_number() -> int:
    """Is the same in each run and differs between ranks, also those of `mp.spawn` or `srun`."""
    identity = rank(), os.environ.get("SLURM_PROCID"), multiprocessing.current_process().name
    return zlib.crc32(repr(identity).encode())


def _has_plain_values(tensor: Tensor) -> bool:
    with without_modes():
        is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
        is_dense = tensor.layout == torch.strided and not (is_special or tensor.is_complex())
        is_own = type(tensor) in (Tensor, torch.nn.Parameter)
        return is_dense and is_own and not is_transformed(tensor)
