"""`SanityCheckCallback` on two ranks: of gloo, and of CUDA under DDP and FSDP."""

import os
import unittest.mock

import accelerate
import pytest
import scenarios
import torch
import transformers
from accelerate.state import AcceleratorState
from test_sanity_callback import a_root_of_zero, relabelled

import kit
from trainer_plugins import SanityCheckCallback

LAYOUTS = {
    "DDP": {},
    **{
        f"FSDP {n}": {"fsdp": True, "fsdp_config": {"version": n, "fsdp_version": n}}
        for n in (1, 2)
    },
}


def losses(device, callback=None, **options):
    AcceleratorState._reset_state()
    callbacks = [callback or SanityCheckCallback()]
    with unittest.mock.patch.dict(os.environ):  # FSDP's settings would stay there
        trainer = kit.trainer(device, callbacks=callbacks, max_steps=5, **options)
        history = kit.trained(trainer)
    assert trainer.is_fsdp_enabled == ("fsdp" in options)
    return history


def layouts(device):
    return [LAYOUTS[name] for name in LAYOUTS if device.type == "cuda" or name == "DDP"]


def scenario_a_sound_run_keeps_its_bits(device):
    for layout in layouts(device):
        assert losses(device, **layout) == losses(device, transformers.TrainerCallback(), **layout)


def scenario_a_nan_on_one_rank_stops_both(device):
    def loss(trainer, model, inputs):
        is_first = trainer.args.process_index == 0
        return a_root_of_zero(trainer, model, inputs) if is_first else model(**inputs).loss

    for layout in layouts(device):
        with pytest.raises(RuntimeError, match=r"gradient of sqrt\(\)"):
            losses(device, cls=kit.with_loss(loss), **layout)


def scenario_shifted_labels_stop_both(device):
    for layout in layouts(device):
        with pytest.raises(RuntimeError, match="shifted twice"):
            losses(device, collator=relabelled(lambda ids: ids.roll(-1, 1)), **layout)


def scenario_a_call_past_the_wrapper(device):
    past = kit.with_loss(lambda trainer, model, inputs: trainer.model(**inputs).loss)
    with pytest.raises(RuntimeError, match="calls the model inside DDP's wrapper"):
        losses(device, cls=past)


def scenario_the_same_batches(device):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=kit.collate)

    for layout in layouts(device):
        with pytest.raises(RuntimeError, match="every rank gets the same batches"):
            losses(device, cls=OwnLoader, **layout)


@pytest.mark.slow
@pytest.mark.exhaustive  # CI runs them on hollow CUDA
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_on_the_cpu(name):
    scenarios.assert_passes(__file__, name, ACCELERATE_USE_CPU="1")


@pytest.mark.gpu
@pytest.mark.cuda
@pytest.mark.skipif("torch.cuda.device_count() < 2", reason="needs two GPUs")
@pytest.mark.parametrize("name", scenarios.names(globals()))
def test_on_cuda(name):
    scenarios.assert_passes(__file__, name, CUDA_VISIBLE_DEVICES="0,1")


if __name__ == "__main__":
    scenarios.run_all(globals(), accelerate.PartialState().device)
