"""Runs a file's `scenario_*` functions on two ranks, in one launch, as separate tests."""

import functools
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

import kit


def names(namespace):
    return [name.removeprefix("scenario_") for name in namespace if name.startswith("scenario_")]


def each_on_two_gpus(namespace):
    """Marks a test that takes each scenario's `name`, and needs two CUDA devices."""

    def mark(test):
        each = pytest.mark.parametrize("name", names(namespace))
        return pytest.mark.gpu(pytest.mark.cuda(kit.needs_two_gpus(each(test))))

    return mark


def run_all(namespace, *args):
    outcomes = {}
    for name in names(namespace):
        try:
            namespace[f"scenario_{name}"](*args)
            outcomes[name] = None
        except pytest.skip.Exception as skip:
            outcomes[name] = {"skip": skip.msg}
        except (Exception, pytest.fail.Exception):
            outcomes[name] = {"error": traceback.format_exc()}
            traceback.print_exc()
        Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(outcomes))


@functools.cache
def _launch(file, **environment):
    with tempfile.TemporaryDirectory() as directory:
        done = kit.torchrun(file, directory, **environment)
        return [json.loads(path.read_text()) for path in Path(directory).glob("[01]")], done.stderr


def assert_passes(file, name, **environment):
    ranks, log = _launch(file, **environment)
    assert [name in outcomes for outcomes in ranks] == [True, True], log
    for outcome in filter(None, (outcomes[name] for outcomes in ranks)):
        if "skip" in outcome:
            pytest.skip(outcome["skip"])
        pytest.fail(outcome["error"], pytrace=False)
