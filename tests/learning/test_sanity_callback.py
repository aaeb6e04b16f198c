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
from trainer_plugins._core.torch_compat import GLOBAL_STEP_HOOKS
from trainer_plugins._sanity.rules.rule import Rule
from trainer_plugins._sanity.rules.weights import Weights


def run(device=kit.CPU, *, callback=None, more=(), optimizer=None, schedule=None, **options):
    callbacks = [callback or SanityCheckCallback(), *more]
    trainer = kit.trainer(device, callbacks=callbacks, **{"max_steps": 24} | options)
    trainer.optimizer, trainer.lr_scheduler = optimizer, schedule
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


class Idle(torch.optim.SGD):
    def step(self, closure=None):
        pass


def with_optimizer(make, model=None, **options):
    model = model or kit.llama()
    return {"model": model, "optimizer": make(model.parameters()), **options}


def all_cut_off():
    options = cut_off()
    options["model"].lm_head.requires_grad_(False)
    unheld = torch.zeros((), requires_grad=True)
    return options | {"cls": kit.with_loss(lambda _, model, inputs: model(**inputs).loss + unheld)}


def stale():
    return {"optimizer": torch.optim.AdamW(kit.llama().parameters())}


def without_targets():
    return {"collator": relabelled(lambda ids: ids * 0 - 100)}


# What the error says, and the last step that the run may take.
OUTCOMES = {
    (r"no row in 20 steps had a target.\n.*masks every token of all 40 rows", 20): without_targets,
    (r"no longer finite.\n.*NaN or infinity is in model", 1): lambda: {
        "cls": kit.with_loss(a_root_of_zero)
    },
    (r"no trained weight has changed.*\n.*depends on other tensors", 20): stale,
    (r"no trained weight has changed.*\n.*optimizer holds", 20): lambda: (
        stale() | {"warmup_steps": 100, "gradient_accumulation_steps": 2}
    ),
    (r"no trained weight has changed.*\n.*reentrant checkpointing", 20): all_cut_off,
    (r"no trained weight has changed.*\n.*at rates of up to 0.1", 20): lambda: with_optimizer(
        lambda weights: Idle(weights, 0.1)
    ),
}
MECHANISMS = {
    "shifted twice": lambda: {"collator": relabelled(lambda ids: ids.roll(-1, 1))},
    "end token 1 is a target in none of the 40 rows": ends_masked_as_padding,
    "packed rows attend to each other": lambda: {
        "collator": lambda rows: packed(rows, attention_mask=torch.ones(1, 12, dtype=torch.long))
    },
    "reentrant checkpointing cuts off model.layers.0.mlp.inner": cut_off,
    "model.norm.weight is trained and in no file of checkpoint-22": unsaved_embeddings,
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("words", "last"), OUTCOMES)
def test_a_run_that_is_seen_not_to_learn_is_stopped(words, last):
    callback, steps = SanityCheckCallback(), []
    count = kit.EachStep(lambda model, step: steps.append(step))
    with pytest.raises(RuntimeError, match=words):
        run(callback=callback, more=[count], **OUTCOMES[words, last]())
    assert [(f.kind, f.outcome.name) for f in callback.report.findings] == [("learning", "SILENT")]
    assert steps[-1] == last


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("words", MECHANISMS)
def test_a_mechanism_with_no_outcome_is_only_logged(words, caplog):
    callback = SanityCheckCallback()
    assert run(callback=callback, **MECHANISMS[words]()).state.global_step == 24
    assert (caplog.text.count(words), len(callback.report.findings)) == (1, 1)


def spoil_at(moment):
    def spoil(model, step):
        if step == moment:
            model.lm_head.weight.data[3, 3] = torch.nan

    return [kit.EachStep(spoil)]


class StopAt20(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 20


@pytest.mark.parametrize(
    ("options", "last", "words"),
    [
        (lambda: stale() | {"max_steps": 20}, 20, "no trained weight has changed"),
        (lambda: stale() | {"more": [StopAt20()]}, 20, "no trained weight has changed"),
        (lambda: without_targets() | {"max_steps": 5}, 5, "no row in 5 steps had a target"),
        (lambda: {"more": spoil_at(5), "max_steps": 5}, 5, "no longer finite"),
        (lambda: {"more": spoil_at(21)}, 24, ""),
    ],
)
def test_it_raises_neither_at_the_runs_end_nor_after_its_window(options, last, words, caplog):
    assert run(**options()).state.global_step == last
    assert words in caplog.text


def test_it_finds_a_fault_on_the_device_too(device):
    with pytest.raises(RuntimeError, match="no longer finite"):
        run(device, cls=kit.with_loss(a_root_of_zero))
    with pytest.raises(RuntimeError, match="no trained weight has changed"):
        run(device, **with_optimizer(lambda weights: Idle(weights, 0.1), kit.llama().to(device)))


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


def scheduled(*factors):
    model = kit.llama()
    groups = [{"params": part.parameters()} for part in (model.model, model.lm_head)]
    optimizer = torch.optim.AdamW(groups, 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, list(factors))
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def masked_lm():
    tokenizer = kit.tokenizer()
    tokenizer.pad_token, tokenizer.mask_token = tokenizer.eos_token, tokenizer.unk_token
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=kit.VOCABULARY, intermediate_size=8, **sizes)
    return {
        "model": transformers.BertForMaskedLM(config),
        "collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.9),
        "data": [tokenizer(text + tokenizer.eos_token) for text in kit.texts()],
    }


def own_loss_function():
    model = kit.llama()
    model.loss_function = lambda logits, labels, **_: (
        -logits.log_softmax(-1).gather(-1, labels[..., None]).mean()
    )
    return {"model": model, "collator": relabelled(lambda ids: ids.roll(-1, 1))}


def own_attention():
    model = kit.llama(use_cache=False)
    blocks = torch.block_diag(*[torch.ones(6, 6).tril()] * 2).bool()[None, None]
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.forward = lambda stock=attention.forward, **inputs: stock(
            **inputs | {"attention_mask": blocks}
        )
    mask = torch.ones(1, 12, dtype=torch.long)
    return {"model": model, "collator": lambda rows: packed(rows, attention_mask=mask)}


class SavesTheNorm(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **kwargs):
        path = f"{args.output_dir}/checkpoint-{state.global_step}/norm.pt"
        torch.save({"weight": model.base_model.model.model.norm.weight.detach().half()}, path)


class WithoutGradients(torch.optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["params"][0].data.mul_(0.99)


def zero_order():
    loss = torch.ones((), requires_grad=True)
    return with_optimizer(WithoutGradients, cls=kit.with_loss(lambda *_: loss * 1))


def cancelling_updates():
    model = kit.llama().requires_grad_(False)
    model.mix = torch.nn.Parameter(torch.tensor([1.5, 1.5]))
    loss = kit.with_loss(lambda _, model, inputs: model.mix[0] - model.mix[1] + 9)
    return {"model": model, "cls": loss}


SOUND = {
    "one group at rate 0": lambda: scheduled(lambda step: float(step < 3), lambda step: 1.0),
    "rate 0 at first": lambda: scheduled(*[lambda step: float(step > 20)] * 2),
    "a masked LM whose padding is its end": masked_lm,
    "a replaced loss_function": own_loss_function,
    "replaced attention": own_attention,
    "a weight that a callback saves": lambda: unsaved_embeddings() | {"more": [SavesTheNorm()]},
    "an optimizer that needs no gradient": zero_order,
    "updates that cancel in a sum": cancelling_updates,
    "a loss of 0": lambda: {"cls": kit.with_loss(lambda _, m, inputs: m(**inputs).loss * 0)},
    "a warm-up too low for bfloat16": lambda: {
        "model": kit.llama().bfloat16(),
        **{"learning_rate": 1e-6, "warmup_steps": 10**7},
    },
    "a NaN that a callback takes back": lambda: {
        "more": [*spoil_at(3), kit.EachStep(lambda m, _: m.lm_head.weight.data.nan_to_num_())]
    },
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
    callback = SanityCheckCallback()
    assert run(callback=callback, **SOUND[name]()).state.global_step == 24
    assert callback.report.findings == []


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


def test_it_calls_none_of_the_users_code():
    def calls(callback):
        log = []

        class Rows(list):
            def __getitem__(self, row):
                return log.append(row) or super().__getitem__(row)

        def loss(trainer, model, inputs):
            return log.append("loss") or model(**inputs).loss

        collate = relabelled(lambda ids: log.append("collator") or mostly_masked(ids))
        options = scheduled(*[lambda step: log.append("rate") or 1.0] * 2)
        options |= {"data": Rows(kit.examples()), "cls": kit.with_loss(loss)}
        run(callback=callback, collator=collate, **options)
        return log

    assert calls(SanityCheckCallback()) == calls(transformers.TrainerCallback())


EVENTS = [name for name in vars(Rule) if not name.startswith("_") and name != "after_call"]


@pytest.mark.filterwarnings("error:.*SanityCheckCallback")
@pytest.mark.parametrize("event", EVENTS)
def test_an_error_of_its_own_only_turns_it_off(event, monkeypatch, caplog):
    monkeypatch.setattr(Weights, event, lambda *_: 1 / 0)
    assert run(**without_targets()).state.global_step == 24
    assert caplog.text.count("is off for the rest of this run") == 1
    assert "ZeroDivisionError" in caplog.text
    assert not any(GLOBAL_STEP_HOOKS)


def test_a_run_that_dies_leaves_no_hook():
    with pytest.raises(ZeroDivisionError):
        run(cls=kit.with_loss(lambda *_: 1 / 0))
    assert not any(GLOBAL_STEP_HOOKS)


def test_the_window_counts_the_trainers_steps():
    class InParts(torch.optim.SGD):
        """As ZeRO does, it takes one step of its inner optimizer for each part."""

        def step(self, closure=None):
            for _ in range(30):
                inner.step()

    model = kit.llama()
    inner = torch.optim.SGD(model.parameters(), 1e-4)
    with pytest.raises(RuntimeError, match="no longer finite"):
        run(more=spoil_at(19), **with_optimizer(InParts, model))


def test_after_its_window_it_waits_for_the_device_no_more(simulated_device):
    from trainer_plugins.simulator import counts

    def late_syncs(callback):
        seen = []
        trainer = kit.trainer(simulated_device, max_steps=24, callbacks=[callback])
        trainer.add_callback(kit.EachStep(lambda model, step: seen.append(counts.syncs)))
        trainer.train()
        return seen[23] - seen[20]

    assert late_syncs(SanityCheckCallback()) == late_syncs(transformers.TrainerCallback())


def test_without_strict_it_logs_once_and_goes_on(caplog):
    callback = pickle.loads(pickle.dumps(SanityCheckCallback(strict=False)))
    trainer = run(callback=callback, **without_targets())
    assert (trainer.state.global_step, caplog.text.count("masks every token")) == (24, 1)


def test_a_comment_accepts_the_finding():
    loss = kit.with_loss(a_root_of_zero)
    trainer = kit.trainer(kit.CPU, cls=loss, callbacks=[SanityCheckCallback()])
    assert trainer.train().global_step == 3  # trainer-plugins: ignore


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
        with pytest.raises(RuntimeError, match="finite") if stops else contextlib.nullcontext():
            run(callback=callback, cls=kit.with_loss(a_root_of_zero), max_steps=3)


@pytest.mark.parametrize(
    ("text", "words"),
    [("sanity_check: {stict: no}", "did you mean 'strict'"), ("sanity-check: on", "sanity_check")],
)
def test_a_misspelt_key_is_refused(text, words, tmp_path):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ValueError, match=words):
        SanityCheckCallback.from_yaml(path)
