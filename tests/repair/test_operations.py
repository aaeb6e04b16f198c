import itertools
import random
import re
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from operations import TABLE, outcome
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from kit import CPU, REFUSAL, repairing, skip_if_hollow
from trainer_plugins import DeviceMismatchError
from trainer_plugins.simulator import counts

NEED_A_REAL_GPU = {"sparse_mm": "sparse tensors", "solve": "cuSOLVER"}


@pytest.mark.parametrize("name", TABLE)
def test_any_placement_gives_the_cpu_outcome_and_is_repaired_only_if_refused(name, device):
    if name in NEED_A_REAL_GPU:
        skip_if_hollow(device, NEED_A_REAL_GPU[name])
    is_like_cuda = device.type in ("cuda", "sim")  # others may take more than we rely on
    count = getattr(torch, device.type).device_count() if is_like_cuda else 1
    devices = [CPU, *(torch.device(device.type, i) for i in range(count))]
    placements = list(itertools.product(devices[:3], repeat=len(TABLE[name][1])))
    for seed, placement in enumerate(
        random.Random(name).sample(placements, min(len(placements), 27))
    ):
        expected = outcome(name, [CPU] * len(placement), seed)
        try:
            outcome(name, placement, seed)
            is_refused = False
        except (RuntimeError, TypeError) as error:
            error_text = str(error)
            assert re.search(REFUSAL, error_text) or not is_like_cuda, placement
            is_refused = True
        with repairing(device) as report:
            actual = outcome(name, placement, seed)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, msg=str(placement))
        assert bool(report.findings) == is_refused or not is_like_cuda, placement


def test_a_finding_names_the_line_the_operands_and_the_edit(device):
    logps, weights = torch.ones(8, 5), torch.ones(8, 5, device=device)
    with repairing(device) as report:
        for _ in range(300):
            losses = -logps * weights
    (finding,) = report.findings
    assert losses.device == device
    assert (finding.kind, finding.file, finding.operation) == ("operation", __file__, "mul")
    assert str(finding).splitlines() == [
        f"tests/repair/test_operations.py:{finding.line} in {finding.function}: mul() got tensors "
        "on different devices (repaired 300 times)",
        "    losses = -logps * weights",
        f"    left   float32[8, 5]  {'cpu':{len(str(device))}}  moved to {device}",
        f"    right  float32[8, 5]  {device}",
        "  Fix: move the left operand: logps.to(weights.device)",
    ]


@pytest.mark.parametrize(
    ("operation", "edit"),
    [
        (lambda x, h: F.cross_entropy(x, x.long()[0], weight=h), "h.to(x.device)"),
        (lambda x, h: F.linear(x, x, h), "h.to(x.device)"),
        (lambda x, h: torch.cat([x[0], h + 1]), "(h + 1).to(x.device)"),
        (lambda x, h: x.masked_fill(h.bool(), 0), "h.bool().to(x.device)"),
        (lambda x, h: h[x.long()], "h.to(x.device)"),
        (lambda x, h: F.dropout(x) * h, "h.to(x.device)"),
        (lambda x, h: h.add_(x[0]), "move `other`: x[0].to(h.device)"),
        (lambda x, h: x.numpy(), "x.cpu()"),
        (lambda x, h: np.unique(x), "x.cpu()"),
        (lambda x, h: nn.MSELoss()(x[0], h.view(-1)), "h.view(-1).to(x.device)"),
        (
            lambda x, h: nn.MSELoss()(x[0], h + 1),
            "(h + 1).to(x.device)",
        ),
    ],
)
def test_the_fix_uses_the_names_on_the_line(operation, edit, device):
    with repairing(device) as report:
        operation(torch.ones(3, 3, device=device), torch.ones(3))
    assert report.findings[0].fix.endswith(edit)


def test_naming_a_tensor_runs_none_of_the_users_code(device):
    class Holder:
        reads, batch = 0, {"labels": torch.ones(2)}

        @property
        def logits(self):
            self.reads += 1
            return torch.ones(2, device=device)

    holder, criterion = Holder(), nn.MSELoss()
    with repairing(device) as report:
        criterion(holder.logits, holder.batch["labels"])
    assert holder.reads == 1
    assert report.findings[0].fix.endswith('holder.batch["labels"].to(device)')


def test_two_mismatches_on_one_line_are_one_finding_with_both_fixes(device):
    x, scale, shift = torch.ones(2, device=device), torch.ones(2), torch.ones(2)
    with repairing(device) as report:
        assert (x * scale + shift).tolist() == [2, 2]
    (finding,) = report.findings
    assert finding.count == 2
    assert "scale.to(" in finding.fix
    assert "shift.to(" in finding.fix


def test_strict_raises_the_same_explanation(device):
    with (
        repairing(device, strict=True),
        pytest.raises(DeviceMismatchError, match=r"(?s)mul.*Fix: "),
    ):
        torch.ones(2) * torch.ones(2, device=device)


def test_other_errors_pass_through_unchanged(device):
    with repairing(device), pytest.raises(RuntimeError, match="must match the size") as caught:
        torch.ones(3) * torch.ones(2, device=device)
    assert type(caught.value) is RuntimeError


def test_a_large_copy_is_refused(device):
    large = torch.ones(2**19)
    with (
        repairing(device, max_copy_mib=1) as report,
        pytest.raises(DeviceMismatchError, match="2.0 MiB"),
    ):
        large * large.to(device)
    assert not report.findings[0].repaired


def test_indices_travel_to_a_large_table_and_to_a_bare_embedding(simulated_device):
    table, embedding = torch.randn(2**16, 8), nn.Embedding(5, 2)
    ids = torch.tensor([1, 4], device=simulated_device)
    with repairing(simulated_device, max_copy_mib=1):
        rows, vectors = table[ids], embedding(ids)
    vectors.sum().backward()
    assert rows.device == vectors.device == simulated_device
    assert torch.equal(rows.cpu(), table[[1, 4]])
    assert embedding.weight.grad.is_cpu
    assert embedding.weight.grad.sum(1).tolist() == [0, 2, 0, 0, 2]


def test_no_copy_of_an_operand_is_kept(device):
    weights, x = torch.ones(2), torch.ones(2, device=device)
    with repairing(device):
        results = []
        for value in (2, 3):
            weights.numpy()[:] = value
            results.append((x * weights).sum().item())
    assert results == [4, 6]


def test_parameters_stay_and_activations_move(device, second_device):
    layer = nn.Linear(2, 2).to(second_device)
    with repairing(device):
        assert layer(torch.ones(2, device=device)).device == second_device
        assert (torch.ones(2, device=second_device) + torch.ones(2, device=device)).device == device
    assert layer.weight.device == second_device


def test_what_needs_the_host_gets_a_host_copy(device):
    x, lengths = torch.randn(2, 3, 4, device=device), torch.tensor([3, 2], device=device)
    rnn = nn.GRU(4, 2).to(device)
    with pytest.raises(RuntimeError, match=REFUSAL):
        pack_padded_sequence(x, lengths, batch_first=True)
    expected = rnn(pack_padded_sequence(x, lengths.cpu(), batch_first=True))[0].data
    with repairing(device) as report:
        packed = rnn(pack_padded_sequence(x, lengths, batch_first=True))[0]
        assert pad_packed_sequence(packed)[1].tolist() == np.asarray(lengths).tolist()
    assert torch.equal(packed.data, expected)
    assert [(f.kind, f.operation) for f in report.findings] == [
        ("host", "pack_padded_sequence"),
        ("host", "np.asarray"),
    ]


def test_pinning_is_repaired_where_a_backend_has_replaced_it(device):
    def pin_memory(tensor):
        assert tensor.is_cpu, "cannot pin"
        return tensor

    x = torch.ones(2, device=device)
    with mock.patch.object(torch.Tensor, "pin_memory", pin_memory), repairing(device) as report:
        assert x.pin_memory() is x
        assert torch.ones(2).pin_memory().is_cpu
    assert report.repairs == 1


def test_ctc_lengths_may_stay_on_the_host(device):
    skip_if_hollow(device, "CTC")
    logps = torch.randn(5, 1, 3, device=device).log_softmax(-1)
    with repairing(device) as report:
        F.ctc_loss(
            logps, torch.tensor([[1, 2]], device=device), torch.tensor([5]), torch.tensor([2])
        )
    assert not report.findings


@pytest.mark.parametrize(
    "draw",
    [
        lambda device, generator: torch.randn(2, device=device, generator=generator),
        lambda device, generator: torch.ones(2, device=device).multinomial(1, generator=generator),
    ],
)
def test_a_generator_is_explained_and_never_swapped(draw, device):
    with repairing(device) as report:
        draw(device, torch.Generator(device))
        draw(CPU, torch.Generator())
        assert not report.findings
        with pytest.raises(DeviceMismatchError, match="other numbers"):
            draw(device, torch.Generator())


def test_dropout_is_drawn_once(simulated_device):
    attention, x, mask = (
        nn.MultiheadAttention(4, 2, dropout=0.5),
        torch.randn(3, 4),
        torch.randn(3, 3),
    )
    torch.manual_seed(0)
    expected = attention(x, x, x, attn_mask=mask)[0]
    attention, x = attention.to(simulated_device), x.to(simulated_device)
    torch.manual_seed(0)
    with repairing(simulated_device):
        torch.testing.assert_close(attention(x, x, x, attn_mask=mask)[0].cpu(), expected)


@torch.library.custom_op("tests::mixed", mutates_args=())
def mixed(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    assert lengths.is_cpu
    return values * lengths.sum()


def test_custom_operators_are_left_alone(simulated_device):
    values = torch.ones(2, device=simulated_device)
    counts.reset()
    with repairing(simulated_device) as report:
        mixed(values, torch.ones(2))
    assert not report.findings
    assert counts.copies == 0


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_is_repaired_alike(use_reentrant, device):
    x, scale = torch.ones(2, device=device, requires_grad=True), torch.tensor([2.0, 3.0])
    with repairing(device) as report:
        checkpoint(lambda x: (x * scale).square(), x, use_reentrant=use_reentrant).sum().backward()
    assert x.grad.tolist() == [8, 18]
    assert report.repairs == 2


def assign_gradient(x, y, gradient):
    x.grad = gradient * 2


@pytest.mark.parametrize(
    "give",
    [
        lambda x, y, gradient: y.backward(gradient),
        lambda x, y, gradient: torch.autograd.backward([y], [gradient]),
        lambda x, y, gradient: setattr(x, "grad", torch.autograd.grad(y, x, gradient)[0]),
        assign_gradient,
    ],
)
def test_a_host_gradient_goes_to_its_tensor(give, device):
    x = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="device"):
        give(x, x * 2, torch.ones(2))
    with repairing(device) as report:
        give(x, x * 2, torch.ones(2))
    assert (x.grad.tolist(), report.repairs) == ([2, 2], 1)


def test_backward_hooks_are_repaired(device):
    x, scale = torch.ones(2, device=device, requires_grad=True), torch.tensor([2.0, 3.0])
    with repairing(device):
        x.register_hook(lambda gradient: gradient * scale)
        x.sum().backward()
    assert x.grad.tolist() == [2, 3]


def test_other_modes_keep_their_place(device):
    with repairing(device) as report, torch.device("meta"):
        assert nn.Linear(2, 2).weight.is_meta
    assert not report.findings


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return None, None, gradient * ctx.saved_tensors[0]


def test_a_host_parameter_in_a_users_function_gets_its_gradient(device):
    x, weight = torch.arange(3.0, device=device), nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match=REFUSAL):
        Scale.apply(x, 2, weight)
    with repairing(device):
        Scale.apply(x, 2, weight).sum().backward()
    assert (weight.grad.is_cpu, weight.grad.tolist()) == (True, [0, 1, 2])


@torch.library.custom_op("tests::picky", mutates_args=())
def picky(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    if weights.is_cpu:
        raise ValueError("weights must be a CUDA tensor")
    raise ValueError("weights must be positive")


def test_a_custom_operators_refusal_is_explained_and_its_other_errors_pass(simulated_device):
    values = torch.ones(2, device=simulated_device)
    with pytest.raises(ValueError, match="tests.picky") as caught, repairing(simulated_device):
        picky(values, torch.ones(2))
    assert isinstance(caught.value, DeviceMismatchError)
    assert "picky(values, torch.ones(2))" in str(caught.value)
    with pytest.raises(ValueError, match="^weights must be positive"), repairing(simulated_device):
        picky(values, values)


def test_the_cost_of_a_list_of_host_tensors_is_linear(simulated_device):
    def calls(count):
        parts = [torch.ones(2, device=simulated_device), *map(torch.clone, torch.ones(count, 2))]
        with repairing(simulated_device):
            start = time.process_time()
            assert torch.stack(parts).shape == (count + 1, 2)
            return time.process_time() - start

    assert calls(8000) < 25 * max(calls(800), 0.02)


def test_a_device_with_no_record_gets_its_scalars_moved_and_no_finding(
    simulated_device, monkeypatch
):
    monkeypatch.setattr("trainer_plugins._placement.repair.recorded.knows", lambda kind: False)
    x, scale = torch.ones(3).to(simulated_device), torch.tensor(2.0, requires_grad=True)
    with repairing(simulated_device, strict=True) as report:
        counts.reset()
        product = x * scale
        assert counts.host_to_device == 1
    product.sum().backward()
    assert (product.tolist(), scale.grad.item(), report.findings) == ([2, 2, 2], 3, [])
