import functools

import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from torch import nn

import kit
from trainer_plugins import DeviceMismatchError, DevicePlacementCallback
from trainer_plugins.simulator import counts


def distil(trainer, model, inputs):
    with torch.inference_mode():
        target = trainer.teacher(input_ids=inputs["input_ids"]).logits
    return (model(input_ids=inputs["input_ids"]).logits - target.clone()).square().mean()


def test_a_forgotten_teacher_moves_once_and_outside_inference_mode(device):
    teachers = []

    def build(device, callbacks):
        trainer = kit.trainer(device, cls=kit.with_loss(distil), callbacks=callbacks)
        trainer.teacher = kit.llama(seed=1)
        teachers.append(trainer.teacher)
        return trainer

    (finding,) = kit.assert_repaired(build, device)
    assert (finding.kind, finding.count, finding.function) == ("module", 1, "distil")
    assert (finding.edits, "where it is created" in finding.fix) == ([], True)
    assert all(p.device == device and not p.is_inference() for p in teachers[-1].parameters())


def test_running_statistics_move_with_their_module(device):
    norm, expected, x = nn.BatchNorm1d(2), nn.BatchNorm1d(2), torch.randn(4, 2)
    expected(x)
    with kit.repairing(device):
        norm(x.to(device))
    torch.testing.assert_close(norm.state_dict(), expected.to(device).state_dict())


def test_a_recurrent_module_moves(device):
    lstm, x = nn.LSTM(2, 3), torch.randn(4, 2)
    expected = lstm(x)[0].detach()
    with kit.repairing(device):
        torch.testing.assert_close(lstm(x.to(device))[0].cpu(), expected, rtol=1e-3, atol=1e-3)


class HostScorer(nn.Linear):
    def forward(self, x):
        return super().forward(x.cpu()).to(x.device)


def test_a_module_that_fetches_its_inputs_stays(device):
    scorer = HostScorer(2, 2)
    with kit.repairing(device) as report:
        scorer(torch.ones(2, device=device))
    assert scorer.weight.is_cpu
    assert not report.findings


def test_a_module_that_autograd_holds_stays_and_gets_its_gradients(device):
    layer = nn.Linear(2, 1)
    with kit.repairing(device):
        (layer(torch.ones(2)) + layer(torch.ones(2, device=device))).backward()
    assert layer.weight.grad.is_cpu
    assert layer.weight.grad.tolist() == [[2, 2]]


def test_a_trained_host_head_stays_in_training_and_in_evaluation(device):
    def run(device):
        torch.manual_seed(0)
        layer = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(layer.parameters())
        for place in (kit.CPU, device):
            layer(torch.ones(2, device=place)).backward()
            optimizer.step()
        with torch.no_grad():
            return layer(torch.ones(2, device=device)).item(), layer.weight.is_cpu

    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        run(device)
    with kit.repairing(device):
        assert run(device) == pytest.approx(run(kit.CPU))


def test_a_model_that_left_the_device_during_training_is_explained(device):
    layer = nn.Linear(2, 1).to(device)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2, device=device)).backward()
    optimizer.step()
    layer.cpu()
    with (
        kit.repairing(device),
        pytest.raises(DeviceMismatchError, match=r"(?s)which it has left.*deepcopy"),
    ):
        layer(torch.ones(2, device=device))


def test_class_weights_stay_the_users_and_later_writes_count(device):
    weights = torch.ones(2)
    criterion = nn.CrossEntropyLoss(weights, reduction="sum")
    logits, labels = torch.zeros(1, 2, device=device), torch.tensor([0], device=device)
    with kit.repairing(device) as report:
        before = criterion(logits, labels).item()
        weights.numpy()[0] = 3
        assert criterion(logits, labels).item() == pytest.approx(3 * before)
    assert weights.is_cpu
    assert report.findings[0].fix.endswith('reduction="sum").to(device)')


def test_a_module_of_buffers_too_large_to_copy_each_time_moves(device):
    norm = nn.BatchNorm1d(2**18, affine=False)
    with kit.repairing(device, max_copy_mib=1):
        norm(torch.ones(2, 2**18, device=device))
    assert norm.running_mean.device == device


def test_weights_lent_to_a_module_stay_and_get_their_gradients(device):
    weight, layer = torch.ones(1, 2, requires_grad=True), nn.Linear(2, 1, bias=False).to(device)
    fast = weight * 2
    with kit.repairing(device):
        torch.func.functional_call(layer, {"weight": fast}, torch.ones(2, device=device)).backward()
    assert fast.is_cpu
    assert weight.grad.tolist() == [[2, 2]]


def test_a_device_map_prevents_the_move(device):
    model = dispatch_model(kit.llama(), {"": "cpu"})
    with kit.repairing(device), pytest.raises(DeviceMismatchError, match="device_map"):
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=device))


def test_too_little_memory_prevents_the_move(device, monkeypatch):
    monkeypatch.setattr(getattr(torch, device.type), "mem_get_info", lambda device: (-(2**40), 0))
    with kit.repairing(device), pytest.raises(DeviceMismatchError, match="are free"):
        nn.Linear(2, 1)(torch.ones(2, device=device))


@pytest.mark.parametrize(
    "offload",
    [
        lambda model, device: cpu_offload(model, device),
        lambda model, device: dispatch_model(model, {"model": 0, "lm_head": "cpu"}),
    ],
)
def test_an_offloaded_teacher_keeps_its_layout(offload, simulated_device):
    def run(callbacks):
        trainer = kit.trainer(simulated_device, cls=kit.with_loss(distil), callbacks=callbacks)
        trainer.teacher = offload(kit.llama(seed=1), simulated_device)
        counts.reset()
        return kit.trained(trainer), counts.copies, [p.device for p in trainer.teacher.parameters()]

    callback = DevicePlacementCallback()
    assert run([callback]) == run([])
    assert not callback.report.findings


def test_a_split_model_stays_split_and_its_loss_comes_home(device, second_device):
    def loss(trainer, model, inputs):
        return model.lm_head(model.model(input_ids=inputs["input_ids"])[0]).square().mean()

    models = []

    def build(device, callbacks):
        models.append(kit.llama())
        if device != kit.CPU:
            dispatch_model(models[-1], {"model": 0, "lm_head": 1})
        return kit.trainer(device, cls=kit.with_loss(loss), model=models[-1], callbacks=callbacks)

    (finding,) = kit.assert_repaired(build, device, fails_with="original device")
    assert finding.kind == "loss"
    assert models[-1].lm_head.weight.device == second_device


@pytest.mark.parametrize("is_split", [True, False])
def test_a_librarys_mismatch_between_gpus_names_the_device_map(is_split, device, second_device):
    losses = pytest.importorskip("transformers.loss.loss_utils")
    model = kit.llama()
    dispatch_model(model, {"model": 0, "lm_head": int(is_split)})
    operands = torch.ones(2, 3, device=second_device), torch.ones(2, device=device).long()
    compute = functools.partial(losses.fixed_cross_entropy, *operands)  # This call has no edit.
    with kit.repairing(device) as report:
        compute()
    assert ["device_map" in finding.fix for finding in report.findings] == [is_split]
