"""Defines a host tensor that libraries cannot sweep onto the device along with its batch."""

import itertools
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from trainer_plugins._core import upstream
from trainer_plugins._core.frames import frames
from trainer_plugins._core.torch_compat import gives_plain_tensors

# What moves whole batches, in accelerate, Trainer, DDP and FSDP, and place() itself.
_BULK_MOVERS = {
    upstream.SEND_TO_DEVICE,
    upstream.OLD_SEND_TO_DEVICE,
    upstream.PREPARE_INPUT,
    upstream.SCATTER_INPUTS,
    "_call_own_to",
}


class KeptTensor(torch.Tensor):
    """A host tensor whose `.to()` does nothing when a library moves the whole batch.

    Like a Parameter, it gives plain tensors from every operation, and from the user's own `.to()`.
    """

    __torch_function__ = gives_plain_tensors

    @property
    def device(self) -> Any:  # type: ignore[override]
        # A device_map model sends its outputs to the device of the first input that has one.
        is_eager = not torch.compiler.is_compiling()
        if is_eager and sys._getframe(1).f_code.co_name == upstream.FIND_DEVICE:
            return None
        return super().device

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_compiling() or not _is_being_swept():
            return super().to(*args, **kwargs)
        dtype = kwargs.get("dtype")  # Trainer casts floats for DeepSpeed in the same call
        return self if dtype is None else kept(super().to(dtype))

    def pin_memory(self, device: torch.types.Device = None) -> torch.Tensor:
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        """A saved tensor is a plain one, so that it loads without this package."""
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return kept(self.as_subclass(torch.Tensor).__deepcopy__(memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))


def kept(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.cpu()
    return tensor.as_subclass(KeptTensor) if type(tensor) is torch.Tensor else tensor


# A tensor that a loader's worker sends to the main process must stay a KeptTensor.
ForkingPickler.register(KeptTensor, lambda tensor: (kept, (tensor.as_subclass(torch.Tensor),)))


def _is_being_swept() -> bool:
    # Far enough to see past a container's own `.to`, and the comprehension in it.
    nearest = itertools.islice(frames(), 2, 6)
    return any(frame.f_code.co_name in _BULK_MOVERS for frame in nearest) and not is_dispatching()


def is_dispatching() -> bool:
    """Whether accelerate is about to broadcast the batch, for which it needs it on the device."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "__iter__":
        frame = frame.f_back
    return upstream.DISPATCH_BATCHES in frame.f_code.co_names
