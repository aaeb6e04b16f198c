"""Repairs in transformers' own trainers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from transformers import TrainerCallback

import kit
from kit import EachStep, Scaled, Weighted
from trainer_plugins import DeviceMismatchError, DevicePlacementCallback, attach


@pytest.mark.parametrize("accumulation", [1, 2])
def test_host_logps_meet_device_weights(accumulation, device):
    def build(device, callbacks):
        return kit.trainer(
            device, cls=Weighted, callbacks=callbacks, gradient_accumulation_steps=accumulation
        )

    (finding,) = kit.assert_repaired(build, device)
    assert (finding.count, finding.function, finding.library) == (
        3 * accumulation,
        "weighted_loss",
        None,
    )


@pytest.mark.parametrize("way", ["constructor", "add_callback", "class", "handler", "attach"])
@pytest.mark.parametrize("method", ["train", "evaluate", "predict"])
def test_each_way_in_covers_each_method_from_its_first_batch(way, method, device):
    def run(trainer):
        if method == "train":
            return kit.trained(trainer)
        if method == "evaluate":
            return [trainer.evaluate()["eval_loss"]]
        return [trainer.predict(kit.examples()).metrics["test_loss"]]

    def build(device, callbacks):
        trainer = kit.trainer(
            device, cls=Weighted, callbacks=callbacks if way == "constructor" else None
        )
        for callback in callbacks:
            if way == "add_callback":
                trainer.add_callback(callback)
            elif way == "class":
                trainer.add_callback(type(callback))
            elif way == "handler":
                trainer.callback_handler.add_callback(callback)
            elif way == "attach":
                attach(trainer)
        return trainer

    kit.assert_repaired(build, device, run=run)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_users_layer_in_a_stock_model_that_goes_wrong_late(checkpointing, device):
    def build(device, callbacks):
        model = kit.llama()
        layer = model.model.layers[1].mlp = Scaled(model.model.layers[1].mlp, start=4)
        callbacks = [*callbacks, EachStep(lambda model, step: setattr(layer, "step", step))]
        return kit.trainer(
            device,
            model=model,
            callbacks=callbacks,
            max_steps=6,
            gradient_checkpointing=checkpointing,
        )

    (finding,) = kit.assert_repaired(build, device)
    assert finding.count == (4 if checkpointing else 2)


class Ramp(nn.Module):
    def forward(self, x):
        return x * torch.linspace(1, 2, x.shape[-1])


SCALE = torch.linspace(1, 2, 16)
LATE_CHANGES = {
    "hook": lambda mlp: mlp.register_forward_hook(lambda module, args, output: output * SCALE),
    "child": lambda mlp: setattr(mlp, "down_proj", Scaled(mlp.down_proj)),
    "forward": lambda mlp: setattr(mlp, "forward", lambda x: x * SCALE),
    "host_layer": lambda mlp: setattr(mlp, "up_proj", nn.Linear(16, 24).requires_grad_(False)),
    "moved_layer": lambda mlp: mlp.gate_proj.cpu(),
    "assigned_weight": lambda mlp: mlp.up_proj.load_state_dict(
        {"weight": torch.ones(24, 16)}, assign=True
    ),
    "assigned_data": lambda mlp: setattr(mlp.up_proj.weight, "data", torch.ones(24, 16)),
    "first_bias": lambda mlp: setattr(mlp.down_proj, "bias", nn.Parameter(SCALE, False)),
    "parametrization": lambda mlp: nn.utils.parametrize.register_parametrization(
        mlp.up_proj, "weight", Scaled(nn.Identity())
    ),
    "class": lambda mlp: setattr(mlp.act_fn, "__class__", Ramp),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_a_stock_model_that_is_changed_after_it_was_trusted(change, device):
    def build(device, callbacks):
        model = kit.llama()
        mlp = model.model.layers[0].mlp.requires_grad_(False)
        late = EachStep(lambda model, step: step == 3 and LATE_CHANGES[change](mlp))
        return kit.trainer(device, model=model, callbacks=[*callbacks, late], max_steps=5)

    assert len(kit.assert_repaired(build, device)) == 1


def shift_on_the_host(norm):
    norm.running_mean = torch.ones(16)


@pytest.mark.parametrize("change", [shift_on_the_host, nn.Module.cpu])
def test_a_buffer_that_leaves_the_device_after_it_was_trusted(change, device):
    def build(device, callbacks):
        model = kit.llama()
        norm = nn.BatchNorm1d(16, affine=False)
        model.model.norm = nn.Sequential(nn.Flatten(0, 1), norm, nn.Unflatten(0, (2, 6)))
        late = EachStep(lambda model, step: step == 3 and change(norm))
        return kit.trainer(device, model=model, callbacks=[*callbacks, late], max_steps=5)

    assert len(kit.assert_repaired(build, device)) == 1


@pytest.mark.parametrize("owner", ["class", "instance"])
def test_a_forward_that_is_replaced_after_it_was_trusted(owner, device, monkeypatch):
    def build(device, callbacks):
        monkeypatch.undo()
        model = kit.llama()
        norm = model.model.norm
        if owner == "class":
            change = type(norm), "forward", Ramp.forward
        else:
            norm.forward = norm.forward  # as mixed precision and accelerate's hooks leave it
            change = norm, "forward", Ramp().forward
        late = EachStep(lambda model, step: step == 3 and monkeypatch.setattr(*change))
        return kit.trainer(device, model=model, callbacks=[*callbacks, late], max_steps=5)

    assert len(kit.assert_repaired(build, device)) == 1


def with_old_weights(model, ids, device):
    weights = {"model.norm.weight": SCALE.to(device)}
    return torch.func.functional_call(model, weights, (ids,)).logits


def with_a_prefix(model, ids, device):
    cache = transformers.DynamicCache()
    for layer in range(2):
        cache.update(*torch.ones(2, 2, 2, 3, 8, device=device), layer)
    return model(ids, past_key_values=cache).logits


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("call", [with_old_weights, with_a_prefix])
def test_host_tensors_that_reach_a_trusted_model_indirectly(call, device):
    def loss(trainer, model, inputs):
        ids = inputs["input_ids"]
        with torch.no_grad():
            target = call(model, ids, kit.CPU if trainer.state.global_step > 2 else ids.device)
        return (model(ids).logits - target - 1).square().mean()

    def build(device, callbacks):
        return kit.trainer(device, cls=kit.with_loss(loss), callbacks=callbacks, max_steps=6)

    assert kit.assert_repaired(build, device)


def test_a_library_function_that_the_user_replaced(device, monkeypatch):
    module, steps = transformers.models.llama.modeling_llama, []
    monkeypatch.setattr(module, "rotate_half", lambda x: x * SCALE[:8] if steps[-1] > 2 else -x)

    def build(device, callbacks):
        steps.append(0)
        callbacks = [*callbacks, EachStep(lambda model, step: steps.append(step))]
        return kit.trainer(device, callbacks=callbacks, max_steps=5)

    assert len(kit.assert_repaired(build, device)) == 1


def test_a_late_host_input_to_a_stock_model_names_the_library_and_the_user(device):
    def loss(trainer, model, inputs):
        ids = inputs["input_ids"]
        return model(input_ids=ids.cpu() if trainer.state.global_step > 2 else ids, labels=ids).loss

    def build(device, callbacks):
        return kit.trainer(device, cls=kit.with_loss(loss), callbacks=callbacks, max_steps=6)

    (finding,) = kit.assert_repaired(build, device)
    assert finding.file.endswith("modeling_llama.py")
    assert (finding.library, finding.count) == (f"transformers {transformers.__version__}", 3)
    assert (finding.user_file, finding.user_line) == (__file__, loss.__code__.co_firstlineno + 2)


def test_a_mismatch_that_first_occurs_at_step_1000(device):
    class Model(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return {
                "loss": (super().forward(x) * (SCALE if self.calls == 1000 else 1)).square().mean()
            }

    def build(device, callbacks):
        torch.manual_seed(0)
        model, data = Model(1, 16), [{"x": torch.ones(1)}] * 2000
        model.calls = 0
        settings = {"max_steps": 1000, "logging_steps": 1000, "optim": "sgd", "max_grad_norm": 0}
        return kit.trainer(
            device, model=model, collator=None, data=data, callbacks=callbacks, **settings
        )

    assert kit.assert_repaired(build, device)[0].count == 1


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


def define_a_function_for(norm):
    class Late(ScaledGradient):
        @staticmethod
        def backward(ctx, gradient):
            return SCALE * gradient

    norm.register_forward_hook(lambda m, a, out: Late.apply(out))


IN_BACKWARD = {
    "new_function": define_a_function_for,
    "function": lambda norm: norm.register_forward_hook(
        lambda m, a, out: ScaledGradient.apply(out)
    ),
    "module_hook": lambda norm: norm.register_full_backward_hook(lambda m, g, _: (g[0] * SCALE,)),
    "tensor_hook": lambda norm: norm.weight.register_hook(lambda gradient: gradient * SCALE),
}


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("change", IN_BACKWARD)
def test_user_code_that_runs_in_backward_only(change, start, device):
    def build(device, callbacks):
        late = EachStep(lambda model, step: step == start and IN_BACKWARD[change](model.model.norm))
        trainer = kit.trainer(device, callbacks=[*callbacks, late], gradient_checkpointing=True)
        late.action(trainer.model, 0)
        return trainer

    assert kit.assert_repaired(build, device)[0].count == 3 - start


def test_other_callbacks_are_covered(device):
    def average(model, step):
        averages.append(torch.zeros(16).lerp_(model.model.norm.weight.detach(), 0.5).sum().item())

    def run(trainer):
        averages.clear()
        trainer.train()
        return list(averages)

    averages = []
    kit.assert_repaired(
        lambda d, callbacks: kit.trainer(d, callbacks=[EachStep(average), *callbacks]),
        device,
        run=run,
    )


def test_a_users_optimizer_is_covered(device):
    class Masked(torch.optim.SGD):
        steps = 0

        def step(self, closure=None):
            self.steps += 1
            if self.steps > 2:
                self.param_groups[0]["params"][0].grad.mul_(SCALE)
            super().step()

    def build(device, callbacks):
        trainer = kit.trainer(device, callbacks=callbacks, max_steps=5)
        trainer.optimizer = Masked(trainer.model.parameters(), lr=0.1)
        return trainer

    assert kit.assert_repaired(build, device)[0].count == 3


def test_seq2seq_with_generation(device):
    class Banning(transformers.LogitsProcessor):
        def __call__(self, ids, scores):
            return scores - torch.arange(kit.VOCABULARY)

    def build(device, callbacks):
        torch.manual_seed(0)
        sizes = {
            "d_model": 8,
            "d_kv": 4,
            "d_ff": 8,
            "num_layers": 1,
            "num_heads": 2,
            "dropout_rate": 0,
        }
        config = transformers.T5Config(vocab_size=kit.VOCABULARY, decoder_start_token_id=0, **sizes)
        args = kit.arguments(
            device, transformers.Seq2SeqTrainingArguments, predict_with_generate=True
        )
        model = transformers.T5ForConditionalGeneration(config)
        return transformers.Seq2SeqTrainer(
            model, args, kit.collate, kit.examples(), callbacks=callbacks
        )

    def run(trainer):
        losses = kit.trained(trainer)
        result = trainer.predict(kit.examples(4), max_new_tokens=3, logits_processor=[Banning()])
        return [*losses, *result.predictions.flatten()]

    assert kit.assert_repaired(build, device, run=run)[0].function == "__call__"


def test_resuming_continues_the_same_run_and_needs_no_plugin_to_load(device):
    settings = {"cls": Weighted, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    first = kit.trainer(device, callbacks=[DevicePlacementCallback()], **settings)
    expected = kit.trained(first)
    checkpoint = Path(first.args.output_dir, "checkpoint-2")
    assert not any(b"trainer_plugins" in file.read_bytes() for file in checkpoint.iterdir())
    second = kit.trainer(device, callbacks=[DevicePlacementCallback()], **settings)
    assert kit.trained(second, resume_from_checkpoint=str(checkpoint)) == pytest.approx(expected)


def test_findings_reach_the_log_once_the_loggers_a_file_and_a_summary(device, caplog, capsys):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(logs["device_repairs"])

    seen = []
    trainer = kit.trainer(device, cls=Weighted, callbacks=[Logger(), DevicePlacementCallback()])
    trainer.train()
    assert caplog.text.count("Fix: move the left operand: logps.to(weights.device)") == 1
    assert seen == kit.history(trainer, ["device_repairs"]) == [1, 2, 3, 3]
    assert capsys.readouterr().err.count("1 device mismatch, 3 repairs") == 1
    (file,) = Path(trainer.args.output_dir).iterdir()
    stored = json.loads(file.read_text())
    assert (file.name, stored["version"], stored["findings"][0]["count"]) == (
        "device_report.json",
        1,
        3,
    )


def test_strict_stops_at_the_first_mismatch(device):
    trainer = kit.trainer(device, cls=Weighted, callbacks=[DevicePlacementCallback(strict=True)])
    with pytest.raises(DeviceMismatchError, match=r"logps.to\(weights.device\)"):
        trainer.train()
    assert trainer.state.global_step == 0
