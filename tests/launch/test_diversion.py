"""Where Python diverts its own writes, a job sees them, and the real files stay as they were."""

import importlib
import os
import random
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch

import kit
from trainer_plugins._core.patching import Patches
from trainer_plugins._rehearsal.folder import RunFolder
from trainer_plugins._rehearsal.sandbox.effects import Effects
from trainer_plugins._rehearsal.sandbox.inside import Containment
from trainer_plugins._rehearsal.sandbox.permissions import Guard, Permissions


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a function diverted, with no kernel's help, in the folder `work`."""
    for name in ("workspace", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    folder = RunFolder.create(tmp_path / "workspace")

    def run(function):
        with Patches() as patches:
            Containment(folder, Permissions(), Guard.FENCE).install(patches)
            return function()

    run.discarded = lambda: [os.path.relpath(path) for path in Effects.of(folder).discarded]
    return run


def tree(root="."):
    paths = sorted(Path(root).rglob("*"))
    return {str(p.relative_to(root)): content(p) for p in paths}


def content(path):
    return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


NAMES = ["a", "b", "w.pt", "checkpoint-1"]
ACTIONS = [
    lambda path, other: Path(path).write_text(other),
    append,
    lambda path, other: Path(path).touch(exist_ok=False),
    lambda path, other: os.makedirs(path),
    lambda path, other: os.unlink(path),
    lambda path, other: os.rmdir(path),
    lambda path, other: shutil.rmtree(path),
    lambda path, other: os.replace(path, other),
    lambda path, other: shutil.copy(path, other),
    lambda path, other: os.truncate(path, 1),
    lambda path, other: os.symlink(other, path),
]


def play(seed):
    choose, history = random.Random(seed), []
    for _ in range(40):
        paths = ["/".join(choose.choices(NAMES, k=choose.randint(1, 2))) for _ in range(2)]
        try:
            choose.choice(ACTIONS)(*paths)
            history.append((paths, tree()))
        except OSError:
            history.append((paths, "failed"))
    return history


@pytest.mark.parametrize("seed", range(60))
def test_any_file_operations_look_real_and_change_nothing(seed, job, tmp_path, monkeypatch):
    for name in ("a/a", "a/w.pt", "b", "checkpoint-1/b"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    os.symlink("a", "w.pt")
    before = tree()
    shutil.copytree(".", tmp_path / "reference", symlinks=True)
    seen = job(lambda: play(seed))
    assert tree() == before
    monkeypatch.chdir(tmp_path / "reference")
    assert seen == play(seed)


def test_native_writers_are_diverted_and_read_back(job):
    pyarrow = pytest.importorskip("pyarrow")
    parquet, feather = (pytest.importorskip(f"pyarrow.{name}") for name in ("parquet", "feather"))
    table, ones = pyarrow.table({"a": [1]}), {"a": torch.ones(1)}
    for name in ("old.parquet", "old.feather", "old.arrow", "tokenizer.json"):
        Path(name).write_text("precious")
    sqlite3.connect("study.db").execute("create table trials (a)").connection.close()
    before = tree()

    def write_and_read():
        torch.save(ones, "state.custom")
        with open("opened.custom", "wb") as file:
            torch.save(ones, file)
        safetensors.torch.save_file(ones, "w.safetensors")
        parquet.write_table(table, "old.parquet")
        feather.write_feather(table, "old.feather")
        with (
            pyarrow.OSFile("old.arrow", "wb") as sink,
            pyarrow.ipc.new_file(sink, table.schema) as writer,
        ):
            writer.write(table)
        kit.tokenizer().backend_tokenizer.save("tokenizer.json")
        sqlite3.connect("study.db", isolation_level=None).execute("insert into trials values (1)")
        with sqlite3.connect("file:study.db?mode=rw", uri=True) as database:
            assert database.execute("insert into trials select 2 from trials").rowcount == 1
        tokenizers.models.BPE({"a": 0}, []).save(".")
        assert Path("vocab.json").read_text() == '{"a":0}'
        torch.export.save(torch.export.export(torch.nn.ReLU(), (ones["a"],)), "model.pt2")
        assert torch.export.load("model.pt2").module()(ones["a"]) == 1
        assert torch.load("state.custom", mmap=True) == torch.load("opened.custom") == ones
        assert safetensors.torch.load_file("w.safetensors") == ones
        assert parquet.read_table("old.parquet") == feather.read_table("old.feather") == table
        assert pyarrow.ipc.open_file(pyarrow.memory_map("old.arrow")).read_all() == table

    job(write_and_read)
    assert tree() == before


def test_a_saved_model_loads(job):
    kit.llama(seed=1).save_pretrained("out", max_shard_size="8KB")
    before = tree()

    def save_and_load():
        for folder in ("out", "new"):
            kit.save_checkpoint(folder)
            loaded = type(kit.llama()).from_pretrained(folder)
            assert torch.equal(loaded.lm_head.weight, kit.llama().lm_head.weight)
        Path("out/metrics.json").write_text("{}")
        with tempfile.NamedTemporaryFile(suffix=".pt", dir=".") as scratch:
            torch.save(1, scratch.name)

    job(save_and_load)
    assert tree() == before
    assert "new/config.json" in job.discarded()


def test_a_module_that_the_job_has_written_is_imported(job, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())

    def write_and_import():
        Path("written/inner").mkdir(parents=True)
        Path("written/__init__.py").write_text("from .inner.part import ANSWER")
        Path("written/inner/part.py").write_text("ANSWER = 42")
        return importlib.import_module("written").ANSWER

    assert (job(write_and_import), tree()) == (42, {})
    for name in ("written", "written.inner", "written.inner.part"):
        del sys.modules[name]


def test_a_job_may_work_in_a_folder_that_it_has_made(job):
    Path("data").write_text("rows")

    def move_in():
        os.mkdir("run")
        os.chdir("run")
        Path("copy").write_text(Path("../data").read_text())
        return os.path.basename(os.path.dirname(os.getcwd())), os.listdir()

    here = os.getcwd()
    assert (job(move_in), tree(here)) == (("work", ["copy"]), {"data": b"rows"})
