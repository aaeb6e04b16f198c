"""Tells whether anything else can reach a tensor's memory, and so would miss the tensor's move."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from trainer_plugins._core.torch_compat import address_of, base_of, storage_use_count


def is_aliased(tensor: Tensor, *, may_be_mapped: bool = False, known_views: int = 0) -> bool:
    """Whether another tensor, array or process shares the memory.

    With `may_be_mapped`, memory that torch does not own, such as a checkpoint file's, is not
    shared.
    """
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    storage = tensor.untyped_storage()
    if tensor.is_cpu and (storage.is_shared() or not (may_be_mapped or storage.resizable())):
        return True  # with another process, or with a NumPy array
    holders = storage_use_count(address_of(storage)) - 1 - known_views  # `storage` is one
    if base_of(tensor) is None:
        return bool(holders > 1)
    with torch.inference_mode(False):
        view_of_a_temporary = torch.empty(1, device="cpu")[:]
    return holders > 2 or _references_to_base(tensor) > _references_to_base(view_of_a_temporary)


def _references_to_base(view: Tensor) -> int:
    return sys.getrefcount(base_of(view))


def read_only_while_alive(array: Any, tensor: Tensor) -> object:
    """`array` is a copy of `tensor`. A write to it raises while the tensor could miss it."""
    if array.flags.owndata:  # converted to another dtype, so it would be a copy anyway
        return array
    view = array.copy(order="K")[...]  # NumPy makes only a view of its own memory writable again
    view.flags.writeable = False
    release = weakref.finalize(tensor.untyped_storage(), _make_writable, weakref.ref(view))
    weakref.finalize(view, release.detach)
    return view


def _make_writable(reference: Any) -> None:
    if (array := reference()) is not None:
        array.flags.writeable = True
