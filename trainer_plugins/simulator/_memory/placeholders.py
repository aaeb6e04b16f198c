"""Makes up values for the small results of an operator that was not computed, such as a loss.

They keep a job on its usual path: floats are finite, indices are in range, and nothing is NaN.
"""

from typing import Any

import torch
from torch import Tensor

from trainer_plugins._core.torch_compat import map_tensors

from .. import _private as private
from .._private import Operator
from .blanks import Layout

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INDEXING = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial", "kthvalue", "median"}
_TYPICAL = 1e-6  # what a blank compares as: positive, and within most ranges
_MAX_VARIED = 2**12  # elements. Drawing more takes time, and a job looks at none of them.
_generator = torch.Generator()  # the script's own random stream is left alone


def mark_made_up(tensor: Tensor) -> Tensor:
    vars(tensor.untyped_storage())["is_made_up"] = True
    return tensor


def is_made_up(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_made_up")


def made_up_floats(layout: Layout) -> Tensor:
    result = mark_made_up(layout.empty("cpu"))
    if result.numel() > _MAX_VARIED:
        return result.fill_(0.5)
    return result.uniform_(0.1, 0.9, generator=_generator)


def placeholder(layout: Layout, op: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor:
    if layout.dtype in FLOATS:
        return made_up_floats(layout)
    result, name = mark_made_up(layout.empty("cpu")), op.overloadpacket.__name__
    if layout.dtype == torch.bool and torch.Tag.pointwise in op.tags:
        args, kwargs = map_tensors(
            lambda t: t.new_full((), _TYPICAL if t.is_floating_point() else 1), (args, kwargs)
        )
        return result.fill_(op(*args, **kwargs))
    if name in _INDEXING and args[0].is_floating_point():
        # In turns, so that each expert of a mixture gets its share. From the middle, since a
        # vocabulary has its end-of-text token near one end.
        given = dict(zip(dict(private.signature(op)), args, strict=False)) | kwargs
        choices = args[0].shape[given.get("dim", -1) or 0] if args[0].dim() else 1
        turns = torch.arange(result.numel(), device="cpu") + choices // 2
        return result.copy_((turns % choices).view(layout.shape))
    return result.fill_(name != "any")
