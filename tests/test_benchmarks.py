import os
import re

import pytest

import kit


@pytest.mark.gpu
@pytest.mark.skipif("HOLLOW_CUDA" not in os.environ, reason="it times the host on hollow CUDA")
def test_the_host_benchmarks_run():
    hollow = {"HOLLOW_NO_DATA": "1", "HOLLOW_READS_TRUE": "1", "HOLLOW_MIB": "400000"}
    done = kit.python(
        "-m", "benchmarks", "--rounds", 1, "plain_loop", CUDA_VISIBLE_DEVICES="0", **hollow
    )
    assert re.search(r"plain_loop +\d\.\d{3} ", done.stdout), done.stderr


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.cuda]),
    ],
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
