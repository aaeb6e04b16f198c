"""`trainer-plugins run` steps aside in a plain loop too, and still repairs what changes late."""

import contextlib
import gc
import sys
import weakref

import pytest
import torch
from torch import nn

from trainer_plugins._core.options import ConfigFile, DevicePlacementConfig
from trainer_plugins._core.patching import Patches
from trainer_plugins._placement.repair.watching.mode import RepairMode
from trainer_plugins._run.protected import protect

WIDTH, LATE, STEPS = 4, 8, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(WIDTH, WIDTH), 1.0

    def forward(self, x):
        return x + self.inner(x).tanh() * self.scale


@contextlib.contextmanager
def protected():
    with Patches() as patches:
        protect(patches, ConfigFile(True, DevicePlacementConfig(), {}), simulate=False)
        yield


def train(device, late=lambda model, optimizer: None, blocks=4, foreach=False):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(blocks))).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), foreach=foreach), []
    for step in range(STEPS):
        if step == LATE:
            late(model, optimizer)
        loss = model(torch.ones(2, WIDTH, device=device)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_watched_calls_do_not_grow_with_the_model(device):
    def watched_calls(blocks):
        def count(frame, event, argument):
            if event == "call" and frame.f_code is RepairMode.__torch_function__.__code__:
                calls.append(None)

        calls, expected = [], train(device, blocks=blocks)
        with protected():
            losses = train(device, lambda *_: sys.setprofile(count), blocks)
            sys.setprofile(None)
        assert losses == expected
        return len(calls)

    assert 0 < watched_calls(16) == watched_calls(32) < 30


def host_attribute(model, optimizer):
    model[1].scale = torch.linspace(1, 2, WIDTH)


def host_state(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].cpu()


def step_hook(model, optimizer):
    def decay(*_):
        model[0].inner.bias.data.mul_(torch.linspace(0, 1, WIDTH))

    optimizer.register_step_post_hook(decay)


def hook_and_another_model(model, optimizer):
    model[1].register_forward_hook(lambda module, args, x: x * torch.linspace(1, 2, WIDTH))
    another = nn.Sequential(nn.Tanh())
    for _ in range(200):  # until it has been found
        another(model[0].inner.bias)


@pytest.mark.parametrize("late", [host_attribute, host_state, step_hook, hook_and_another_model])
def test_a_late_change_is_repaired(late, device, capsys):
    with pytest.raises(RuntimeError, match="device"):
        train(device, late)
    with protected():
        assert train(device, late) == pytest.approx(train("cpu", late), rel=1e-5)
    assert "device mismatch" in capsys.readouterr().err


def test_state_that_moves_late_comes_back_before_torch_groups_it(device):
    with pytest.raises(RuntimeError, match="device"):
        train(device, host_state, foreach=True)
    with protected():
        assert train(device, host_state, foreach=True) == pytest.approx(train("cpu"), rel=1e-5)


def test_a_trusted_model_can_be_compiled(device):
    def compile_it(model, optimizer):
        host_attribute(model, optimizer)
        model.compile(backend="eager")

    torch._dynamo.reset()
    with protected():
        actual = train(device, compile_it)
    assert actual == pytest.approx(train("cpu", host_attribute), rel=1e-5)


def test_a_deleted_model_is_freed_at_once(device):
    weights = []
    with protected(), contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        train(device, lambda model, _: weights.append(weakref.ref(model[0].inner.weight)))
        assert weights[0]() is None


def test_no_patch_outlives_the_run(device):
    def patched():
        return torch.optim.AdamW.step, torch.optim.SGD.step, nn.utils.clip_grad_norm_

    expected = train(device)  # torch itself wraps `step` at its first use
    before = patched()
    with protected():
        train(device)
    assert (patched(), train(device)) == (before, expected)
