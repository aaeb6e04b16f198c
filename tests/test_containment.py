"""A job under `check` sees its own writes, and harms nothing."""

import os
import random
import shutil
import sqlite3
import tempfile
import types
from pathlib import Path

import huggingface_hub as hub
import pytest
import safetensors.torch
import torch

import kit
from trainer_plugins._base.patching import Patches
from trainer_plugins._launch.containment import contain
from trainer_plugins._launch.containment.overlay import diverted_paths, remove_leftovers


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a function contained, in the folder `work`."""
    (directory := tmp_path / "workspace/run").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(function, allow_writes=False):
        with Patches() as patches:
            contain(patches, directory, allow_writes=allow_writes)
            result = function()
        remove_leftovers(directory)
        return result

    run.diverted = lambda: [os.path.relpath(path) for path in diverted_paths(directory)]
    return run


def tree(root="."):
    paths = sorted(Path(root).rglob("*"))
    return {str(p.relative_to(root)): p.read_bytes() if p.is_file() else None for p in paths}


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


@pytest.mark.parametrize("seed", range(25))
def test_any_file_operations_look_real_and_change_no_old_file(seed, job, tmp_path, monkeypatch):
    for name in ("a/a", "a/w.pt", "b", "checkpoint-1/b"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    before = tree()
    shutil.copytree(".", tmp_path / "reference")
    seen = job(lambda: play(seed))
    assert tree().items() >= before.items()
    assert not [
        name
        for name in tree().keys() - before.keys()
        if "w.pt" in name or "point" in name.split("/")[-1]
    ]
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
        assert torch.load("state.custom", mmap=True) == torch.load("opened.custom") == ones
        assert safetensors.torch.load_file("w.safetensors") == ones
        assert parquet.read_table("old.parquet") == feather.read_table("old.feather") == table
        assert pyarrow.ipc.open_file(pyarrow.memory_map("old.arrow")).read_all() == table

    job(write_and_read)
    assert tree() == before


def test_a_saved_model_loads_and_only_a_new_log_stays(job):
    kit.llama(seed=1).save_pretrained("out", max_shard_size="8KB")
    before = tree()

    def save_and_load():
        for folder in ("out", "new"):
            kit.save_checkpoint(folder)
            loaded = type(kit.llama()).from_pretrained(folder)
            assert torch.equal(loaded.lm_head.weight, kit.llama().lm_head.weight)
        Path("out/metrics.json").write_text("{}")
        with tempfile.NamedTemporaryFile(suffix=".pt") as scratch:
            torch.save(1, scratch.name)

    job(save_and_load)
    assert tree() == before | {"out/metrics.json": b"{}"}
    assert "new/config.json" in job.diverted()


def test_allow_writes_turns_it_off(job):
    job(lambda: torch.save(1, "w.pt"), allow_writes=True)
    assert torch.load("w.pt") == 1


def test_nothing_is_uploaded_by_any_route(job, monkeypatch):
    datasets = pytest.importorskip("datasets")
    sent = []
    session = types.SimpleNamespace(send=lambda request, **options: sent.append(request.method))
    monkeypatch.setattr(hub.utils._http, "get_session", lambda: session)

    def upload():
        assert hub.create_repo("me/model").repo_id == "me/model"
        hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model")
        hub.HfApi().upload_folder(folder_path=".", repo_id="me/model", run_as_future=True).result()
        datasets.Dataset.from_dict({"a": [1]}).push_to_hub("me/data")
        kit.llama().save_pretrained("model", push_to_hub=True)
        kit.llama().config.save_pretrained("model", push_to_hub=True)
        send = hub.utils._http.get_session().send
        send(types.SimpleNamespace(method="GET", url="/api/models/me/model"))
        with pytest.raises(PermissionError, match="uploads nothing"):
            send(types.SimpleNamespace(method="POST", url="/api/models/me/model/commit/main"))

    job(upload)
    assert sent == ["GET"]
