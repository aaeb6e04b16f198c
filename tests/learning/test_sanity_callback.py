"""`SanityCheckCallback` stops a real run that cannot learn, and leaves a sound one alone."""

import contextlib
import logging
import pickle
import random

import peft
import pytest
import torch
import transformers
import trl_kit
from torch.utils.checkpoint import checkpoint

import kit
from trainer_plugins import DevicePlacementArguments, DevicePlacementCallback, SanityCheckCallback


def run(device=kit.CPU, *, callback=None, optimizer=None, **options):
    callback = callback or SanityCheckCallback()
    trainer = kit.trainer(device, callbacks=[callback], **{"max_steps": 24} | options)
    trainer.optimizer = optimizer
    trainer.train()
    return trainer


def relabelled(change):
    def collate(rows):
        batch = kit.collate(rows)
        return batch | {"labels": change(batch["input_ids"])}

    return collate


def with_lora(**options):
    return peft.get_peft_model(kit.llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))


def a_root_of_zero(trainer, model, inputs):
    output = model(**inputs)
    return output.loss + (output.logits[0, 0, 0] * 0).sqrt()


class Checkpointed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=True)


def cut_off():
    model = kit.llama().requires_grad_(False)
    model.lm_head.requires_grad_(True)
    model.model.layers[0].mlp = Checkpointed(model.model.layers[0].mlp.requires_grad_(True))
    return {"model": model}


def ends_masked_as_padding():
    tokenizer = kit.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return {
        "collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        "data": [tokenizer(text + tokenizer.eos_token) for text in kit.texts()],
    }


def packed(rows, **more):
    ids = torch.cat([row["input_ids"] for row in rows])[None]
    places = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
    return {"input_ids": ids, "labels": ids, "position_ids": places, **more}


def unsaved_embeddings():
    model = with_lora()
    model.base_model.model.model.norm.requires_grad_(True)
    return {"model": model, "save_strategy": "steps", "save_steps": 22}


FAULTS = {
    r"masks every token of all 16 rows": lambda: {"collator": relabelled(lambda i: i * 0 - 100)},
    r"shifted twice": lambda: {"collator": relabelled(lambda ids: ids.roll(-1, 1))},
    r"end token 1 is a target in none of the 16 rows": ends_masked_as_padding,
    r"packed rows attend to each other": lambda: {
        "collator": lambda rows: packed(rows, attention_mask=torch.ones(1, 12, dtype=torch.long))
    },
    r"in a_root_of_zero: .*gradient of sqrt\(\)": lambda: {"cls": kit.with_loss(a_root_of_zero)},
    r"depends on other tensors": lambda: {"optimizer": torch.optim.AdamW(kit.llama().parameters())},
    r"reentrant checkpointing cuts off model.layers.0.mlp.inner": cut_off,
    r"model.norm.weight is trained and in no saved file": unsaved_embeddings,
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("words", FAULTS)
def test_a_run_that_cannot_learn_is_stopped(words):
    callback = SanityCheckCallback()
    with pytest.raises(RuntimeError, match=words):
        run(callback=callback, **FAULTS[words]())
    assert [(f.kind, f.outcome.name) for f in callback.report.findings] == [("learning", "SILENT")]


def test_it_finds_a_fault_on_the_device_too(device):
    with pytest.raises(RuntimeError, match=r"gradient of sqrt\(\)"):
        run(device, cls=kit.with_loss(a_root_of_zero))


def own_shift(trainer, model, inputs):
    logits = model(input_ids=inputs["input_ids"]).logits
    return torch.nn.functional.cross_entropy(logits.mT, inputs["labels"])


def mostly_masked(ids):
    return ids.masked_fill(ids[:, :1] % 4 > 0, -100)


def partly_frozen():
    model = kit.llama()
    model.model.requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def experts():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 64}
    config = transformers.MixtralConfig(vocab_size=kit.VOCABULARY, **sizes, **heads)
    return {"model": transformers.MixtralForCausalLM(config)}


SOUND = {
    "LoRA in warm-up": lambda: {"model": with_lora(), "warmup_steps": 100},
    "a saved adapter": lambda: {
        "model": with_lora(modules_to_save=["lm_head"]),
        **{"save_strategy": "steps", "save_steps": 2},
    },
    "unrouted experts": experts,
    "deliberate freezing": partly_frozen,
    "rows with no target": lambda: {"collator": relabelled(mostly_masked)},
    "masked turns": lambda: {
        "collator": relabelled(lambda i: i.index_fill(1, torch.arange(3), -100))
    },
    "one shift": lambda: {
        "collator": relabelled(lambda ids: ids.roll(-1, 1)),
        "cls": kit.with_loss(own_shift),
    },
    "packed rows": lambda: {"collator": packed, "model": kit.llama(use_cache=False)},
    "checkpointing": lambda: {"gradient_checkpointing": True, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_is_left_alone(name):
    assert run(max_steps=5, **SOUND[name]()).state.global_step == 5


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_trls_trainers_are_sound(name):
    trainer = getattr(trl_kit, name)(kit.CPU, [SanityCheckCallback()], max_steps=4)
    assert trainer.train().global_step == 4


def test_it_changes_no_bit_and_draws_no_number():
    def collate(rows):
        return relabelled(mostly_masked)(random.sample(rows, len(rows)))

    def outcome(callback):
        model = run(
            callback=callback, model=kit.llama(attention_dropout=0.1), collator=collate
        ).model
        return [p.tolist() for p in model.parameters()], random.random(), torch.rand(1).item()

    assert outcome(SanityCheckCallback()) == outcome(transformers.TrainerCallback())


def test_after_its_window_it_waits_for_the_device_no_more(simulated_device):
    from trainer_plugins.simulator import counts

    def late_syncs(callback):
        seen = []
        trainer = kit.trainer(simulated_device, max_steps=23, callbacks=[callback])
        trainer.add_callback(kit.EachStep(lambda model, step: seen.append(counts.syncs)))
        trainer.train()
        return seen[22] - seen[20]

    assert late_syncs(SanityCheckCallback()) == late_syncs(transformers.TrainerCallback())


def test_without_strict_it_logs_once_and_goes_on(caplog):
    callback = pickle.loads(pickle.dumps(SanityCheckCallback(strict=False)))
    trainer = run(callback=callback, collator=relabelled(lambda ids: ids.roll(-1, 1)))
    assert (trainer.state.global_step, caplog.text.count("shifted twice")) == (24, 1)


def test_a_comment_accepts_the_finding():
    def loss(trainer, model, inputs):
        return (model(**inputs).loss * 0).sqrt()  # trainer-plugins: ignore

    assert run(cls=kit.with_loss(loss), max_steps=3).state.global_step == 3


def test_updates_that_round_away_are_a_note(caplog):
    with caplog.at_level(logging.WARNING):
        run(model=kit.llama().bfloat16(), learning_rate=1e-6, max_steps=3)
    assert "of the updates round away" in caplog.text


@pytest.mark.parametrize(
    ("text", "stops"),
    [("sanity_check: true", True), ("sanity_check: {strict: no}", False), ("other: 1", False)],
)
def test_the_yaml_key(text, stops, tmp_path):
    (path := tmp_path / "job.yaml").write_text(f"device_placement: true\n{text}")
    value = text.partition("sanity_check: ")[2] or None
    for callback in (
        SanityCheckCallback.from_yaml(path),
        DevicePlacementCallback.from_yaml(path),
        DevicePlacementArguments(sanity_check=value).callback(),
    ):
        with pytest.raises(RuntimeError, match="shifted") if stops else contextlib.nullcontext():
            run(callback=callback, collator=relabelled(lambda ids: ids.roll(-1, 1)), max_steps=3)


@pytest.mark.parametrize(
    ("text", "words"),
    [("sanity_check: {stict: no}", "did you mean 'strict'"), ("sanity-check: on", "sanity_check")],
)
def test_a_misspelt_key_is_refused(text, words, tmp_path):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ValueError, match=words):
        SanityCheckCallback.from_yaml(path)
