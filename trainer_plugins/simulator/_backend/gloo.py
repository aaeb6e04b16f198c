"""Lets a real gloo group take tensors of the simulated device, as it takes CUDA's.

Gloo has none of NCCL's rules, so each collective simply runs on the host's views of its tensors.
"""

import functools

import torch

from trainer_plugins._core.torch_compat import map_tensors

from .. import _private as private
from .._faults import waiting
from .._private import Operator
from .._state import machine
from .memory import on_host

# Gloo's other operators, such as `send`, take no CUDA tensors either.
_OPERATORS = """
    allreduce_ broadcast_ reduce_ allgather_ _allgather_base_ gather_ scatter_
    reduce_scatter_ _reduce_scatter_base_ alltoall_ alltoall_base_
"""


def register_gloo_kernels() -> None:
    for name in _OPERATORS.split():
        operator = getattr(torch.ops.c10d, name).default
        private.replace_collective(name, functools.partial(_run_on_the_host, operator))


def _run_on_the_host(operator: Operator, *args: object, **kwargs: object) -> object:
    """Each operator returns its work, and most return their first argument before that."""
    machine.collectives += 1
    has_tensors = private.count_of_results(operator) > 1
    with private.without_modes(), waiting(operator.overloadpacket.__name__.strip("_")):
        result = operator(*map_tensors(on_host, args), **kwargs)
        torch.distributed.Work.unbox(result[1] if has_tensors else result).wait()
    work = private.finished_work(args[0]).boxed()
    return (args[0], work) if has_tensors else work
