"""Routes torch functions that skip torch function modes through them, so that we see their calls.

`dist.all_reduce` is one before torch 2.13.
"""

import inspect

import torch
from torch.overrides import handle_torch_function, has_torch_function

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches

from ..call import Call
from ..collectives import WRITTEN


def expose_to_modes(patches: Patches) -> None:
    """Wraps most collectives before torch 2.13, and a backend's own `pin_memory`."""
    names = WRITTEN.keys() - {"isend", "irecv"}  # P2POp compares those two by identity
    collectives = [(torch.distributed, name) for name in names]
    for owner, name in (*collectives, (torch.Tensor, "pin_memory")):
        code = getattr(inspect.unwrap(getattr(owner, name, dir)), "__code__", None)
        if code is not None and "handle_torch_function" not in code.co_names:
            patches.wrap(owner, name, _through_modes)


def _through_modes(original: Function, *args: object, **kwargs: object) -> object:
    tensors = tuple(Call(original, args, kwargs).tensors().values())
    if has_torch_function(tensors) and all(type(tensor) is torch.Tensor for tensor in tensors):
        return handle_torch_function(original, tensors, *args, **kwargs)
    return original(*args, **kwargs)
