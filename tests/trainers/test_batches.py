"""Batches on their way through real loaders and trainers."""

import collections
import copy
import dataclasses
import io
import pickle
from unittest import mock

import pytest
import torch
from accelerate import dispatch_model
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset
from transformers import DataCollatorWithPadding

import kit
from trainer_plugins import DeviceCollator, DevicePlacementCallback, attach, place
from trainer_plugins._placement.batch.placement import keeps, kept_patterns
from trainer_plugins.simulator import counts

Span = collections.namedtuple("Span", "start stop")


@dataclasses.dataclass(frozen=True)
class Extras:
    scale: torch.Tensor


def with_lengths(rows):
    return kit.collate(rows) | {"lengths": torch.tensor([6] * len(rows))}


def with_extras(rows):
    return with_lengths(rows) | {"extras": Extras(torch.full((2,), 0.5))}


def loss_needing_host_lengths(trainer, model, inputs):
    assert inputs.pop("lengths").is_cpu, "the kernel needs lengths on the CPU"
    extras = inputs.pop("extras", None)
    loss = model(**inputs).loss
    assert extras is None or extras.scale.device == loss.device, "not on the same device"
    return loss


def build(device, callbacks=None, collator=with_extras, **changes):
    cls = kit.with_loss(loss_needing_host_lengths)
    return kit.trainer(device, cls=cls, collator=collator, callbacks=callbacks, **changes)


def test_the_callback_places_what_trainer_leaves_behind_and_says_so(device):
    (finding,) = kit.assert_repaired(build, device, keep_on_host="length*")
    assert (finding.kind, finding.function, finding.file) == ("batch", "with_extras", __file__)
    assert "Extras" in finding.problem


def test_containers_on_which_trainer_raises(device):
    def collator(rows):
        one = torch.ones(1)
        odd = [Span(one, one), collections.defaultdict(list, a=one), pack_sequence([one])]
        return kit.collate(rows) | {"odd": odd}

    def loss(trainer, model, inputs):
        span, groups, packed = inputs.pop("odd")
        assert span.stop.device == groups["a"].device == packed.data.device == device
        assert packed.batch_sizes.is_cpu
        return model(**inputs).loss

    trainer = kit.trainer(device, cls=kit.with_loss(loss), collator=collator)
    with pytest.raises(TypeError):
        trainer.train()
    with attach(trainer) as plugin:
        assert kit.trained(trainer) == pytest.approx(
            kit.trained(kit.trainer(kit.CPU, cls=kit.with_loss(lambda t, m, i: m(**i).loss))),
            rel=1e-3,
        )
    assert [finding.kind for finding in plugin.report.findings] == ["batch"]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_collator_alone_places_and_keeps(workers, pinned, device):
    expected = kit.trained(build(kit.CPU))
    collator = DeviceCollator(with_extras, keep_on_host=["lengths"])
    trainer = build(
        device, collator=collator, dataloader_num_workers=workers, dataloader_pin_memory=pinned
    )
    assert kit.trained(trainer) == pytest.approx(expected, rel=1e-3)


def test_a_wrapped_collator_is_no_finding(device):
    callback = DevicePlacementCallback(keep_on_host=["lengths"], strict=True)
    build(device, [callback], DeviceCollator(with_extras), dataloader_num_workers=1).train()
    assert not callback.report.findings


@pytest.mark.parametrize("way", ["callback", "collator"])
def test_a_kept_key_costs_no_copy(way, simulated_device):
    def copies(trainer):
        counts.reset()
        trainer.train()
        return counts.copies

    cls = kit.with_loss(lambda trainer, model, inputs: model(**inputs).loss)
    without_the_key = copies(kit.trainer(simulated_device, cls=cls))
    if way == "callback":
        trainer = build(
            simulated_device, [DevicePlacementCallback(keep_on_host="lengths")], with_lengths
        )
    else:
        trainer = build(
            simulated_device, collator=DeviceCollator(with_lengths, keep_on_host="lengths")
        )
    assert copies(trainer) == without_the_key


@pytest.mark.parametrize(
    ("workers", "context", "pinned"),
    [(0, None, False), (0, None, True), (1, "fork", False), (1, "fork", True), (1, "spawn", True)],
)
def test_a_plain_loader_gives_placed_batches(workers, context, pinned, device):
    collator = DeviceCollator(torch.utils.data.default_collate, device)
    options = {"num_workers": workers, "multiprocessing_context": context, "pin_memory": pinned}
    (batch,) = DataLoader([{"x": 1}, {"x": 2}], 2, collate_fn=collator, **options)
    assert (type(batch), batch["x"].device, batch["x"].tolist()) == (dict, device, [1, 2])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_around_ours_gets_a_real_batch(workers, device):
    inner = DeviceCollator(with_lengths, keep_on_host="lengths")
    assert kit.trained(
        build(device, collator=lambda rows: dict(inner(rows)), dataloader_num_workers=workers)
    )


class Stream(IterableDataset):
    def __iter__(self):
        return iter(kit.examples())


def test_with_dispatched_batches_a_kept_key_is_copied_back(device):
    def dispatched(device, callbacks):
        return build(device, callbacks, with_lengths, data=Stream())

    assert not kit.assert_repaired(dispatched, device, keep_on_host=["lengths"])
    trainer = build(
        device, collator=DeviceCollator(with_lengths, keep_on_host="lengths"), data=Stream()
    )
    with pytest.warns(UserWarning, match="dispatch_batches"), pytest.raises(AssertionError):
        trainer.train()


def test_a_loader_that_the_user_iterates_keeps_keys_too(device):
    trainer = build(device, collator=with_lengths)
    with attach(trainer, keep_on_host="lengths"):
        batch = next(iter(trainer.get_train_dataloader()))
    assert batch["lengths"].is_cpu
    assert batch["lengths"].to(device).device == batch["labels"].device == device
    saved = io.BytesIO()
    torch.save(batch["lengths"], saved)
    assert b"trainer_plugins" not in saved.getvalue()


def test_copies_follow_accelerates_non_blocking_setting(device):
    seen = set()

    class Spy(torch.Tensor):
        def to(self, *args, **kwargs):
            seen.add(kwargs.get("non_blocking"))
            return self.as_subclass(torch.Tensor).to(*args, **kwargs)

    def collator(rows):
        return {name: value.as_subclass(Spy) for name, value in kit.collate(rows).items()}

    for wrapped in (collator, DeviceCollator(collator)):
        settings = {"accelerator_config": {"non_blocking": True}, "dataloader_pin_memory": False}
        kit.trainer(
            device, collator=wrapped, callbacks=[DevicePlacementCallback()], **settings
        ).train()
    assert seen == {True}


def test_a_collator_that_returns_device_tensors_survives_pinning(device):
    def pinned(device, callbacks):
        def collator(rows):
            return {name: value.to(device) for name, value in kit.collate(rows).items()}

        return kit.trainer(device, collator=collator, callbacks=callbacks)

    assert kit.assert_repaired(pinned, device, fails_with="cannot pin")[0].operation == "pin_memory"


def test_the_collator_stands_in_for_the_one_it_wraps(device):
    inner = DataCollatorWithPadding(kit.tokenizer())
    collator = DeviceCollator(inner, device, keep_on_host="attention_mask")
    collator.pad_to_multiple_of = 4
    assert (inner.pad_to_multiple_of, collator.tokenizer) == (4, inner.tokenizer)
    for twin in (
        collator,
        pickle.loads(pickle.dumps(collator)),
        copy.deepcopy(collator),
        DeviceCollator(collator),
    ):
        assert isinstance(twin, DataCollatorWithPadding)
        assert isinstance(twin, DeviceCollator)
        batch = twin([{"input_ids": [5]}])
        assert (batch.input_ids.device, batch.input_ids.shape) == (device, (1, 4))
        assert batch.attention_mask.is_cpu


def test_the_collator_must_be_callable():
    with pytest.raises(TypeError, match="trainer.data_collator"):
        DeviceCollator(None)


def test_a_kept_key_that_comes_first_leaves_a_split_models_outputs_alone(device, second_device):
    def logits_device(**options):
        model, seen = dispatch_model(kit.llama(), {"model": 0, "lm_head": 1}), set()
        model.register_forward_hook(lambda _, args, output: seen.add(output.logits.device))
        callbacks = [DevicePlacementCallback(**options)]

        def collate(rows):
            return {"lengths": torch.ones(2), **kit.collate(rows)}

        kit.trainer(device, model=model, collator=collate, callbacks=callbacks).train()
        return seen

    assert logits_device(keep_on_host="lengths") == logits_device() == {device}


@pytest.mark.cuda
def test_keeping_what_flash_attention_needs_is_warned_of(device):
    callback = DevicePlacementCallback(keep_on_host="cu_seq_lens*")
    trainer = kit.trainer(device, callbacks=[callback])
    trainer.model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.warns(UserWarning, match="flash attention needs"):
        trainer.get_train_dataloader()


def test_a_pattern_with_an_exclamation_mark_is_an_exception(device):
    batch = place(dict.fromkeys(["a1", "a2", "b"], torch.ones(1)), device, "a*, !a2")
    assert [tensor.is_cpu for tensor in batch.values()] == [True, False, False]
    assert not keeps(kept_patterns(mock.Mock(type="npu"), ("!cu_seq_lens*",)), "cu_seq_lens_q")
