import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from kit import CPU
from trainer_plugins import losses
from trainer_plugins.simulator import counts

WEIGHT = {"token": lambda n: 1, "sample": lambda n: 1 / n, "square": lambda n: 1 / math.sqrt(n)}


def test_elementwise_loss_on_any_mix_of_devices(device):
    for first, second in itertools.product([CPU, device], repeat=2):
        logps = torch.full((2, 3), -1.0, device=first, requires_grad=True)
        weights = torch.full((2, 1), 2.0, device=second, requires_grad=True)
        result = losses.elementwise_loss(logps, weights)
        result.sum().backward()
        assert result.device == (CPU if first == second == CPU else device)
        assert (result.sum().item(), logps.grad.sum().item(), weights.grad.sum().item()) == (
            12,
            -12,
            6,
        )


@pytest.mark.parametrize("on_device", ["logps", "weights"])
def test_ragged_weights_cost_one_transfer(on_device, simulated_device):
    where = {name: simulated_device if name == on_device else CPU for name in ("logps", "weights")}
    logps = torch.full((3, 4), -1.0, device=where["logps"], requires_grad=True)
    weights = [torch.full((n,), 2.0, device=where["weights"]) for n in (4, 0, 2)]
    rows = losses.elementwise_loss(logps, weights)
    assert (counts.copies, counts.syncs) == (1, 0)
    assert [(row.device, row.tolist()) for row in rows] == [
        (simulated_device, [2] * n) for n in (4, 0, 2)
    ]
    torch.cat(rows).sum().backward()
    assert logps.grad.sum(1).tolist() == [-8, 0, -4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("chunk", [1, 30, 2**24])
def test_token_logps_equal_cross_entropy(dtype, chunk, device, monkeypatch):
    monkeypatch.setattr(losses._logps, "_CHUNK_ELEMENTS", chunk)
    torch.manual_seed(0)
    logits = torch.randn(2, 6, 7, dtype=dtype, device=device, requires_grad=True)
    labels, scale = torch.randint(7, (2, 5)), torch.randn(2, 5, device=device)
    labels[0, :2] = -100
    wide = logits[:, :-1].to(torch.promote_types(dtype, torch.float32))
    expected = -F.cross_entropy(wide.transpose(1, 2), labels.to(device), reduction="none")
    actual = losses.token_logps(logits[:, :-1], labels)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((x * scale).sum(), logits) for x in (actual, expected))
    )


def test_token_logps_keep_no_float32_copy_and_ignore_what_is_masked():
    logits, saved = torch.randn(4, 50, dtype=torch.bfloat16), []
    logits[0] = -torch.inf
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        logps = losses.token_logps(logits.requires_grad_(), torch.tensor([-100, 1, 2, 3]))
    logps.sum().backward()
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 4] == [logits.data_ptr()]
    assert logps[0] == 0
    assert not logits.grad[0].any()


@pytest.mark.parametrize("reduction", WEIGHT)
def test_packed_and_padded_weights_match_the_definition(reduction, device):
    draw = random.Random(reduction)
    for _ in range(25):
        samples = [
            draw.choices([-100, 4, 5], k=draw.randint(0, 5)) for _ in range(draw.randint(1, 4))
        ]
        shifted = [[*sample[1:], -100] if sample else [] for sample in samples]
        expected = [
            WEIGHT[reduction](len(sample) - sample.count(-100)) if label != -100 else 0
            for sample in shifted
            for label in sample
        ]
        bounds = torch.tensor([0, *itertools.accumulate(map(len, samples))], dtype=torch.int32)
        bounds = bounds.to(draw.choice([CPU, device]))
        row = torch.tensor(
            [list(itertools.chain(*samples))], dtype=torch.long, device=draw.choice([CPU, device])
        )
        labels = losses.shift_labels(row, bounds)
        weights = losses.token_weights(labels, bounds, reduction)
        assert labels.tolist() == [list(itertools.chain(*shifted))]
        assert (weights.dtype, weights.device) == (torch.float32, row.device)
        assert weights[0].tolist() == pytest.approx(expected)
        padded = losses.shift_labels(torch.tensor([s + [-100] * (5 - len(s)) for s in samples]))
        assert losses.token_weights(padded, None, reduction)[
            padded != -100
        ].tolist() == pytest.approx(list(filter(None, expected)))


def test_host_bounds_cost_no_sync_and_no_work_for_each_sample(simulated_device):
    def cost(samples):
        labels = torch.ones(64, dtype=torch.long, device=simulated_device)
        counts.reset()
        losses.token_weights(labels, torch.arange(0, 65, 64 // samples), "sample")
        return counts.syncs, counts.copies, counts.kernels

    assert cost(2) == cost(32)
    assert cost(2)[:2] == (0, 1)


def test_a_step_with_no_weight_has_zero_loss(device):
    weights = torch.zeros(3)
    assert (
        losses.normalize_loss(
            weights.to(device), losses.total_weight([weights, weights.to(device)])
        )
        == 0
    )


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (
            lambda: losses.elementwise_loss(torch.ones(2, 3), torch.ones(2, 4)),
            r"\[2, 3\].*\[2, 4\]",
        ),
        (lambda: losses.elementwise_loss(torch.ones(2, 2), torch.ones(2)), r"\[2, 2\].*\[2\]"),
        (lambda: losses.elementwise_loss(torch.ones(2, 3), [[1.0]]), r"\[2, 3\].*\[1, ...\]"),
        (lambda: losses.elementwise_loss(torch.ones(1, 3), [torch.ones(4)]), r"\[1, 3\].*\[4\]"),
        (
            lambda: losses.token_logps(torch.ones(2, 3, 5), torch.ones(2, 2)),
            r"\[2, 3, 5\].*\[2, 2\]",
        ),
        (lambda: losses.token_weights(torch.ones(2, 3), torch.tensor([0, 6])), r"\[2, 3\].*\[2\]"),
        (lambda: losses.token_weights(torch.ones(5), [0, 2, 4]), r"\[5\].*\[3\].*0 to 5"),
        (lambda: losses.shift_labels(torch.ones(5), [0, 6, 5]), r"\[5\].*\[3\].*rise"),
        (lambda: losses.normalize_loss(torch.ones(2), torch.ones(3)), r"\[2\].*\[3\]"),
    ],
)
def test_a_bad_shape_is_named_with_the_other(call, shapes):
    with pytest.raises(ValueError, match=shapes):
        call()
