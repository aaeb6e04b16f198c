"""The sums of a step's samples tell other samples apart, and ignore how they were batched."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from trainer_plugins._rehearsal.align.samples import Samples


def rows_of(seed, has_text):
    torch.manual_seed(seed)
    lengths = torch.randint(2, 40, (8,)).tolist()
    name = "input_ids" if has_text else "items"
    return [
        {name: torch.randint(1, 99, (n,)), "sound": torch.randn(n, 3), "pixels": torch.randn(4, 4)}
        for n in lengths
    ]


def summed(rows, batch_size):
    total = Samples()
    for start in range(0, len(rows), batch_size):
        part, batch = Samples(), rows[start : start + batch_size]
        padded = {key: pad_sequence([row[key] for row in batch], True) for key in batch[0]}
        if "input_ids" in padded:
            padded["attention_mask"] = padded["input_ids"] > 0
            padded["position_ids"] = torch.ones_like(padded["input_ids"]).cumsum(1)
        part.add(padded)
        total.join(part)
    return total


@pytest.mark.parametrize("has_text", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_neither_order_nor_padding_counts(seed, has_text):
    rows = rows_of(seed, has_text)
    whole, parts = summed(rows, 8), summed(rows[::-1], 1 + seed)
    assert (whole.tokens == parts.tokens, whole.has_other_features(parts)) == (True, False)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("pixels", torch.fliplr),
        ("pixels", torch.t),
        ("sound", lambda sound: sound * 1.1),
        ("items", lambda items: items + 1),
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_a_change_of_one_row_counts(seed, key, change):
    rows = rows_of(seed, has_text=False)
    changed = [rows[0] | {key: change(rows[0][key])}, *rows[1:]]
    assert summed(rows, 4).has_other_features(summed(changed, 4))
