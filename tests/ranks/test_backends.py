"""What NCCL, gloo and DDP take and refuse. The same scenarios run on the simulator and on CUDA."""

import contextlib
import datetime
import os
import random

import pytest
import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kit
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
    kind, words = TypeError, "not supported for NCCL"
    if "IS_SIMULATED" not in os.environ and torch.__version__ >= "2.15":
        kind, words = RuntimeError, "Unsupported tensor data type for NCCL"
    with pytest.raises(kind, match=words):
        dist.all_reduce(torch.ones(1, device=device).short())
    with pytest.raises(ValueError, match="BOR with NCCL"):
        dist.all_reduce(torch.ones(1, device=device).int(), dist.ReduceOp.BOR)
    with pytest.raises(ValueError, match="BOR with NCCL"):
        dist.reduce(torch.ones(1, device=device).int(), 0, dist.ReduceOp.BOR)


def scenario_nccl_wants_a_fitting_output_and_a_known_source(device):
    x = torch.ones(2, 2, device=device)
    with pytest.raises(TypeError, match="same type"):
        dist.all_gather_into_tensor(x.new_empty(4, 2).int(), x)
    with pytest.raises(TypeError, match="same type"):
        dist.reduce_scatter_tensor(x.new_empty(1, 2).half(), x)
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_gather_into_tensor(x.new_empty(2, 4).t(), x)
    with pytest.raises(RuntimeError, match="divide equally"):
        dist.all_to_all_single(x.new_empty(1, 2), x[:1])
    with pytest.raises(RuntimeError, match="recvAnysource"):
        dist.recv(x)


def scenario_nccl_takes_strided_items_of_a_list_only_before_torch_2_15(device):
    x, is_refused = torch.ones(2, 2, device=device), torch.__version__ >= "2.15"
    for call in (
        lambda: dist.all_gather(list(x.new_empty(2, 4).chunk(2, 1)), x),
        lambda: dist.reduce_scatter(x.new_empty(2, 1), list(x.chunk(2, 1))),
        lambda: dist.reduce_scatter_tensor(x.new_empty(1, 2), x.t()),
    ):
        with pytest.raises(ValueError, match="contig") if is_refused else contextlib.nullcontext():
            call()


def scenario_nccl_takes_no_sparse_gradient_though_gloo_does(device):
    def backward(group):
        table = nn.Embedding(2, 1, sparse=True).to(device if group is None else "cpu")
        ddp = DistributedDataParallel(table, process_group=group)
        ddp(torch.tensor([RANK], device=table.weight.device)).sum().backward()
        return table.weight.grad.to_dense().tolist()

    assert backward(dist.new_group(backend="gloo")) == [[0.5], [0.5]]
    with pytest.raises(RuntimeError, match=r"(?i)sparse"):
        backward(None)


def scenario_nccl_scatters_uneven_sums_and_carries_float8(device):
    x, part = torch.arange(3.0, device=device), torch.empty(1 + RANK, device=device)
    dist.reduce_scatter(part, [x[:1], x[1:]])
    assert part.tolist() == [[0], [2, 4]][RANK]
    dist.broadcast(small := (x + RANK).to(torch.float8_e4m3fn), 1)
    assert small.float().tolist() == [1, 2, 3]


def scenario_work_takes_a_timeout_and_reduce_writes_to_its_root_alone(device):
    total = torch.ones(1, device=device)
    assert dist.reduce(total, 1, async_op=True).wait(datetime.timedelta(minutes=1))
    assert total.item() == 1 + RANK


def scenario_fsdp_takes_a_divisor(device):
    kit.skip_if_hollow(device, "a sum with a factor")
    model = fully_shard(nn.Linear(1, 2, bias=False))
    model.set_gradient_divide_factor(4.0)
    model(torch.full((1,), RANK + 1.0, device=device)).sum().backward()
    assert model.weight.grad.to_local().item() == 0.75


def scenario_each_pair_of_ranks_may_exchange_another_size(device):
    kit.skip_if_hollow(device, "NCCL's send and receive")

    def part(source, target):
        return torch.rand(rows[source][target], 3, generator=draw(source, target)).to(device)

    def draw(*ranks):
        return torch.Generator().manual_seed(hash(ranks) % 2**31)

    for seed in range(20):
        rows = torch.randint(4, (2, 2), generator=draw(seed)).tolist()
        sent, expected = [part(RANK, r) for r in (0, 1)], [part(r, RANK) for r in (0, 1)]
        dist.all_to_all(received := [*map(torch.zeros_like, expected)], sent)
        whole = torch.zeros_like(torch.cat(expected))
        dist.all_to_all_single(whole, torch.cat(sent), [*map(len, expected)], rows[RANK])
        assert torch.cat(received).tolist() == whole.tolist() == torch.cat(expected).tolist()
        posts = [(dist.isend, sent[1 - RANK]), (dist.irecv, received[1 - RANK].zero_())]
        for work in dist.batch_isend_irecv([dist.P2POp(*post, 1 - RANK) for post in posts]):
            work.wait()
        assert torch.cat(received).tolist() == whole.tolist()


def scenario_sizes_that_do_not_match_are_a_hang(device):
    if "IS_SIMULATED" not in os.environ:
        pytest.skip("NCCL would hang")
    x = torch.ones(2 + 2 * RANK, device=device)
    with pytest.raises(RuntimeError, match="rank 0 sends 4 bytes and rank 1 expects 8"):
        dist.all_to_all_single(torch.empty_like(x), x)
    with pytest.raises(RuntimeError, match="rank 1 sends 16 bytes and rank 0 expects 8"):
        dist.all_gather([x.new_empty(2), x.new_empty(2)], x)
    group = dist.new_group()
    waiting = dist.isend(x, 1, group) if RANK == 0 else None
    dist.barrier()
    if waiting is None:
        with pytest.raises(RuntimeError, match="rank 0 sends 8 bytes and rank 1 expects 16"):
            dist.recv(x, 0, group)
    dist.barrier()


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
