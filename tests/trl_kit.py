"""Tiny TRL trainers. Each builder skips its test where TRL or that trainer is missing."""

import pytest

import kit


def trl_class(name):
    trl = pytest.importorskip("trl")
    if not hasattr(trl, name):
        pytest.skip(f"TRL {trl.__version__} has no {name}")
    return getattr(trl, name)


def _build(prefix, columns, device, callbacks, cls=None, model=None, options=None, **changes):
    args = kit.arguments(device, trl_class(f"{prefix}Config"), **changes)
    data = pytest.importorskip("datasets").Dataset.from_dict(columns)
    return (cls or trl_class(f"{prefix}Trainer"))(
        model=model or kit.llama(),
        args=args,
        train_dataset=data,
        callbacks=callbacks,
        **{"processing_class" if has_processing_class() else "tokenizer": kit.tokenizer()},
        **options or {},
    )


def has_processing_class():
    return not hasattr(pytest.importorskip("trl"), "PPOv2Trainer") or not hasattr(
        trl_class("PPOTrainer"), "step"
    )


def sft(device, callbacks, **changes):
    return _build(
        "SFT", {"text": kit.texts()}, device, callbacks, dataset_text_field="text", **changes
    )


def dpo(device, callbacks, **changes):
    columns = {"prompt": kit.texts(8), "chosen": [" device"] * 8, "rejected": [" host"] * 8}
    options = {"ref_model": kit.llama()} | changes.pop("options", {})
    return _build("DPO", columns, device, callbacks, options=options, **changes)


def letters(completions, **kwargs):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def grpo(device, callbacks, reward=letters, **changes):
    changes |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.0}
    options = {"reward_funcs": reward}
    return _build("GRPO", {"prompt": kit.texts(8)}, device, callbacks, options=options, **changes)


BUILDERS = {"sft": sft, "dpo": dpo, "grpo": grpo}
