"""Keeps the batches of a shrunk run small. An unusual one keeps its length, but no values."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

from trainer_plugins._core.notes import detail, note
from trainer_plugins._core.torch_compat import tensors_in
from trainer_plugins.simulator._interface import drop_the_values_of_large_tensors

from .rows.passes import Pass

LENGTH = 128
_TOKEN_COLUMNS = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}
_MAX_TOKENS, _MAX_IF_UNUSUAL = 2**12, 2**10  # in a batch that runs with values


def keep_small(may_cut: Callable[[Pass], bool], current: Pass, batch: object) -> None:
    is_unusual = current.count == len(current.delivered) and current.delivered[-1].is_picked
    columns = batch if isinstance(batch, MutableMapping) else {}
    ids: Any = columns.get("input_ids")
    # Any other column may hold positions that a cut would break.
    is_plain = isinstance(ids, Tensor) and ids.dim() == 2 and {*columns} <= _TOKEN_COLUMNS
    if is_plain and ids.shape[1] > LENGTH and not is_unusual and may_cut(current):
        detail(f"the shrunk run cuts each ordinary batch to {LENGTH} tokens")
        for name in [name for name in columns if getattr(columns[name], "shape", ()) == ids.shape]:
            columns[name] = columns[name][:, :LENGTH].contiguous()
        current.remeasure(batch)
    most = _MAX_IF_UNUSUAL if is_unusual else _MAX_TOKENS
    tensors = tensors_in(dict(columns) or batch)
    if any(not tensor.is_floating_point() and tensor.numel() > most for tensor in tensors):
        note("a batch is large, so from there on the shrunk run's large tensors have no values")
        drop_the_values_of_large_tensors()
