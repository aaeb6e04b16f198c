"""What NCCL and gloo take and refuse. The same scenarios run on the simulator and on CUDA."""

import contextlib
import os

import pytest
import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from trainer_plugins.simulator import simulate

RANK = int(os.environ.get("RANK", 0))


def gradient_after(steps, ddp, device):
    for _ in range(steps):
        ddp.zero_grad()
        ddp(torch.full((1,), RANK + 1.0, device=device)).sum().backward()
    return ddp.module.weight.grad.item()


def scenario_nccl_gathers_by_counts_of_elements(device):
    parts = [torch.empty(1, device=device) for _ in range(2)]
    dist.all_gather(parts, torch.full((1, 2), RANK + 1.0, device=device)[:, 0])
    assert [part.tolist() for part in parts] == [[1], [2]]
    dist.all_gather(parts, torch.tensor(RANK + 1.0, device=device))
    assert [part.tolist() for part in parts] == [[1], [2]]
    parts = [torch.empty(size, device=device) for size in (1, 2)]
    dist.all_gather(parts, torch.full((RANK + 1,), RANK + 1.0, device=device))
    assert [part.tolist() for part in parts] == [[1], [2, 2]]


def scenario_nccl_has_no_int16_and_no_bitwise_reduction(device):
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.all_reduce(torch.ones(1, device=device).short())
    with pytest.raises(ValueError, match="BOR with NCCL"):
        dist.all_reduce(torch.ones(1, device=device).int(), dist.ReduceOp.BOR)


def scenario_nccl_averages_integers(device):
    dist.all_reduce(mean := torch.tensor([RANK + 3], device=device), dist.ReduceOp.AVG)
    assert mean.item() == 3


def scenario_gloo_takes_two_ranks_on_one_gpu(device):
    gloo, shared = dist.new_group(backend="gloo"), torch.device("cuda", 0)
    ddp = DistributedDataParallel(nn.Linear(1, 1).to(shared), process_group=gloo)
    assert gradient_after(2, ddp, shared) == 1.5
    dist.all_reduce(total := torch.ones(1, device=shared), group=gloo)
    assert total.item() == 2


def scenario_ddp_takes_a_hook_for_bfloat16(device):
    ddp = DistributedDataParallel(nn.Linear(1, 1).to(device))
    ddp.register_comm_hook(None, bf16_compress_hook)
    assert gradient_after(1, ddp, device) == 1.5


def scenario_ddp_joins_while_it_looks_for_unused_parameters(device):
    ddp = DistributedDataParallel(nn.Linear(1, 1).to(device), find_unused_parameters=True)
    with ddp.join():
        assert gradient_after(2 + RANK, ddp, device) == (1 if RANK else 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_on_the_simulator(name):
    scenarios.assert_passes(__file__, name, IS_SIMULATED="1")


@scenarios.each_on_two_gpus(globals())
def test_on_cuda(name):
    scenarios.assert_passes(__file__, name, CUDA_VISIBLE_DEVICES="0,1")


if __name__ == "__main__":
    with simulate(as_cuda=True) if "IS_SIMULATED" in os.environ else contextlib.nullcontext():
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl")
        scenarios.run_all(globals(), torch.device("cuda", RANK))
