"""What releases stored still opens. The pickles of stored/ come from three releases."""

import json
import pickle

import pytest
import torch

import kit
from trainer_plugins import DevicePlacementConfig, Finding, Report

STORED = kit.TESTS / "stored"


@pytest.fixture(params=[1, 2])
def load(request):
    return lambda name: pickle.loads((STORED / f"{name}-{request.param}.pickle").read_bytes())


def test_options(load):
    assert load("config") == DevicePlacementConfig(["lengths"], True, 64, "sample")
    assert load("arguments").callback().config == DevicePlacementConfig(strict=True)


def test_a_collator(load):
    batch = load("collator")([{"x": torch.ones(1), "lengths": torch.ones(1)}])
    assert (batch["x"].is_meta, batch["lengths"].is_cpu) == (True, True)


def test_a_callback_keeps_its_findings_and_still_repairs(load, device, tmp_path):
    callback = load("callback")
    (finding,) = callback.report.findings
    assert isinstance(finding, Finding)
    assert (finding.operation, finding.count, finding.subject) == ("mul", 3, None)
    assert all(edit.replacement for edit in finding.edits)
    kit.trainer(device, cls=kit.Weighted, callbacks=[callback]).train()
    callback.report.save(tmp_path / "report.json")
    assert callback.report.repairs == 6


def test_the_sanity_check_keeps_its_option_alone_and_inside_the_other_callback():
    alone, beside = (
        pickle.loads((STORED / f"{name}-3.pickle").read_bytes()) for name in ("sanity", "callback")
    )
    (trainer := kit.trainer(kit.CPU, callbacks=[beside])).train()
    callbacks = trainer.callback_handler.callbacks
    assert [each.strict for each in (alone, *callbacks) if type(each) is type(alone)] == [False] * 2


def test_a_report_keeps_every_field(tmp_path):
    Report._load(STORED / "report-1.json").save(tmp_path / "new.json")
    old, new = (
        json.loads(p.read_text()) for p in (STORED / "report-1.json", tmp_path / "new.json")
    )
    assert new["version"] == old["version"]
    added = {"edits": [], "subject": None, "outcome": "repaired"}
    assert [added | finding for finding in old["findings"]] == new["findings"]


@pytest.mark.parametrize("name", ["config", "arguments", "collator", "callback"])
def test_a_new_pickle_names_no_private_module(name, load):
    assert b"trainer_plugins._" not in pickle.dumps(load(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["config-1.pickle", "config-2.pickle"])
def test_a_pickle_loads_before_the_package_is_imported(name):
    code = f"import pickle; print(pickle.load(open({str(STORED / name)!r}, 'rb')))"
    assert "max_copy_mib=64" in kit.python("-c", code).stdout
