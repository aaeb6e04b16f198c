"""Attention on DTensors, on two simulated ranks, against attention on one CPU."""

import itertools

import pytest
import scenarios
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer_plugins.simulator import SimulatorError, simulate

tensor = pytest.importorskip("torch.distributed.tensor")


def inputs(dtype=torch.float32, groups=4):
    torch.manual_seed(0)
    return [torch.randn(2, heads, 16, 8).to(dtype) for heads in (4, groups, groups)]


def by_heads(mesh, wholes):
    return [tensor.distribute_tensor(whole.cuda(), mesh, [tensor.Shard(1)]) for whole in wholes]


def output_and_gradients(operands, **options):
    operands = [operand.detach().requires_grad_() for operand in operands]
    output = functional.scaled_dot_product_attention(*operands, **options)
    output.square().sum().backward()
    return [output.detach(), *(operand.grad for operand in operands)]


def scenario_tensor_parallelism_keeps_the_heads_apart(mesh):
    kinds = (torch.float32, 4), (torch.bfloat16, 2)
    for (dtype, groups), is_causal in itertools.product(kinds, (True, False)):
        wholes = inputs(dtype, groups)
        options = {"is_causal": is_causal, "enable_gqa": True, "scale": 0.2}
        results = output_and_gradients(by_heads(mesh, wholes), **options)
        assert {result.placements for result in results} == {(tensor.Shard(1),)}
        gathered = [result.full_tensor().cpu() for result in results]
        torch.testing.assert_close(gathered, output_and_gradients(wholes, **options))


def scenario_context_parallelism_gives_the_whole_sequences_result(mesh):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    parts = [whole.cuda() for whole in inputs()]
    with context_parallel(mesh, buffers=parts, buffer_seq_dims=[2] * 3):
        assert parts[0].shape[2] == 8
        results = output_and_gradients(parts, is_causal=True)
        gathered = [each.cpu() for each in context_parallel_unshard(mesh, results, [2] * 4)]
    torch.testing.assert_close(gathered, output_and_gradients(inputs(), is_causal=True))


def scenario_the_allowed_kernels_decide_as_on_cuda(mesh):
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        output_and_gradients(by_heads(mesh, inputs()), is_causal=True)
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(RuntimeError, match=r"mixed torch\.Tensor"):
        output_and_gradients(by_heads(mesh, inputs()), is_causal=True)


def scenario_only_causal_dropout_is_refused(mesh):
    output_and_gradients(by_heads(mesh, inputs()), dropout_p=0.1)
    with pytest.raises(SimulatorError, match="attention dropout of 0"):
        output_and_gradients(by_heads(mesh, inputs()), dropout_p=0.1, is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_two_ranks(name):
    scenarios.assert_passes(__file__, name)


if __name__ == "__main__":
    with simulate(as_cuda=True) as own_device:
        torch.cuda.set_device(own_device)
        dist.init_process_group("nccl")
        scenarios.run_all(globals(), init_device_mesh("cuda", (2,)))
