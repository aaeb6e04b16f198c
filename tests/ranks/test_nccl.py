"""Two ranks on PyTorch's CUDA build: its own NCCL group, DDP and FSDP."""

import os

import accelerate.utils
import pytest
import scenarios
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.nn import functional

import kit
from trainer_plugins import DevicePlacementCallback

RANK = int(os.environ.get("RANK", 0))


def mean_logp(trainer, model, inputs, to_host):
    logps = model(input_ids=inputs["input_ids"]).logits.log_softmax(-1)[..., 3]
    count = torch.ones(1, device="cpu" if to_host else logps.device)
    scale = trainer.accelerator.gather_for_metrics(count).sum().item()
    return (-(logps.cpu() if to_host else logps) * inputs["attention_mask"]).mean() * scale


def assert_repaired_under(device, wrapper, **settings):
    def run(is_buggy, callbacks):
        AcceleratorState._reset_state()
        cls = kit.with_loss(lambda *args: mean_logp(*args, is_buggy))
        trainer = kit.trainer(device, cls=cls, callbacks=callbacks, **settings)
        losses = kit.trained(trainer)
        assert wrapper in type(trainer.model_wrapped).__name__
        return losses

    with pytest.raises((RuntimeError, ValueError), match=kit.REFUSAL):
        run(True, [])
    callback, healthy = DevicePlacementCallback(), DevicePlacementCallback(strict=True)
    expected = run(False, [])
    assert run(False, [healthy]) == expected
    assert run(True, [callback]) == pytest.approx(expected, rel=1e-5)
    assert [finding.kind for finding in callback.report.findings] == ["collective", "operation"]


def scenario_ddp(device):
    assert_repaired_under(device, "DistributedDataParallel")


def scenario_fsdp_1(device):
    config = {"version": 1, "fsdp_version": 1}
    assert_repaired_under(device, "FullyShardedDataParallel", fsdp=True, fsdp_config=config)


def scenario_fsdp_2(device):
    config = {"version": 2, "fsdp_version": 2}
    assert_repaired_under(device, "FSDPLlama", fsdp=True, fsdp_config=config)


def scenario_an_async_result_arrives_without_its_own_wait(device):
    sums = [torch.tensor([RANK + 1.0]) for _ in range(2)]
    with kit.repairing(device):
        [dist.all_reduce(total, async_op=True) for total in sums][-1].wait()
    assert [total.item() for total in sums] == [3, 3]


def scenario_a_handle_gives_the_callers_own_tensor(device):
    total = torch.tensor([RANK + 1.0])
    with kit.repairing(device):
        work = dist.all_reduce(total, async_op=True)
        work.get_future().then(lambda done: done.value()[0].div_(2)).wait()
        work.result()[0].add_(1)
    assert total.item() == 2.5


def scenario_a_differentiable_collective_is_repaired_in_backward_too(device):
    x = torch.tensor([RANK + 1.0], requires_grad=True)
    with pytest.raises((RuntimeError, ValueError), match=kit.REFUSAL):
        functional.all_reduce(x)
    with kit.repairing(device):
        functional.all_reduce(x).square().sum().backward()
    assert x.grad.item() == 12


def scenario_objects_on_a_mixed_group_are_no_finding(device):
    mixed = dist.new_group(backend="cuda:nccl,cpu:gloo")
    with pytest.MonkeyPatch.context() as patch, kit.repairing(device, strict=True):
        patch.setattr(dist.distributed_c10d._world, "_default_pg", mixed)
        assert accelerate.utils.gather_object([RANK]) == [0, 1]


@scenarios.each_on_two_gpus(globals())
def test_two_ranks(name):
    scenarios.assert_passes(__file__, name, CUDA_VISIBLE_DEVICES="0,1")


if __name__ == "__main__":
    scenarios.run_all(globals(), accelerate.PartialState().device)
