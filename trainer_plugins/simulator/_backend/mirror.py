"""Stands in for gloo where one process plays all ranks: every other rank holds what it holds."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _private as private
from .._memory import shapes
from .._private import aten
from .._state import SimulatorError


def _copy(target: Tensor, source: Tensor) -> None:
    if target.numel() == source.numel():
        shapes.run(aten.copy_.default, target, source.view(target.shape))


class Mirror:
    """Each method takes gloo's arguments."""

    def __init__(self, size: int) -> None:
        self._size = size

    def size(self) -> int:
        return self._size

    def allreduce(self, tensors: list[Tensor], options: Any) -> object:
        if options.reduceOp == dist.ReduceOp.SUM:
            for tensor in tensors:
                if tensor.dtype != torch.bool:
                    shapes.run(aten.mul_.Tensor, tensor, self._size)
        return private.finished_work(tensors)

    reduce = allreduce

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], *options: object
    ) -> object:
        if outputs:
            for output in outputs[0]:
                _copy(output, inputs[0])
        return private.finished_work(outputs)

    gather = allgather

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], *options: object
    ) -> object:
        return self.alltoall(outputs, inputs[0] if inputs else [])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], *options: object) -> object:
        for output, source in zip(outputs, inputs, strict=False):
            _copy(output, source)
        return private.finished_work(outputs)

    def broadcast(self, *args: object) -> object:
        return private.finished_work(None)

    barrier = broadcast

    def send(self, *args: object) -> object:
        raise SimulatorError(
            "send() and recv() cannot run at full size, where one process plays all ranks. "
            "Check the script without --gpu."
        )

    recv = recv_anysource = send
