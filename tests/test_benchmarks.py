import os

import pytest

import kit


@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_the_benchmarks_run(where):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if where == "cuda" else ""
    rounds = 20 if where == "cuda" else 1
    done = kit.python(
        "-m",
        "benchmarks",
        "--rounds",
        rounds,
        "step",
        "place",
        "repair",
        CUDA_VISIBLE_DEVICES=visible,
    )
    print(done.stdout)
    assert (done.returncode, f"step on {where}" in done.stdout) == (0, True), done.stderr
