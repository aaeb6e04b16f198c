"""Keeps the shrunk run of `--gpu` small. The full-size run has had the real batches."""

from collections.abc import MutableMapping

from torch import Tensor

from ...._base.foreign import Method
from ...._base.notes import note
from ...._base.stand_ins import StandIn
from ...._base.upstream import LOADER_NEXT
from ...._torch_compat import tensors_in
from ....simulator._interface import drop_the_values_of_large_tensors
from ..shrink import LENGTH

_TOKEN_COLUMNS = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}
_MOST_TOKENS = 2**12  # in a batch that runs with values


def _next_batch(original: Method, iterator: object) -> object:
    batch = original(iterator)
    is_mapping = isinstance(batch, MutableMapping)
    ids = batch.get("input_ids") if is_mapping else None
    # Any other column may hold positions that a cut would break.
    if isinstance(ids, Tensor) and ids.dim() == 2 and {*batch} <= _TOKEN_COLUMNS:
        for name in [name for name in batch if getattr(batch[name], "shape", ()) == ids.shape]:
            if ids.shape[1] > LENGTH:
                note(f"the shrunk run cuts each batch to {LENGTH} tokens")
                batch[name] = batch[name][:, :LENGTH].contiguous()
    tensors = tensors_in(dict(batch) if is_mapping else batch)
    if any(not t.is_floating_point() and t.numel() > _MOST_TOKENS for t in tensors):
        note("the batches are large, so in the shrunk run too large tensors have no values")
        drop_the_values_of_large_tensors()
    return batch


STAND_IN = StandIn(LOADER_NEXT, _next_batch)
