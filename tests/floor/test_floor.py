"""Every public name works on the lowest stack that we declare, which `scripts/test-floor` builds.

That torch has no simulator. Its lazy backend serves as the device: it computes real values, and
refuses a host operand. It has no storage, streams or collectives, so few repairs are tried here.
"""

import importlib

import pytest
import torch
import transformers

import kit
from kit import CPU
from trainer_plugins import DeviceCollator, DevicePlacementCallback, SanityCheckCallback
from trainer_plugins._placement.repair.aliases import is_aliased

pytestmark = pytest.mark.skipif(torch.__version__ >= (2, 4), reason="run scripts/test-floor")
LAZY = torch.device("lazy", 0)
REFUSAL = "not a lazy tensor|INTERNAL ASSERT FAILED.*lazy"


@pytest.fixture(scope="module", autouse=True)
def lazy_backend():
    importlib.import_module("torch._lazy.ts_backend").init()


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(kit.VOCABULARY, **sizes))


class Regression(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.fault = torch.nn.Linear(6, 3), fault
        self.on_the_host = [torch.nn.Linear(6, 3).requires_grad_(False)]

    def forward(self, input_ids, attention_mask, labels):
        rows = input_ids / 10
        return {"loss": self.fault(self, rows, self.head(rows)).square().mean()}


def trainer_on(device, model, callbacks=(), **options):
    class Arguments(transformers.TrainingArguments):
        pass

    Arguments.device = device
    settings = {"no_cuda": True, "remove_unused_columns": False, "dataloader_pin_memory": False}
    args = kit.arguments(CPU, Arguments, **settings | options)
    data = kit.examples()
    return transformers.Trainer(model, args, kit.collate, data, data, callbacks=list(callbacks))


@pytest.mark.parametrize("module", ["", ".losses", ".alignment", ".simulator"])
def test_every_public_name_imports(module):
    module = importlib.import_module(f"trainer_plugins{module}")
    assert [name for name in module.__all__ if getattr(module, name) is None] == []


def test_a_sound_run_keeps_its_bits_under_both_callbacks_and_the_collator(caplog):
    expected = kit.trained(trainer_on(CPU, gpt2(), max_steps=22))
    callbacks = DevicePlacementCallback(), SanityCheckCallback()
    trainer = trainer_on(CPU, gpt2(), callbacks, max_steps=22)
    trainer.data_collator = DeviceCollator(trainer.data_collator)
    assert kit.trained(trainer) == expected
    assert [callback.report.findings for callback in callbacks] == [[], []]
    assert "SanityCheckCallback is off" not in caplog.text


def test_a_run_that_cannot_learn_is_stopped():
    trainer = trainer_on(CPU, gpt2(), [SanityCheckCallback()], learning_rate=float("inf"))
    with pytest.raises(RuntimeError, match="no longer finite"):
        trainer.train()


FAULTS = {
    "weights": lambda model, rows, out: out * torch.tensor([1.0, 2.0, 3.0]),
    "logps": lambda model, rows, out: out.log_softmax(-1).cpu() * rows[:, :3],
    "cat": lambda model, rows, out: torch.cat([out, torch.ones(1, 3)]),
    "product": lambda model, rows, out: out @ torch.ones(3, 2),
    "teacher": lambda model, rows, out: out - model.on_the_host[0](rows),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_repair_gives_the_cpus_numbers(fault):
    def build(device, callbacks):
        return trainer_on(device, Regression(FAULTS[fault]), callbacks)

    findings = kit.assert_repaired(build, LAZY, fails_with=REFUSAL)
    assert {finding.file for finding in findings} == {__file__}


def test_a_second_handle_on_a_tensors_memory_is_seen():
    """This torch's CPU build has no function for the count of a storage's users."""
    tensor = torch.ones(4)
    assert not is_aliased(tensor)
    handle = tensor.data
    assert is_aliased(tensor)
    del handle
    assert not is_aliased(tensor)


def test_the_collator_places_a_batch_and_keeps_a_key_on_the_host():
    collator = DeviceCollator(kit.collate, device=LAZY, keep_on_host=["labels"])
    batch = collator(kit.examples(2))
    assert (batch["input_ids"].device, batch["labels"].device) == (LAZY, CPU)


def test_check_names_the_torch_that_it_needs(tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")
    done = kit.command("check", "train.py", cwd=tmp_path)
    assert done.returncode == 2
    assert "2.11" in done.stderr
