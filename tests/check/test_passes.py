"""A pass over a loader gives the job the right batches after its cut. No process is started."""

import contextlib
import math
import random

import pytest
import torch
from torch.utils.data import DataLoader

from trainer_plugins._rehearsal.check.job.rows.passes import Pass, PassPlan
from trainer_plugins._rehearsal.check.job.rows.sources import Budget
from trainer_plugins._rehearsal.check.job.rows.traits import Measure, traits_of


def pass_over(values, size, head, **plan):
    """The pass after its first `head` batches, cut. It is fed as `Rows` would feed it."""
    loader = DataLoader(torch.tensor(values)[:, None], size)
    current, sampler = Pass(loader, "train.py:1#1/1", traits_of), iter(loader.batch_sampler)
    current.follow(PassPlan(is_training=True, **plan), lambda stack: None)
    current.connect(lambda: loader.dataset[current.on_indices(next(sampler), sampler)], [])
    for _ in range(head):
        current.read()
    budget = Budget(math.inf, math.inf, current.plan.reach, lambda rows: None)
    current.cut(sorted(current.pick(budget, set(Measure))), current.count)
    return current


def rest_of(current):
    batches = []
    with contextlib.suppress(StopIteration):
        while True:
            batches.append(current.read().flatten().tolist())
    return batches


def with_outliers(**places):
    values = [5] * 41
    for name, place in places.items():
        values[place] = {"high": 9, "low": 0}[name]
    return values


def test_the_extremes_and_the_last_batch_follow_the_cut():
    current = pass_over(with_outliers(high=20, low=31), 2, head=3)
    assert (current.tail, current.has_more) == ([10, 15, 20], True)
    assert rest_of(current) == [[9, 5], [5, 0], [5]]
    assert (current.has_ended, current.has_more, current.count) == (True, False, 6)


def test_rows_that_the_real_run_never_reaches_are_not_picked():
    assert rest_of(pass_over(with_outliers(high=8, low=31), 2, head=3, reach=10)) == [[9, 5]]


def test_a_reader_that_cannot_take_the_end_gets_ordinary_batches_up_to_the_real_length():
    batches = rest_of(pass_over(with_outliers(high=20), 2, head=3, ends=False))
    assert batches == [[9, 5], [5], *[[5, 5]] * 16]


def test_each_pick_is_repeated_and_can_end_a_step():
    current = pass_over(with_outliers(high=20), 2, head=4, copies=2, step_size=4, ends_steps=True)
    assert current.tail == [None, None, 10, 10, None, None, 20, 20]


def test_under_a_cap_the_unusual_row_of_the_real_batch_runs():
    current = pass_over(with_outliers(high=21), 2, head=2, real_size=8)
    assert (current.tail, rest_of(current)) == ([2, 5], [[5, 9], [5]])


@pytest.mark.parametrize("seed", range(20))
def test_every_extreme_runs_and_never_more_batches_than_the_epoch_has(seed):
    draw = random.Random(seed)
    values, size = (
        [draw.randrange(-50, 50) for _ in range(draw.randint(20, 90))],
        draw.randint(1, 5),
    )
    current = pass_over(values, size, 2, has_a_last_step=True, step_size=draw.randint(1, 4))
    seen = values[: 2 * size] + [value for batch in rest_of(current) for value in batch]
    assert (min(seen), max(seen)) == (min(values), max(values))
    assert current.count <= math.ceil(len(values) / size)
