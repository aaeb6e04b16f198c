"""What NCCL, gloo and DDP take and refuse. The same scenarios run on the simulator and on CUDA."""

import contextlib
import os
import random

import pytest
import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from trainer_plugins.simulator import simulate

RANK = int(os.environ.get("RANK", 0))
HEADS = range(4)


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


class Heads(nn.ModuleList):
    def forward(self, x, heads):
        return {head: self[head](x) for head in heads}


def some(draw, items):
    return draw.sample(items, draw.randint(1, len(items)))


def gradients(seed, device, group):
    """Of each pass in a random run. Head 0 always learns, since DDP waits for a first gradient."""
    alike, own = random.Random(seed), random.Random(f"{seed} {RANK}")
    torch.manual_seed(seed)
    model = Heads(nn.Linear(1, 1, bias=False) for _ in HEADS).to(device)
    model[-1].requires_grad_(alike.random() < 0.7)
    ddp = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    for _ in range(6):
        if alike.random() < 0.5:
            head = model[alike.choice(HEADS[1:])]
            head.requires_grad_(not head.weight.requires_grad)
        with ddp.no_sync() if alike.random() < 0.3 else contextlib.nullcontext():
            outputs = ddp(torch.full((1,), RANK + 1.0, device=device), {0, *some(own, HEADS)})
            sum(outputs[head] for head in {0, *some(own, list(outputs))}).backward()
        yield [None if p.grad is None else p.grad.item() for p in model.parameters()]
        if ddp.require_forward_param_sync and alike.random() < 0.7:
            ddp.zero_grad()


def scenario_random_runs_with_unused_parameters_get_the_gradients_of_the_host(device):
    gloo = dist.new_group(backend="gloo")
    for seed in range(40):
        assert [*gradients(seed, device, None)] == [*gradients(seed, "cpu", gloo)], seed


def scenario_a_frozen_model_only_passes_gradients_on(device):
    ddp = DistributedDataParallel(nn.Linear(1, 1).to(device), find_unused_parameters=True)
    ddp.requires_grad_(False)
    for _ in range(2 + RANK):
        ddp(x := torch.ones(1, device=device, requires_grad=True)).backward()
        assert (x.grad.item(), ddp.module.weight.grad) == (ddp.module.weight.item(), None)


def scenario_a_static_graph_may_leave_out_the_same_parameters_in_each_step(device):
    model = Heads(nn.Linear(1, 1, bias=False) for _ in HEADS).to(device)
    ddp = DistributedDataParallel(model, static_graph=True)

    def step(*heads):
        ddp.zero_grad()
        sum(ddp(torch.full((1,), RANK + 1.0, device=device), heads).values()).backward()
        return [None if p.grad is None else p.grad.item() for p in model.parameters()]

    assert [step(0, 1) for _ in range(3)] == [[1.5, 1.5, None, None]] * 3
    with pytest.raises(RuntimeError, match="graph has changed"):
        step(0, 1, 2)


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
