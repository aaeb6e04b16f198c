"""Sums up the samples of a step, in a way that does not depend on how they were batched."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer_plugins._core.torch_compat import tensors_in

_ROUNDING = 1e-4  # of a feature's projection, as a share of its norm


@dataclasses.dataclass
class Samples:
    """Holds sums by the batch's keys: exact ones of tokens, and rounded ones of all else."""

    tokens: Counter[tuple[str, int]] = dataclasses.field(default_factory=Counter)
    projections: Counter[str] = dataclasses.field(default_factory=Counter)
    squares: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(self, batch: object) -> None:
        if not isinstance(batch, Mapping):
            return
        has_text = any(name.endswith("input_ids") for name in batch)
        for name, value in batch.items():
            if (tokens := _real_tokens(name, batch)) is not None:
                self.tokens.update((name, token) for token in tokens.tolist())
                continue
            # Integers beside a text, such as its positions, depend on the padding.
            for tensor in tensors_in(value):
                if tensor.dim() and (tensor.is_floating_point() or not has_text):
                    self._add_a_feature(name, tensor.detach().cpu().to_dense().double())

    def _add_a_feature(self, name: str, values: Tensor) -> None:
        """Each position in a row has its own weight, so that a flipped picture is another."""
        values = values.nan_to_num(0, 0, 0)
        self.squares.update({name: values.square().sum().item()})
        while values.dim() > 1:
            generator = torch.Generator().manual_seed(values.dim())
            weights = torch.rand(values.shape[-1], generator=generator, dtype=values.dtype)
            values = values @ (4 * weights - 2)
        self.projections.update({name: values.sum().item()})

    def join(self, other: "Samples") -> None:
        for name, sums in vars(self).items():
            sums.update(vars(other)[name])

    def has_other_features(self, other: "Samples") -> bool:
        """Padding with any value but zero counts as a difference too."""
        return any(
            abs(self.projections[name] - other.projections[name]) > _ROUNDING * math.sqrt(squares)
            for name, squares in (self.squares | other.squares).items()
        )


def _real_tokens(name: str, batch: Mapping[str, Any]) -> Tensor | None:
    ids, mask = batch[name], batch.get(name.replace("input_ids", "attention_mask"))
    if not isinstance(ids, Tensor) or ids.is_floating_point():
        return None
    if name.endswith("input_ids") and mask is not None and mask.shape == ids.shape:
        return ids[mask.bool()]
    if name.endswith("labels") or (name.endswith("input_ids") and "labels" not in batch):
        return ids[ids != -100]
    return None
