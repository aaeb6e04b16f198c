"""A loop over settings, folds or files runs each of its items, or the coverage names it."""

import pytest
from steering_kit import Run
from test_whole_run import LOOP

slow = pytest.mark.slow
INNER = "\n    note(item)\n    for epoch in range(100):\n        step()"


def left_out(run):
    return [name for name in run.steering.branches.not_taken if name.startswith("some items")]


@pytest.mark.parametrize(
    "items",
    [
        "'abcdefgh'",
        "[8, 16, 24, 32, 40, 48, 32, 16]",
        "(2**n for n in range(9))",
        "enumerate('abcdefgh')",
        "range(len('abcdefgh'))",
        "itertools.product([0.1, 0.2, 0.3], [0, 1, 2])",
    ],
)
def test_each_item_of_a_series_runs_as_it_is(items, tmp_path):
    body = f"for item in {items}:{INNER}"
    steered, real = Run(body, tmp_path, affords=200), Run(body, tmp_path, is_steered=False)
    assert steered.log == real.log
    assert steered.steps < 8 * len(real.log)
    assert not left_out(steered)


@pytest.mark.parametrize("items", ["'abcdefgh'", "(letter for letter in 'abcdefgh')"])
def test_a_series_that_is_too_costly_is_named(items, tmp_path):
    run = Run(f"for item in {items}:{INNER}", tmp_path, affords=15)
    assert 2 < len(run.log) < 8
    assert left_out(run) == [f"some items of `{items}` at train.py:9"]


def test_a_series_that_once_ran_whole_is_not_named(tmp_path):
    body = "for round in range(50):\n for item in 'abcdef':" + INNER
    run = Run(body, tmp_path, affords=40)
    assert run.log[:6] == [*"abcdef"]
    assert not left_out(run)


def test_a_loop_over_epochs_is_no_series(tmp_path):
    run = Run(f"for item in range(50):{INNER}", tmp_path, affords=200)
    assert len(run.log) < 8
    assert not left_out(run)


@slow
@pytest.mark.exhaustive
def test_a_count_of_runs_that_each_make_an_optimizer_is_a_series(check):
    _, findings = check(f"""{LOOP}
        large = torch.ones(40_000_000).cuda()
        for seed in range(12):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            bias = torch.zeros(3, device=("cuda " * 6 + "cpu " + "cuda " * 5).split()[seed])
            for a, b in DataLoader(TensorDataset(x[:800], y[:800]), 8):
                step(a, b), large.sum(), model(a.cuda()) + bias
        """)
    assert [finding["kind"] for finding in findings] == ["operation"]


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("role", ["training", "evaluation"])
def test_each_of_many_sets_of_one_size_is_surveyed(role, check):
    _, (finding,) = check(
        f"""{LOOP}
        rows = []  # One list stands for the lists that Python makes at the address of a freed one.
        def read(number):
            rows[:] = [(row % 10, 3 * ((number, row) == (8, 1_501))) for row in range(2_000)]
            for a, b in DataLoader(rows, 8):
                if {role == "training"}:
                    step(a, b)
                else:
                    torch.nn.functional.cross_entropy(model.eval()(a.cuda()), b.cuda())
        for number in [*range(10)]:
            read(number)
        """,
        "--rows=all",
    )
    assert finding["subject"] == f"row 1501 of the {role} set"
