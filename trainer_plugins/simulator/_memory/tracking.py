"""Ties each device tensor to its allocation, and tells what it is for by what it is made from."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainer_plugins._core.cards import MIB, Card
from trainer_plugins._core.torch_compat import running_backward_node

from .. import _private as private
from .._state import add_uncertainty
from .meter import Allocation, Meter, Use

Shape = tuple[int, ...]
_PER_BATCH = {Use.ACTIVATIONS, Use.LOGITS, Use.OTHER, Use.PREDICTIONS}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}
_WEIGHT_GRADIENTS = {"mm", "_grouped_mm", "embedding_dense_backward"}
_NEED_CONTIGUOUS_INPUTS = {
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "nll_loss_forward"),
}
_OURS, _PARALLEL = ("torch.", "trainer_plugins."), ("torch.distributed", "torch.nn.parallel")
# What the driver takes before any tensor, and NCCL on top of that.
_CONTEXT, _NCCL = 512 * MIB, 512 * MIB


class Tracker(Meter):
    """Tells the meter of each new device tensor, and what its memory is used for.

    A result inherits its use from its operands. Methods take the host's views of device tensors,
    unless they say otherwise.
    """

    def __init__(self, card: Card, ranks: int) -> None:
        self.card, self.context = card, _CONTEXT + _NCCL if ranks > 1 else _CONTEXT
        super().__init__(card.memory - self.context)
        self._workspace_size = 32 * MIB if card.capability >= (9, 0) else 8 * MIB + MIB // 8
        self._workspaces: dict[tuple[int, bool], Allocation] = {}
        self.default_use = Use.OTHER
        self.vocabulary = 0
        self.lengths: set[int] = set()

    def track(self, storage: Any, index: int, use: Use | None = None) -> None:
        """Count a host storage that a device now uses, unless it is counted at this size."""
        known = allocation_of(storage)
        if known is None or known.size != storage.nbytes():
            use = use or (known.use if known else self._use_from_nothing())
            storage.allocation = self.allocate(index, storage.nbytes(), use)

    def track_results(
        self, operator: str, inputs: list[Tensor], result: object, index: int
    ) -> None:
        parts = result if isinstance(result, tuple | list) else (result,)
        dense = [t for t in parts if isinstance(t, Tensor) and not (t.is_sparse or t.is_nested)]
        self.track_call(operator, inputs, [(t.untyped_storage(), t.shape) for t in dense], index)

    def track_call(
        self, operator: str, inputs: list[Tensor], results: list[tuple[Any, Shape]], index: int
    ) -> None:
        """`inputs` may be device tensors. Each result is a host storage, with its shape."""
        if operator == "convolution":
            add_uncertainty("cuDNN's workspace for convolutions is not counted")
        for storage, shape in results:
            if allocation_of(storage) is None:
                use = self._use_from(operator, inputs, shape)
                storage.allocation = self.allocate(index, storage.nbytes(), use)
        if size := _scratch_size(operator, inputs):
            self.hold(index, size, self._use_from(operator, inputs, inputs[0].shape))
        if operator in _PRODUCTS and (key := (index, _is_in_backward())) not in self._workspaces:
            # cuBLAS has one for each thread, and backward has a thread of its own.
            self._workspaces[key] = self.hold(index, self._workspace_size, Use.OTHER)

    def label(self, device_tensors: Iterable[object], use: Use) -> None:
        with private.without_modes():
            for allocation in filter(None, map(allocation_on_device, device_tensors)):
                self.relabel(allocation, use)

    def notice_tokens(self, vocabulary: int, shape: tuple[int, ...]) -> None:
        """The largest embedding table is the one for tokens, and not for positions."""
        if vocabulary > self.vocabulary:
            self.vocabulary, self.lengths = vocabulary, set()
        if vocabulary == self.vocabulary and len(shape) > 1:
            self.lengths.add(shape[-1])

    def _use_from(self, operator: str, inputs: list[Tensor], shape: Shape) -> Use:
        uses = set()
        for tensor in inputs:
            storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
            if (known := allocation_of(getattr(storage, "host", storage))) is not None:
                uses.add(known.use)
        if not uses or self.default_use is Use.OPTIMIZER_STATE:
            use = self._use_from_nothing()
        elif _PER_BATCH.isdisjoint(uses):
            return max(uses - {Use.CHECKPOINT} or uses)
        elif operator in _WEIGHT_GRADIENTS and _PER_BATCH.issuperset(uses) and _is_in_backward():
            return Use.GRADIENTS  # a sum over the batch
        else:
            use = Use.PREDICTIONS if Use.PREDICTIONS in uses else self.default_use
        is_logits = use is Use.ACTIVATIONS and shape[-1:] == (self.vocabulary,)
        return Use.LOGITS if is_logits else use

    def _use_from_nothing(self) -> Use:
        frame: Any = sys._getframe(1)
        while frame and (is_parallel := _is_parallel(frame.f_globals.get("__name__", ""))) is None:
            frame = frame.f_back
        return Use.COMMUNICATION if frame and is_parallel else self.default_use


@functools.cache
def _is_parallel(module: str) -> bool | None:
    """None for a module that only passes a call on."""
    if module.startswith(_PARALLEL):
        return True
    return None if module.startswith(_OURS) else False


def _scratch_size(operator: str, inputs: list[Tensor]) -> int:
    """What CUDA's kernel allocates and frees again."""
    if operator not in _NEED_CONTIGUOUS_INPUTS:
        return 0
    product = inputs[0].nbytes if operator == "_softmax_backward_data" else 0
    return product + sum(tensor.nbytes for tensor in inputs if not tensor.is_contiguous())


def allocation_of(storage: object) -> Allocation | None:
    return getattr(storage, "allocation", None)


def allocation_on_device(tensor: object) -> Allocation | None:
    """The same for a device tensor, or for a DTensor's own part."""
    if not isinstance(tensor, Tensor) or tensor.is_cpu or tensor.layout != torch.strided:
        return None
    return allocation_of(getattr(private.local_part(tensor).untyped_storage(), "host", None))


def _is_in_backward() -> bool:
    return running_backward_node() is not None and not torch.is_grad_enabled()
