"""Parallel layouts against one process, on two gloo ranks. Each has a planted bug to catch."""

import functools
import os
import sys
from pathlib import Path

import pytest
import scenarios
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import kit
from trainer_plugins.alignment import assert_aligned, assert_models_aligned
from trainer_plugins.losses import shift_labels

RANK = int(os.environ.get("RANK", 0))
BATCH = kit.collate(kit.examples(4))


def caught(message):
    return pytest.raises(AssertionError, match=message)


def mesh():
    return init_device_mesh("cpu", (2,))


def scenario_dtensors_are_gathered():
    whole = torch.arange(4.0)
    assert_aligned("x", distribute_tensor(whole, mesh(), [Shard(0)]), whole)
    with caught(rf"\[rank{RANK}\] x not close"):
        assert_aligned("x", distribute_tensor(whole, mesh(), [Shard(0)]), whole.flip(0))


def scenario_ddp():
    assert_models_aligned(
        kit.llama(), nn.parallel.DistributedDataParallel(kit.llama()), BATCH, split_dim=0
    )


def scenario_ddp_without_the_gradient_average():
    def add_up(state, bucket):
        return (
            dist.all_reduce(bucket.buffer(), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    ddp = nn.parallel.DistributedDataParallel(kit.llama())
    ddp.register_comm_hook(None, add_up)
    with caught(r"(?s)in backward: lm_head.*rel_norm=1.000e\+00"):
        assert_models_aligned(kit.llama(), ddp, BATCH, split_dim=0)


def scenario_a_nested_batch_is_split():
    def step(model, batch):
        (inputs,), positions = batch
        return model(**inputs, position_ids=positions)

    positions = torch.arange(BATCH["input_ids"].shape[1])[None]
    batch = [transformers.BatchEncoding(BATCH)], positions
    ddp = nn.parallel.DistributedDataParallel(kit.llama())
    assert_models_aligned(kit.llama(), ddp, batch, split_dim=0, step=step)
    with ddp.no_sync(), caught("in backward: lm_head"):
        assert_models_aligned(kit.llama(), ddp, batch, split_dim=0, step=step)


def scenario_a_batch_that_cannot_be_split_is_refused():
    for rows, words in (1, "would all run the same"), (3, "cannot split evenly"):
        batch = kit.collate(kit.examples(rows))
        with pytest.raises(ValueError, match=words):
            assert_models_aligned(kit.llama(), kit.llama(), batch, split_dim=0)


def sharded():
    model = kit.llama()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh())
    return model


def scenario_fsdp():
    assert_models_aligned(kit.llama(), sharded(), BATCH, split_dim=0)


def scenario_fsdp_without_the_gradient_average():
    def undo_the_average(model):
        for parameter in model.model.layers[0].parameters():
            parameter.grad *= 2

    with caught("in backward: model.layers.0"):
        assert_models_aligned(
            kit.llama(), sharded(), BATCH, split_dim=0, after_backward=undo_the_average
        )


@functools.cache
def experts_checkpoint():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    }
    torch.manual_seed(0)
    path = Path(sys.argv[1], "experts")
    transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(vocab_size=32, initializer_range=0.2, **sizes)
    ).save_pretrained(path)
    dist.barrier()
    return path


def expert_parallel():
    from transformers.distributed import DistributedConfig

    if "ep_size" not in DistributedConfig.__dataclass_fields__:
        pytest.skip("this transformers has no ep_size")
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, experts_checkpoint()
    )
    return load(), load(distributed_config=DistributedConfig(tp_size=2, ep_size=2))


def scenario_expert_parallelism():
    baseline, parallel = expert_parallel()
    assert len(parallel.model.layers[0].mlp.experts.down_proj.to_local()) == 2
    assert_models_aligned(baseline, parallel, BATCH)


def scenario_a_wrong_expert_route():
    baseline, parallel = expert_parallel()
    gate = parallel.model.layers[1].mlp.gate
    gate.register_forward_hook(lambda module, args, out: (*out[:2], (out[2] + 1) % 4))
    with caught(
        r"(?s)diverges: model.layers.1.mlp.*selected experts of model.layers.1.mlp not equal"
    ):
        assert_models_aligned(baseline, parallel, BATCH)


def token_mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(32, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 32)
    )


def sequence_parallel():
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(input_layouts=Shard(1)),
        "4": RowwiseParallel(),
    }
    return parallelize_module(token_mlp(), mesh(), plan)


def next_token_step(model, batch, shift=shift_labels):
    logits = model(batch["input_ids"])
    return F.cross_entropy(logits.flatten(0, 1), shift(batch["labels"]).flatten()), logits


def scenario_sequence_parallel():
    assert_models_aligned(token_mlp(), sequence_parallel(), BATCH, step=next_token_step)


def scenario_sequence_parallel_with_labels_shifted_after_the_split():
    late = functools.partial(
        next_token_step, shift=lambda labels: torch.cat([*map(shift_labels, labels.chunk(2, 1))], 1)
    )
    with caught("the fault is in the loss or its labels"):
        assert_models_aligned(
            token_mlp(), sequence_parallel(), BATCH, step=next_token_step, parallel_step=late
        )


def exchange(x, scatter, gather):
    parts = torch.stack(x.chunk(2, scatter))
    return torch.cat(all_to_all_single(torch.empty_like(parts), parts).unbind(), gather)


def ulysses_attention(module, query, key, value, mask, **kwargs):
    heads = (exchange(x, scatter=1, gather=2) for x in (query, key, value))
    output, _ = sdpa_attention_forward(
        module, *heads, None, scaling=kwargs["scaling"], is_causal=True
    )
    return exchange(output, scatter=1, gather=2), None


def assert_ulysses_aligned(shifts_first):
    def own(x):
        return x.chunk(2, 1)[RANK]

    def step(model, batch):
        labels = (
            own(shift_labels(batch["labels"]))
            if shifts_first
            else shift_labels(own(batch["labels"]))
        )
        logits = model(own(batch["input_ids"]), position_ids=own(torch.arange(6)[None])).logits
        share = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / (4 * 5)
        return share * 2, logits

    transformers.AttentionInterface.register("ulysses", ulysses_attention)
    parallel = nn.parallel.DistributedDataParallel(kit.llama(attn_implementation="ulysses"))
    assert_models_aligned(kit.llama(), parallel, BATCH, split_dim=1, parallel_step=step)


def scenario_ulysses():
    assert_ulysses_aligned(shifts_first=True)


def scenario_ulysses_with_labels_shifted_after_the_split():
    with caught("the fault is in the loss or its labels"):
        assert_ulysses_aligned(shifts_first=False)


def scenario_a_difference_on_one_rank_fails_both():
    other = kit.llama()
    other.lm_head.weight.data *= 1 + RANK
    with caught(r"^\[rank1\] first module that diverges: lm_head"):
        assert_models_aligned(kit.llama(), other, BATCH)


def scenario_an_exception_on_one_rank_fails_both():
    def step(model, batch):
        return model(**batch).loss * (1 / (1 - RANK))

    with pytest.raises(ZeroDivisionError) if RANK else caught(r"\[rank1\] ZeroDivisionError"):
        assert_models_aligned(kit.llama(), kit.llama(), BATCH, parallel_step=step)


@pytest.mark.parametrize("name", scenarios.names(globals()))
@pytest.mark.slow
def test_two_ranks(name):
    if not dist.is_gloo_available():
        pytest.skip("this torch has no gloo")
    scenarios.assert_passes(__file__, name)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    scenarios.run_all(globals())
