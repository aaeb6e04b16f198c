"""Makes blanks, which are tensors with a shape and an address but no values.

A blank points at mapped memory that nobody touches, and so costs the host nothing.
"""

import ctypes
import math
import mmap
import sys
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private as private
from .._state import machine

# Elements from which a float tensor is a blank: at full size, and in the shrunk run beside it.
AT_FULL_SIZE, WHEN_SHRUNK = 2**16, 2**26
_INTEGERS = 2**24  # integers and masks decide shapes, so they keep their values up to here
_STRETCH, _HOST = 2**30, torch.device("cpu")  # bytes that are mapped at a time
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # else Linux refuses more than it has


class Layout(NamedTuple):
    """All that is known of a blank."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.size()), tensor.stride(), tensor.dtype)

    @property
    def is_large(self) -> bool:
        is_float = self.dtype.is_floating_point or self.dtype.is_complex
        return math.prod(self.shape) >= max(machine.blank_from, 0 if is_float else _INTEGERS)

    @property
    def nbytes(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def empty(self, device: str) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def is_worth_a_blank(size: int) -> bool:
    return 0 < machine.blank_from <= size


class _Stretch:
    """Addresses for many blanks, unmapped with the last of them: two system calls saved on each."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        self._next = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self.room = size

    def take(self, size: int) -> int:
        address = self._next
        self._next, self.room = address + size, self.room - size
        return address


_stretch: _Stretch | None = None
_lock = threading.RLock()


def blank_storage(size: int) -> torch.UntypedStorage:
    global _stretch
    span = size + mmap.PAGESIZE - size % mmap.PAGESIZE
    with _lock:
        if _stretch is None or _stretch.room < span:
            _stretch = _Stretch(max(span, _STRETCH))
        storage: Any = private.storage_at(_stretch.take(span), _HOST, size)
        storage.blank = _stretch  # owns the addresses
    return storage


def blank(layout: Layout) -> Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
    private.set_storage(tensor, blank_storage(layout.nbytes), 0, layout.shape, layout.stride)
    return tensor


def is_blank(host: Tensor) -> bool:
    return hasattr(host.untyped_storage(), "blank")
