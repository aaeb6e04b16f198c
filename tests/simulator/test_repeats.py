"""At full size, a repeated answer leaves the same traces as a call that runs."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F

from trainer_plugins._core.cards import find_card
from trainer_plugins._core.patching import Patches
from trainer_plugins.simulator import counts, simulate
from trainer_plugins.simulator._interface import track_memory
from trainer_plugins.simulator._state import machine

CALLS = [
    lambda x, w: x * 2,
    lambda x, w: x * torch.tensor(2.0, dtype=torch.float64),
    lambda x, w: x + x.sum(-1, keepdim=True),
    lambda x, w: x.transpose(0, 1).exp().transpose(0, 1),
    lambda x, w: x.transpose(0, 1).softmax(-1).transpose(0, 1),
    lambda x, w: x.bfloat16().float(),
    lambda x, w: x.to("cuda:1").to("cuda:0"),
    lambda x, w: x.clone().add_(1),
    lambda x, w: x @ w.T @ w,
    lambda x, w: x + torch.zeros(x.shape, device="cuda"),
    lambda x, w: torch.cat(x.chunk(2, -1), -1),
    lambda x, w: x.masked_fill(x > 0, 0),
    lambda x, w: x.index_select(0, torch.arange(4, device="cuda")),
    lambda x, w: F.dropout(x, 0.1),
    lambda x, w: F.layer_norm(x, x.shape[-1:]),
    lambda x, w: x * x.mean().item(),
]


def traces(program, *, repeats):
    with Patches() as patches:
        tracker = track_memory(patches, find_card("t4"), full_size=True)
        answers = machine.kernel_cache
        patches.set(machine, "kernel_cache", answers if repeats else None)
        patches.set(machine, "elements", 0)
        with simulate(devices=2, as_cuda=True):
            counts.reset()
            result = program()
            gpus = [(gpu.events, gpu.sizes, gpu.uses) for gpu in map(tracker.gpu, (0, 1))]
            gpus = [[list(part) for part in gpu] for gpu in gpus]
            assert bool(answers) == repeats
            return result, gpus, dataclasses.astuple(counts), machine.elements


@pytest.mark.parametrize("seed", range(5))
def test_repeats_change_no_layout_allocation_or_count(seed):
    def program():
        w = torch.ones(16, 512, device="cuda", requires_grad=True)
        x, layouts = torch.ones(4, 128, 512, device="cuda") @ w.T @ w, []
        for call in random.Random(seed).choices(CALLS, k=20) * 3:
            x = call(x, w)
            layouts.append((x.shape, x.stride(), x.dtype, x.device))
        x.sum().backward()
        return layouts

    assert traces(program, repeats=True) == traces(program, repeats=False)


def test_a_solver_fails_on_a_true_matrix_alone_and_a_blank_has_a_truth():
    def program():
        blank = torch.randn(512, 512, device="cuda")
        with pytest.raises(torch.linalg.LinAlgError):
            torch.linalg.inv(torch.zeros(2, 2, device="cuda"))
        results = torch.linalg.cholesky(blank * 2), torch.linalg.inv(blank[:2, :2] * 0)
        return [result.shape for result in (*results, torch.logical_not(blank))]

    assert traces(program, repeats=True)[0] == [(512, 512), (2, 2), (512, 512)]


def test_each_call_has_its_indices_and_devices_checked():
    def program():
        table = torch.ones(256, 512, device="cuda")
        table.index_select(0, torch.arange(256, device="cuda")), table + table
        with pytest.raises(IndexError):
            table.index_select(0, torch.arange(1, 257, device="cuda"))
        with pytest.raises(RuntimeError, match="same device"):
            table + table.to("cuda:1")

    traces(program, repeats=True)
