"""At full size, caches each kernel's result by the shapes, strides and dtypes of its operands.

The results have no values there, and a model's layers all make the same calls.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private as private
from .._memory.blanks import Layout, blank_storage, is_blank
from .._memory.placeholders import FLOATS, made_up_floats
from .._state import NAME, counts, device_of, machine
from .memory import holds_a_blank, on_host, over

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format}
_MAX_CACHED = 2**14  # results. Generation has new shapes for each token.


class _CachedResult(NamedTuple):
    """A new tensor without true values, and the work that was counted for it."""

    device: torch.device
    layout: Layout
    blank_size: int | None  # None for a small result, which has placeholders
    kernels: int
    elements: int


def repeating(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` must write to none of its operands, and its result's shape depend on no value."""

    def cached_kernel(*args: object, **kwargs: object) -> object:
        cache, tracker = machine.kernel_cache, machine.full_size
        if cache is None or tracker is None or machine.forked:
            return kernel(*args, **kwargs)
        with private.without_modes():
            inputs: list[Tensor] = []
            parts: list[object] = [kernel, machine.current, *kwargs]
            if not _describe((*args, *kwargs.values()), parts, inputs):
                return kernel(*args, **kwargs)
            if (known := cache.get(key := tuple(parts))) is None:
                return _run_and_cache(cache, key, lambda: kernel(*args, **kwargs), inputs)
            device, layout, blank_size, kernels, elements = known
            counts.kernels += kernels
            machine.elements += elements
            if blank_size is None:
                memory = made_up_floats(layout).untyped_storage()
            else:
                memory = blank_storage(blank_size)
            tracker.track_call(name, inputs, [(memory, layout.shape)], device.index)
            return over(memory, device, layout)

    return cached_kernel


def _describe(values: Iterable[object], parts: list[object], inputs: list[Tensor]) -> bool:
    """Add all that the result may depend on to `parts`. False if that includes tensors' values."""
    for value in values:
        if (kind := type(value)) in _PLAIN:
            parts += kind, value
        elif isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested:
                return False
            is_empty = holds_a_blank(value)
            if not (is_empty or value.is_floating_point()):  # indices are checked, masks counted
                return False
            inputs.append(value)
            parts += value.size(), value.stride(), value.dtype, device_of(value), is_empty
        elif isinstance(value, list):
            parts += list, len(value)
            if not _describe(value, parts, inputs):
                return False
        else:
            return False
    return True


def _run_and_cache(
    cache: dict[object, Any], key: object, call: Callable[[], Any], inputs: list[Tensor]
) -> object:
    before = counts.kernels, machine.elements, counts.syncs + counts.copies
    result = call()
    is_dense = type(result) is Tensor and result.layout == torch.strided and not result.is_nested
    if not is_dense or device_of(result).type != NAME or counts.syncs + counts.copies != before[2]:
        return result
    host = on_host(result)
    memory = host.untyped_storage()
    is_made_up = host.dtype in FLOATS and any(map(holds_a_blank, inputs))
    is_new = all(on_host(tensor).untyped_storage() is not memory for tensor in inputs)
    if is_new and (is_blank(host) or is_made_up):
        if len(cache) >= _MAX_CACHED:
            cache.clear()
        size = memory.nbytes() if is_blank(host) else None
        work = counts.kernels - before[0], machine.elements - before[1]
        cache[key] = _CachedResult(device_of(result), Layout.of(host), size, *work)
    return result
