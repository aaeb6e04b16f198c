"""Two ranks on Ascend's torch_npu: its own HCCL group and DDP."""

import os

import accelerate
import pytest
import scenarios
import torch
import torch.distributed as dist
from test_nccl import assert_repaired_under

import kit
from trainer_plugins import DevicePlacementCallback

RANK = int(os.environ.get("RANK", 0))


def scenario_ddp(device):
    assert_repaired_under(device, "DistributedDataParallel")


def scenario_a_collective_on_the_host(device):
    total = torch.tensor([RANK + 1.0])
    with pytest.raises((RuntimeError, ValueError), match="(?i)cpu|npu"):
        dist.all_reduce(total)
    with kit.repairing(device) as report:
        dist.all_reduce(total)
    assert (total.item(), report.findings[0].operands[0].moved_to) == (3, f"npu:{RANK}")
    assert "cuda" not in str(report).lower()


def scenario_sequence_lengths_stay_on_the_host(device):
    def loss(trainer, model, inputs):
        places.add((inputs.pop("cu_seq_lens_q").device.type, inputs["input_ids"].device.type))
        return model(**inputs).loss

    def collate(rows):
        return kit.collate(rows) | {"cu_seq_lens_q": torch.tensor([0, 6, 12])}

    places, callbacks = set(), [DevicePlacementCallback()]
    kit.trainer(device, cls=kit.with_loss(loss), collator=collate, callbacks=callbacks).train()
    assert places == {("cpu", "npu")}


@pytest.mark.gpu
@pytest.mark.skipif("not hasattr(torch, 'npu') or torch.npu.device_count() < 2", reason="two NPUs")
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_two_ranks(name):
    scenarios.assert_passes(__file__, name)


if __name__ == "__main__":
    scenarios.run_all(globals(), accelerate.PartialState().device)
