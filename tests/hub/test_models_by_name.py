"""Real models by their Hub names, from an empty cache."""

import pytest

import kit

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    ("command", "fetches_weights"),
    [("check", True), ("check --shrink", False), ("check --gpu t4", False), ("align", True)],
)
def test_a_job_runs_and_only_its_downloads_stay(command, fetches_weights, tmp_path):
    job, cache = kit.TESTS / "hub/job.py", tmp_path / "cache"
    options = {"cwd": tmp_path, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
    done = kit.command(*command.split(), "--steps=1", job, "--t5", **options)
    assert (done.returncode, "trained google-t5/t5-small" in done.stdout) == (0, True), done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    kept = [path.name for path in cache.glob("hub/models--*/snapshots/*/*") if path.exists()]
    assert (kept.count("config.json"), kept.count("model.safetensors")) == (2, 2 * fetches_weights)


def test_a_snapshot_under_shrink_has_no_weights(tmp_path):
    (tmp_path / "job.py").write_text(
        "import huggingface_hub as hub, os, torch\n"
        "wanted = ['config.json', '*.safetensors']\n"
        "folder = hub.snapshot_download('distilbert/distilgpt2', allow_patterns=wanted)\n"
        "print('fetched', os.listdir(folder))\n"
    )
    options = {"cwd": tmp_path, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
    done = kit.command("check", "--shrink", "job.py", **options)
    assert "fetched ['config.json']" in done.stdout, done.stderr
