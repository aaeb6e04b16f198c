"""`SanityCheckCallback` on two ranks: of gloo, and of CUDA under DDP and FSDP."""

import os
import unittest.mock

import accelerate
import pytest
import scenarios
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from test_sanity_callback import a_root_of_zero, relabelled

import kit
from trainer_plugins import SanityCheckCallback
from trainer_plugins._core import peers
from trainer_plugins._sanity.rules import real_run
from trainer_plugins._sanity.rules.weights import Weights

LAYOUTS = {
    "DDP": {},
    **{
        f"FSDP {n}": {"fsdp": True, "fsdp_config": {"version": n, "fsdp_version": n}}
        for n in (1, 2)
    },
}


def losses(device, callbacks=None, **options):
    AcceleratorState._reset_state()
    callbacks = [SanityCheckCallback()] if callbacks is None else callbacks
    with unittest.mock.patch.dict(os.environ):  # FSDP's settings would stay there
        trainer = kit.trainer(device, callbacks=callbacks, **{"max_steps": 21} | options)
        history = kit.trained(trainer)
    assert trainer.is_fsdp_enabled == ("fsdp" in options)
    return history


def problems(device, *more, **options):
    """What the callback reports of a run that it lets go to its end."""
    losses(device, [callback := SanityCheckCallback(), *more], **options)
    return " ".join(finding.problem for finding in callback.report.findings)


def layouts(device):
    return [LAYOUTS[name] for name in LAYOUTS if device.type == "cuda" or name == "DDP"]


def scenario_a_sound_run_keeps_its_bits(device):
    for layout in layouts(device):
        assert losses(device, max_steps=4, **layout) == losses(device, [], max_steps=4, **layout)


def scenario_a_nan_on_one_rank_stops_both(device):
    def loss(trainer, model, inputs):
        is_first = trainer.args.process_index == 0
        return a_root_of_zero(trainer, model, inputs) if is_first else model(**inputs).loss

    for layout in layouts(device):
        with pytest.raises(RuntimeError, match="no longer finite"):
            losses(device, cls=kit.with_loss(loss), **layout)


def scenario_shifted_labels_are_reported_on_both(device):
    shifted = relabelled(lambda ids: ids.roll(-1, 1))
    for layout in layouts(device):
        assert "shifted twice" in problems(device, collator=shifted, max_steps=3, **layout)


def scenario_one_rank_without_targets_is_not_stopped(device):
    masked = relabelled(lambda ids: ids * 0 - 100 if dist.get_rank() else ids)
    assert "masks every token" in problems(device, collator=masked)


def scenario_a_rank_whose_shard_is_frozen(device):
    for layout in layouts(device):
        model = kit.llama()
        model.model.requires_grad_(False)
        assert problems(device, model=model, max_steps=3, **layout) == ""


PAST = kit.with_loss(lambda trainer, model, inputs: trainer.model(**inputs).loss)


def scenario_a_call_past_the_wrapper(device):
    with pytest.raises(RuntimeError, match=r"differ.\n.*calls the model inside DDP's wrapper"):
        losses(device, cls=PAST)


def scenario_replicas_that_are_averaged_now_and_then(device):
    def average(model, step):
        for weight in model.parameters() if step % 8 == 0 else ():
            dist.all_reduce(weight.data.div_(2))

    assert problems(device, kit.EachStep(average), cls=PAST) == ""


def scenario_the_same_batches(device):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=kit.collate)

    for layout in layouts(device):
        assert "gets the same batches" in problems(device, cls=OwnLoader, max_steps=3, **layout)


def scenario_an_error_on_one_rank_turns_it_off_on_both(device):
    error = None if dist.get_rank() else ZeroDivisionError
    with unittest.mock.patch.object(Weights, "after_step", side_effect=error):
        assert problems(device, cls=kit.with_loss(a_root_of_zero), max_steps=3) == ""


def scenario_a_callback_on_one_rank_alone_stands_down(device):
    with unittest.mock.patch.object(real_run, "_FIRST_WAIT_SECONDS", 0.1):
        callbacks = [] if dist.get_rank() else [SanityCheckCallback()]
        assert losses(device, callbacks, max_steps=3) == losses(device, [], max_steps=3)
    if not callbacks:  # so that later scenarios find the ranks' counts of runs equal
        peers.new_key("sanity")


RESTARTED = """
import os, kit, trainer_plugins, torch.distributed as dist
scale = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
loss = kit.with_loss(lambda _, model, inputs: (model(**inputs).loss * scale).sqrt())
trainer = kit.trainer(kit.CPU, cls=loss, callbacks=[trainer_plugins.SanityCheckCallback()])
# torchrun's store outlives the ranks, and gloo (torch 2.13) may dial a dead rank's address in it.
dist.barrier()
store = dist.distributed_c10d._get_default_store()
for key in store.list_keys():
    if "trainer-plugins" not in key:
        store.delete_key(key)
trainer.train()
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_restart_does_not_meet_the_old_notes(tmp_path):
    """The first launch ends in a NaN, and the second is sound."""
    (tmp_path / "train.py").write_text(RESTARTED)
    done = kit.torchrun("--max-restarts=1", "train.py", cwd=tmp_path)
    assert (done.returncode, "no longer finite" in done.stderr) == (0, True), done.stderr
    assert "is off" not in done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive  # CI runs them on hollow CUDA
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_on_the_cpu(name):
    scenarios.assert_passes(__file__, name, ACCELERATE_USE_CPU="1")


@scenarios.each_on_two_gpus(globals())
def test_on_cuda(name):
    scenarios.assert_passes(__file__, name, CUDA_VISIBLE_DEVICES="0,1")


if __name__ == "__main__":
    scenarios.run_all(globals(), accelerate.PartialState().device)
