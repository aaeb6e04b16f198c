"""Attention behaves as the kernel that CUDA chooses. Hollow CUDA holds the simulator to these."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from attention_calls import is_taken, random_call
from torch import nn
from torch.nn.attention import sdpa_kernel

import kit
from trainer_plugins._core.cards import ANY_CARD
from trainer_plugins.simulator._attention_choice import (
    CUDNN,
    EFFICIENT,
    FLASH,
    FUSES_MORE,
    MATH,
    choose_kernel,
    empty_output,
    require_a_kernel,
)

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
HALF, SEEDS = torch.bfloat16, range(300)


@pytest.fixture
def device(device):
    """With the kernels that every card from Ampere on has."""
    with kit.with_cudas_host_code_alone(device), sdpa_kernel([FLASH, EFFICIENT, MATH]):
        yield device


def ones(device, *shape, dtype=torch.float32):
    return torch.ones(shape, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.gpu
def test_the_choice_is_cudas_own():
    card = ANY_CARD._replace(capability=torch.cuda.get_device_capability())
    for seed in SEEDS:
        call, allowed = random_call(seed, "cuda")
        # cuDNN's test of a mask raises for one of a single dimension.
        if call.query.dim() < 4 or (call.attn_mask is not None and call.attn_mask.dim() == 1):
            continue
        with kit.with_cudas_host_code_alone(call.query.device), sdpa_kernel(allowed):
            if (kernel := choose_kernel(call, card)) is None:
                with pytest.raises(RuntimeError, match="No available kernel|same num_heads"):
                    F.scaled_dot_product_attention(**call._asdict())
            else:
                chosen = torch._fused_sdp_choice(**call._asdict())
                assert chosen == kernel.value, seed


@pytest.mark.gpu
def test_each_call_ends_as_its_kernel_is_known_to():
    """The simulator takes the error, the layout and the second derivative from these functions."""
    card, seen = ANY_CARD._replace(capability=torch.cuda.get_device_capability()), set()

    def order_of(output):
        return sorted((dim for dim in range(4) if output.shape[dim] > 1), key=output.stride)

    def expected(call):
        kernel = require_a_kernel(call, card)
        if kernel is MATH:
            return order_of(empty_output(call, kernel).contiguous()), call.query.requires_grad
        return order_of(empty_output(call, kernel)), False

    def found(call):
        output, has_a_second_derivative = F.scaled_dot_product_attention(**call._asdict()), False
        with contextlib.suppress(RuntimeError):
            (first,) = torch.autograd.grad(output.square().sum(), call.query, create_graph=True)
            first.square().sum().backward()
            has_a_second_derivative = True
        return order_of(output), has_a_second_derivative

    def outcome(function, call):
        try:
            return function(call)
        except RuntimeError:
            return None

    for seed in SEEDS:
        call, allowed = random_call(seed, "cuda")
        allowed = [kernel for kernel in allowed if kernel is not CUDNN]
        if call.query.dim() == 4:
            with kit.with_cudas_host_code_alone(call.query.device), sdpa_kernel(allowed):
                result = outcome(found, call)
                assert result == outcome(expected, call), seed
            seen.add(result and result[1])
    assert seen == {None, False, True}


def test_every_kernel_gives_the_formulas_values(simulated_device):
    def run(seed, device):
        call, _ = random_call(seed, device)
        for number, tensor in enumerate(call.inputs):
            values = torch.arange(tensor.numel()).add(number).sin().view(tensor.shape)
            tensor.detach().copy_(values)
        output = F.scaled_dot_product_attention(**call._replace(dropout_p=0)._asdict())
        if output.requires_grad:
            output.square().sum().backward()
        return output, call.query.grad

    taken = [seed for seed in SEEDS if is_taken(*random_call(seed, simulated_device))]
    assert len(taken) > len(SEEDS) / 2
    for seed in taken:
        with sdpa_kernel(MATH):
            expected = run(seed, "cpu")
        ours = run(seed, simulated_device)
        torch.testing.assert_close(ours, expected, check_device=False, atol=0.1, rtol=0.05)


@pytest.mark.parametrize(
    ("kernel", "dtype", "width", "mask", "words"),
    [
        (FLASH, HALF, 64, torch.bool, "No available kernel"),
        (FLASH, torch.float32, 64, None, "No available kernel"),
        (FLASH, HALF, 512, None, "No available kernel"),
        (EFFICIENT, torch.float64, 64, None, "No available kernel"),
        (EFFICIENT, HALF, 20, None, "No available kernel"),
        (EFFICIENT, HALF, 64, torch.float16, "attn_mask dtype"),
        (MATH, torch.float32, 64, torch.long, "attn_mask dtype"),
        ([FLASH, EFFICIENT, MATH], HALF, 64, torch.float32, "invalid dtype for bias"),
    ],
)
def test_what_no_allowed_kernel_takes_is_refused(kernel, dtype, width, mask, words, device):
    query = ones(device, 2, 2, 16, width, dtype=dtype)
    mask = mask and torch.ones(16, 16, dtype=mask, device=device)
    with sdpa_kernel(kernel), pytest.raises(RuntimeError, match=words):
        F.scaled_dot_product_attention(query, query, query, mask)


@pytest.mark.parametrize(("kernel", "mask"), [(FLASH, None), (EFFICIENT, torch.bool)])
def test_a_forced_kernel_takes_what_it_can(kernel, mask, simulated_device):
    query = ones(simulated_device, 2, 2, 16, 64, dtype=HALF)
    mask = mask and torch.ones(16, 16, dtype=mask, device=simulated_device)
    with sdpa_kernel(kernel):
        assert F.scaled_dot_product_attention(query, query, query, mask).equal(query)


def test_a_mask_of_one_column_is_refused_and_one_of_one_dimension_is_not(device):
    query = ones(device, 2, 2, 16, 8)
    F.scaled_dot_product_attention(query, query, query, ones(device, 16).detach())
    with pytest.raises(RuntimeError, match="last dimension must be contiguous"):
        F.scaled_dot_product_attention(query, query, query, ones(device, 16, 1).detach())


def test_a_batch_of_pixels_is_too_large_for_dropout(device):
    query = ones(device, 2**16, 1, 2, 4)
    with pytest.raises(RuntimeError, match="batch size exceeds"):
        F.scaled_dot_product_attention(query, query, query, dropout_p=0.1)


def penalise_the_gradient(layer, steps):
    (slope,) = torch.autograd.grad(layer(steps).square().sum(), steps, create_graph=True)
    slope.square().sum().backward()


def test_a_gradient_penalty_that_the_cpu_takes_needs_the_plain_formula(device):
    layer = nn.TransformerEncoderLayer(16, 2, 16)
    penalise_the_gradient(layer, ones("cpu", 4, 2, 16))
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        penalise_the_gradient(layer.to(device), ones(device, 4, 2, 16))
    with sdpa_kernel(MATH):
        penalise_the_gradient(layer, ones(device, 4, 2, 16))


@pytest.mark.parametrize(("dtype", "width"), [(torch.float64, 8), (torch.float32, 5)])
def test_inputs_that_only_the_cpu_fuses_have_a_second_derivative(dtype, width, device):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    with pytest.raises(RuntimeError, match="is not implemented"):
        penalise_the_gradient(attend, ones("cpu", 2, 2, 4, width, dtype=dtype))
    penalise_the_gradient(attend, ones(device, 2, 2, 4, width, dtype=dtype))


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize(
    ("shape", "order", "dtype", "strides"),
    [
        ((2, 3, 4, 8), (0, 1, 2, 3), torch.float32, (96, 8, 24, 1)),
        ((2, 3, 4, 8), (0, 1, 2, 3), HALF, (96, 32, 8, 1)),
        ((2, 4, 3, 8), (0, 2, 1, 3), HALF, (96, 8, 24, 1)),
        ((2, 4, 3, 8), (0, 2, 1, 3), torch.float64, (96, 32, 8, 1)),
        ((3, 4, 8), (0, 1, 2), torch.float32, (8, 24, 1) if FUSES_MORE else (32, 8, 1)),
    ],
)
def test_the_output_has_its_kernels_layout(shape, order, dtype, strides, dropout, device):
    query = ones(device, *shape, dtype=dtype).permute(order)
    found = F.scaled_dot_product_attention(query, query, query, dropout_p=dropout).stride()
    assert found == strides


def test_gradients_by_sample_are_the_cpus(simulated_device):
    def slopes(device):
        samples = torch.arange(192.0).sin().view(3, 1, 2, 4, 8).to(device)
        slope = torch.func.grad(lambda x: F.scaled_dot_product_attention(x, x, x).square().sum())
        return torch.vmap(slope)(samples).cpu()

    torch.testing.assert_close(slopes(simulated_device), slopes("cpu"))


def test_a_fused_kernel_keeps_its_output(device):
    query = ones(device, 2, 2, 4, 8)
    output = F.scaled_dot_product_attention(query, query, query, dropout_p=0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.mul_(2).sum().backward()
