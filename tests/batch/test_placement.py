import argparse
import collections
import dataclasses
import random
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding, BatchFeature

from trainer_plugins import place
from trainer_plugins._placement.batch.placement import kept_patterns
from trainer_plugins.simulator import counts

Pair = collections.namedtuple("Pair", "item other")


@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object
    derived: int = dataclasses.field(init=False, default=3)


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


class Movable:
    def __init__(self, item, lengths=None):
        self.item, self.lengths = item, lengths

    def to(self, device):
        self.item = place(self.item, device)
        self.lengths = self.lengths if self.lengths is None else self.lengths.to(device)
        return self


def by_key(container):
    return container["item"]


def by_name(container):
    return container.item


def by_position(container):
    return container[0]


CONTAINERS = {
    "dict": (lambda x: {"item": x, 1: None}, by_key),
    "ordered": (lambda x: collections.OrderedDict(item=x), by_key),
    "defaultdict": (lambda x: collections.defaultdict(list, item=x), by_key),
    "proxy": (lambda x: types.MappingProxyType({"item": x}), by_key),
    "encoding": (lambda x: BatchEncoding({"item": x}), by_key),
    "feature": (lambda x: BatchFeature({"item": x}), by_key),
    "list": (lambda x: [x, "text"], by_position),
    "tuple": (lambda x: (x, 2), by_position),
    "deque": (lambda x: collections.deque([x], maxlen=2), by_position),
    "namedtuple": (lambda x: Pair(x, None), by_name),
    "frozen": (Frozen, by_name),
    "slotted": (Slotted, by_name),
    "namespace": (lambda x: types.SimpleNamespace(item=x), by_name),
    "argparse": (lambda x: argparse.Namespace(item=x), by_name),
    "own_to": (Movable, by_name),
}


@pytest.mark.parametrize("innermost", CONTAINERS)
def test_any_nesting_keeps_its_types_and_leaves_the_input_alone(innermost, device):
    draw = random.Random(innermost)
    for depth in range(6):
        kinds = [innermost, *draw.choices(list(CONTAINERS), k=depth)]
        original = batch = torch.arange(3, dtype=torch.int16)
        for kind in kinds:
            batch = CONTAINERS[kind][0](batch)
        placed = place(batch, device)
        for kind in reversed(kinds):
            assert type(placed) is type(batch), kinds
            placed, batch = (CONTAINERS[kind][1](value) for value in (placed, batch))
        assert batch is original
        assert (placed.device, placed.dtype, placed.tolist()) == (device, torch.int16, [0, 1, 2])


def test_settings_of_containers_survive(device):
    one = torch.ones(1)
    placed = place(
        [collections.deque([one], 4), collections.defaultdict(int, a=one), Frozen(one)], device
    )
    assert (placed[0].maxlen, placed[1].default_factory, placed[2].derived) == (4, int, 3)


def test_shared_references_stay_shared_and_are_copied_once(simulated_device):
    ids = torch.ones(2)
    inner = [ids]
    placed = place({"a": ids, "b": inner, "c": inner, "d": Frozen(ids)}, simulated_device)
    assert placed["a"] is placed["b"][0] is placed["d"].item
    assert placed["b"] is placed["c"]
    assert counts.copies == 1


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(device):
    packed = place(pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False), device)
    assert packed.data.device == packed.sorted_indices.device == device
    assert packed.batch_sizes.is_cpu


def test_kept_names_match_at_any_depth_and_are_never_copied(simulated_device):
    one = torch.ones(1)
    batch = {"cu_q": one, "x": [{"cu_k": [one]}, Pair(one, one), Frozen(one), Movable(None, one)]}
    placed = place(batch, simulated_device, keep_on_host=["cu_*", "item", "other", "lengths"])
    assert placed["cu_q"] is placed["x"][0]["cu_k"][0] is one
    assert placed["x"][3].lengths.is_cpu
    assert counts.copies == 0


def test_a_tensor_under_a_kept_and_another_name_is_in_both_places(device):
    one = torch.ones(1)
    placed = place({"kept": one, "moved": one, "back": one.to(device)}, device, ["kept", "back"])
    assert [value.is_cpu for value in placed.values()] == [True, False, True]


def test_a_single_glob_is_not_split_into_letters(device):
    assert not place({"a": torch.ones(1)}, device, "a_*")["a"].is_cpu


def test_an_npu_keeps_cu_seq_lens_by_default():
    assert kept_patterns(types.SimpleNamespace(type="npu"), ()) == ("cu_seq_lens*",)
    assert kept_patterns(torch.device("cuda"), ()) == ()


def test_a_cycle_or_too_deep_a_batch_is_explained(device):
    cycle, deep = {}, torch.ones(1)
    cycle["self"] = cycle
    for _ in range(100):
        deep = [deep]
    place(deep, device)
    for batch in (cycle, [[deep]]):
        with pytest.raises(ValueError, match="contains itself, or nests more than 100"):
            place(batch, device)
