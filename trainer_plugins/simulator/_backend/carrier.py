"""Makes gloo carry what NCCL takes: more reductions, any dtype, and a size for each rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _private as private

_Gloo: Any = dist.ProcessGroupGloo  # its signatures differ between torch versions


class Carrier(_Gloo):
    """Each method takes the host's views, once the ranks have agreed on the collective."""

    def allreduce(self, tensors: list[Tensor], options: Any) -> object:
        operation, tensor = options.reduceOp, tensors[0].detach()
        if operation == dist.ReduceOp.PREMUL_SUM:  # FSDP 2 uses it for a divisor of the job's.
            tensor.mul_(float(operation.__getstate__()[1]))
        elif operation != dist.ReduceOp.AVG or tensor.is_floating_point() or tensor.is_complex():
            return super().allreduce(tensors, options)
        super().allreduce(tensors, dist.AllreduceOptions()).wait()
        if operation == dist.ReduceOp.AVG:  # Lightning averages integers, and NCCL truncates them.
            tensor.div_(self.size(), rounding_mode="trunc")
        return private.finished_work(tensors)

    def reduce(self, tensors: list[Tensor], options: Any) -> object:
        is_root = self.rank() == options.rootRank
        same = dist.AllreduceOptions()
        same.reduceOp = options.reduceOp
        return self.allreduce(tensors if is_root else [tensors[0].clone()], same)

    def broadcast(self, tensors: list[Tensor], options: object) -> object:
        is_float8 = tensors[0].is_floating_point() and tensors[0].itemsize == 1
        return super().broadcast([tensors[0].view(torch.uint8)] if is_float8 else tensors, options)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: object) -> object:
        return self.alltoall(outputs[0], inputs * self.size())

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], *_: object) -> object:
        """NCCL counts elements, and takes another count from each rank. Gloo wants one shape."""
        sent = torch.cat([tensor.detach().reshape(-1) for tensor in inputs]).view(torch.uint8)
        sizes = [[tensor.nbytes for tensor in side] for side in (outputs, inputs)]
        received = sent.new_empty(sum(sizes[0]))
        self.alltoall_base(received, sent, *sizes).wait()
        for output, part in zip(outputs, received.split(sizes[0]), strict=True):
            output.detach().copy_(part.view(output.dtype).view(output.shape))
        return private.finished_work(outputs)
