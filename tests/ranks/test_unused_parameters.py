"""DDP with parameters that a step leaves unused. DDP on the host is the reference."""

import contextlib
import os
import random

import pytest
import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_plugins.simulator import simulate

RANK = int(os.environ.get("RANK", 0))
HEADS = range(4)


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


def scenario_random_runs_get_the_gradients_of_the_host(device):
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
