"""No write is lost, and no alias goes stale."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import kit
from kit import CPU, repairing
from trainer_plugins import DeviceMismatchError

# Each gives a second handle on the memory of a module's weight.
ALIASES = {
    "state_dict": lambda layer: layer.state_dict()["weight"],
    "data": lambda layer: layer.weight.data,
    "view": lambda layer: layer.weight.detach()[1:],
    "transposed": lambda layer: layer.weight.T,
    "numpy": lambda layer: torch.from_numpy(layer.weight.detach().numpy()),
}


@pytest.mark.parametrize("alias", ALIASES)
def test_a_teacher_that_is_updated_through_an_alias_keeps_learning(alias, device):
    def run(device):
        torch.manual_seed(0)
        teacher, outputs = nn.Linear(3, 3).requires_grad_(False), []
        handle = ALIASES[alias](teacher)
        for _ in range(3):
            outputs.append(teacher(torch.ones(3, device=device)).sum().item())
            handle.lerp_(torch.ones(handle.shape, device=device), 0.5)
        return outputs

    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        run(device)
    with repairing(device):
        assert run(device) == pytest.approx(run(CPU), abs=1e-5)


class Counting(nn.Linear):
    def __init__(self, table):
        super().__init__(2, 2)
        self.register_buffer("counts", table)

    def forward(self, x):
        self.counts[0].add_(x)
        return super().forward(x)


def test_a_write_through_a_view_of_a_buffer_is_kept(device):
    layer = Counting(torch.zeros(2, 2))
    with repairing(device):
        layer(torch.ones(2, device=device))
    assert layer.counts.tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("is_base_held", [False, True])
def test_a_module_with_a_view_for_a_buffer_moves_only_if_nobody_holds_the_base(
    is_base_held, device
):
    layer, base = nn.Linear(2, 2).requires_grad_(False), torch.zeros(4)
    layer.register_buffer("part", base[:2])
    if not is_base_held:
        del base
    with repairing(device):
        layer(torch.ones(2, device=device))
    assert layer.weight.is_cpu == is_base_held


def test_a_teacher_from_a_checkpoint_file_moves(device, tmp_path):
    teacher = type(kit.llama()).from_pretrained(kit.save_checkpoint(tmp_path))
    with repairing(device), torch.no_grad():
        teacher(torch.ones(1, 2, dtype=torch.long, device=device))
    assert teacher.device == device


OUTPUTS = {
    "topk": lambda x, out: torch.topk(x, 2, out=out),
    "sort": lambda x, out: torch.sort(x, out=out),
    "max": lambda x, out: torch.max(x, 0, out=out),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("name", OUTPUTS)
def test_each_of_several_outputs_is_written_and_returned(name, device):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    expected = OUTPUTS[name](x, None)
    for places, size in itertools.product(itertools.product([CPU, device], repeat=3), [0, 2]):
        out = torch.zeros(size).to(places[1]), torch.zeros(size).long().to(places[2])
        with repairing(device):
            result = OUTPUTS[name](x.to(places[0]), out)
        assert (result.values is out[0], result.indices is out[1]) == (True, True)
        torch.testing.assert_close(out, tuple(expected), check_device=False)


STEPS = [
    lambda a, b: a.add_(b),
    lambda a, b: a.lerp_(b, 0.25),
    lambda a, b: a.clamp_(min=b.min()),
    lambda a, b: a.addcmul_(b.clone(), b.mean(), value=0.1),
    lambda a, b: torch.add(b, 1, out=a),
    lambda a, b: a.masked_fill_(b > 0, b.sum()),
    lambda a, b: a.__setitem__(b.argsort(), b.clone()),
    lambda a, b: torch._foreach_add_([a], [b.clone()]),
    lambda a, b: torch._foreach_mul_([a], b.mean()),
    lambda a, b: torch._foreach_add_([a], b.mean(), alpha=0.5),
]
VIEWS = [lambda t: t[0], lambda t: t[:, 1], lambda t: t.diagonal(), lambda t: t.data[2]]


@pytest.mark.parametrize("seed", range(8))
def test_any_program_of_writes_through_views_gives_the_cpus_values(seed, device):
    def run(devices):
        choose, _ = random.Random(seed), torch.manual_seed(seed)
        bases = [torch.randn(3, 3).to(place) for place in devices]
        views = [[view(base) for view in VIEWS] for base in bases]
        for _ in range(20):
            choose.choice(STEPS)(*map(choose.choice, choose.sample(views, 2)))
        return [base.cpu() for base in bases]

    last = torch.device(device.type, getattr(torch, device.type).device_count() - 1)
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        run([CPU, device, last])
    with repairing(device):
        actual = run([CPU, device, last])
    torch.testing.assert_close(actual, run([CPU] * 3), rtol=1e-3, atol=1e-4)


def test_an_array_is_read_only_for_as_long_as_its_tensor_could_miss_a_write(device):
    labels = torch.arange(3, device=device)
    with repairing(device):
        array, of_a_temporary, converted = labels.numpy(), (labels + 1).numpy(), np.array(labels)
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 7
    of_a_temporary[0] = converted[0] = 7
    del labels
    array[0] = 7
    assert [a.tolist() for a in (array, of_a_temporary, converted)] == [
        [7, 1, 2],
        [7, 2, 3],
        [7, 1, 2],
    ]


def test_a_tensor_assigned_to_grad_is_the_gradient(device):
    x, gradient = torch.ones(2, device=device, requires_grad=True), torch.ones(2)
    with repairing(device):
        x.grad = gradient
        gradient.mul_(2)
        x.sum().backward()
        with pytest.raises(DeviceMismatchError, match="would not be the tensor"):
            x.grad = (flat := torch.ones(4))[:2]
    assert (x.grad.tolist(), gradient.tolist(), flat.is_cpu) == ([3, 3], [3, 3], True)


def test_a_strict_error_is_also_of_the_devices_type(device):
    with repairing(device, strict=True), pytest.raises(TypeError) as caught:
        torch.ones(2, device=device).numpy()
    for error in (caught.value, copy.copy(caught.value), pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, DeviceMismatchError)
        assert isinstance(error, TypeError)
