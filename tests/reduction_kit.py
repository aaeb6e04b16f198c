"""One SGD step on 8 samples of unequal length, through a trainer and from the definition."""

import pytest
import torch
import torch.nn.functional as F
import trl_kit

import kit
from trainer_plugins import DevicePlacementCallback

SAMPLES = kit.examples(8, ragged=True)


def expected_step(reduction):
    model, total, weight = kit.llama(), 0, 0
    for sample in SAMPLES:
        ids = sample["input_ids"]
        count = len(ids) - 1
        each = {"token": 1, "sample": 1 / count, "square": count**-0.5}[reduction]
        total += each * F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        weight += each * count
    (total / weight).backward()
    return (total / weight).item(), [p.grad for p in model.parameters()]


def flatten(rows):
    ids = torch.cat([row["input_ids"] for row in rows])[None]
    positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


def trainer_step(layout, reduction, device, size, accumulation):
    callbacks = [DevicePlacementCallback(loss_reduction=reduction)]
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    settings |= {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    if layout.startswith("sft"):
        data = pytest.importorskip("datasets").Dataset.from_list(
            [{"input_ids": s["input_ids"].tolist()} for s in SAMPLES]
        )
        packing = {"padding_free": True, "max_length": None} if layout == "sft_packed" else {}
        args = kit.arguments(device, trl_kit.trl_class("SFTConfig"), **settings, **packing)
        trainer = trl_kit.trl_class("SFTTrainer")(
            kit.llama(), args, None, data, processing_class=kit.tokenizer(), callbacks=callbacks
        )
    else:
        collator = flatten if layout == "packed" else kit.collate
        trainer = kit.trainer(
            device, collator=collator, data=SAMPLES, callbacks=callbacks, **settings
        )
    loss = kit.trained(trainer)[0]
    pairs = zip(kit.llama().parameters(), trainer.model.parameters(), strict=True)
    return loss, [(before - after.cpu()).detach() for before, after in pairs]


def assert_step_matches_the_definition(layout, reduction, device, size, accumulation):
    actual = trainer_step(layout, reduction, device, size, accumulation)
    torch.testing.assert_close(actual, expected_step(reduction), rtol=1e-3, atol=1e-5)
