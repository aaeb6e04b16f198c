"""Reads the values of a run's tensors with no effect on the run, and with little memory."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from trainer_plugins._core.torch_compat import is_transformed, without_modes

_SAMPLE = 256  # elements of a tensor that enter its fingerprint one by one
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


@contextlib.contextmanager
def inspecting() -> Iterator[None]:
    """Hides our own tensor operations from autograd and from the plugin's mode."""
    with without_modes(), torch.no_grad():
        yield


def own_part(tensor: Tensor) -> Tensor:
    """This rank's elements, outside autograd. Complex numbers become pairs of real ones."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_readable(tensor: Tensor | None) -> bool:
    """Sharding and offloading leave weights that are empty, or whose memory has been freed."""
    if tensor is None or tensor.is_meta or is_transformed(tensor):
        return False
    part = own_part(tensor)
    return part.numel() > 0 and part.untyped_storage().nbytes() > 0


def single_value(tensor: Tensor) -> object:
    """Returns None unless it is a plain tensor of one element, from which no gradient flows."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or torch.jit.is_tracing():
        return None
    with without_modes():
        is_single = tensor.numel() == 1 and tensor.layout == torch.strided and not tensor.is_nested
        is_free = is_single and not tensor.requires_grad and is_readable(tensor)
        return tensor.item() if is_free else None


def not_finite(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """Returns the tensors that hold NaN or infinity."""
    floats = [t for t in tensors if t is not None and is_readable(t) and _has_fractions(t)]
    sums = _fetch(floats, _sum)
    # A sum of finite values may overflow, so a suspect is looked at element by element.
    suspects = (t for t, (total,) in zip(floats, sums, strict=True) if not math.isfinite(total))
    return [tensor for tensor in suspects if not own_part(tensor).isfinite().all()]


def _sum(part: Tensor) -> Tensor:
    """The host tests the sum, since `isfinite()` would launch four more kernels for each tensor."""
    return part.sum(dtype=torch.float32 if part.dtype == torch.float16 else None).float()[None]


def _has_fractions(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def has_no_loss(roots: list[Tensor]) -> bool:
    """Whether a backward pass starts from exactly 0, or from NaN, which a mean of nothing is."""
    return all(not part.any() or part.isnan().any() for part in map(own_part, roots))


def fingerprints(tensors: Iterable[Tensor]) -> dict[int, int]:
    """A number for the bits of each readable tensor, by its id. Equal bits give equal numbers."""
    readable = list(filter(is_readable, tensors))
    summaries = _fetch(readable, _summary)
    return {id(t): hash(tuple(summary)) for t, summary in zip(readable, summaries, strict=True)}


def _summary(part: Tensor) -> Tensor:
    """The sum covers every element, and the sample shows changes that cancel in a sum."""
    bits = part.reshape(-1).view(_INTEGERS[part.element_size()])
    total = bits.sum(dtype=bits.dtype)  # A wider dtype would make a copy of the tensor.
    return torch.cat([bits[:: len(bits) // _SAMPLE + 1], total[None]]).long()


def _fetch(tensors: list[Tensor], summarise: Callable[[Tensor], Tensor]) -> list[list[float]]:
    """Brings a short vector for each tensor to the host, with one wait for each device."""
    summaries = [summarise(own_part(tensor)) for tensor in tensors]
    by_device = defaultdict(list)
    for summary in summaries:
        by_device[summary.device].append(summary)
    fetched = {
        device: iter(torch.cat(parts).cpu().split([len(part) for part in parts]))
        for device, parts in by_device.items()
    }
    return [next(fetched[summary.device]).tolist() for summary in summaries]
