"""Reading a run's values gives exact answers, at little cost to the device."""

import math

import pytest
import torch

from trainer_plugins._sanity.rules.values import not_finite

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_found_among_any_dtypes(bad):
    sound = [torch.ones(3, dtype=dtype) for dtype in DTYPES]
    broken = [torch.tensor([1, bad], dtype=dtype) for dtype in (*DTYPES, torch.complex64)]
    assert [*map(id, not_finite([*sound, None, *broken]))] == [*map(id, broken)]


def test_finite_values_whose_sum_overflows_are_finite():
    assert not not_finite(torch.full([9], torch.finfo(dtype).max, dtype=dtype) for dtype in DTYPES)
