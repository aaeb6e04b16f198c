"""`SanityCheckCallback` under the real DeepSpeed, which `nox -s deepspeed` installs."""

import importlib.util
import os
import unittest.mock

import pytest
import scenarios
import torch.distributed as dist
from accelerate.state import AcceleratorState

import kit
from trainer_plugins import SanityCheckCallback

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def losses(stage, callbacks, **options):
    """ZeRO-3 gets several sub-groups, so it steps its base optimizer many times in each step."""
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}, "sub_group_size": 500}
    batches = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    config = {"zero_optimization": zero, **dict.fromkeys(batches, "auto")}
    AcceleratorState._reset_state()
    with unittest.mock.patch.dict(os.environ):  # DeepSpeed's settings would stay there
        # With no GPU, accelerate does not share the rows out among DeepSpeed's ranks.
        model, options["data"] = kit.llama(), kit.examples()[int(os.environ["RANK"]) :: 2]
        trainer = kit.trainer(None, model=model, callbacks=callbacks, deepspeed=config, **options)
        history = kit.trained(trainer)
    assert type(trainer.model_wrapped.optimizer.optimizer).__name__ == "DeepSpeedCPUAdam"
    return history


def scenario_a_sound_run_with_offload_ends_with_the_same_losses():
    for stage in (2, 3):
        callback, options = SanityCheckCallback(), {"gradient_accumulation_steps": 2}
        expected = losses(stage, [], max_steps=22, **options)
        assert losses(stage, [callback], max_steps=22, **options) == expected
        assert not callback.report.findings, str(callback.report)


def scenario_a_nan_in_the_shards_is_seen():
    for stage in (2, 3):
        with pytest.raises(RuntimeError, match="no longer finite"):
            losses(stage, [SanityCheckCallback()], learning_rate=float("inf"))


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_on_the_cpu(name):
    scenarios.assert_passes(__file__, name, DS_ACCELERATOR="cpu")


if __name__ == "__main__":
    # DeepSpeed 0.18 gathers into a tensor that needs a gradient, which NCCL takes and gloo refuses.
    gather = dist.all_gather_into_tensor
    dist.all_gather_into_tensor = lambda output_tensor, input_tensor, **options: gather(
        output_tensor.detach(), input_tensor.detach(), **options
    )
    scenarios.run_all(globals())
