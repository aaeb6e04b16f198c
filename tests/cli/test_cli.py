"""`run` and TRL's scripts, through the command."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

import kit
from trainer_plugins._cli import main

BUGGY = "import kit\nprint(kit.trained(kit.trainer(None, cls=kit.with_loss(kit.weighted_loss))))\n"
LIGHT = """
import sys
from trainer_plugins import _cli, _pytest_plugin
try:
    _cli.main(["--help"])
finally:
    assert not {"torch", "trainer_plugins._rehearsal"} & sys.modules.keys()
"""
UNPATCHED = """
import torch, accelerate, transformers.trainer
owners = torch, torch.autograd, torch.overrides, torch.Tensor, torch.nn.Module
owners += accelerate.data_loader, transformers.Trainer
before = [dict(vars(owner)) for owner in owners]
from trainer_plugins import *
for owner, old in zip(owners, before):
    assert all(vars(owner)[name] is value for name, value in old.items())
assert torch._C._get_privateuse1_backend_name() == "privateuseone"
"""


def test_help_and_the_pytest_plugin_do_not_import_torch():
    done = kit.python("-c", LIGHT)
    assert (done.returncode, "check" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
def test_importing_the_package_patches_nothing():
    done = kit.python("-c", UNPATCHED)
    assert done.returncode == 0, done.stderr


CONFIGS = sorted(path.stem for path in (kit.ROOT / "configs").iterdir())


# tests/trainers/test_ppo.py runs ppo.yaml, which is for examples/ppo.py.
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "sft")) for n in CONFIGS if n != "ppo"],
)
def test_a_config_trains(name, tmp_path):
    pytest.importorskip("trl")
    model = ["--model_name_or_path", kit.save_checkpoint(tmp_path / "model")]
    done = kit.command(
        name, "--config", f"configs/{name}.yaml", "--simulate", *model, "--output_dir", tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "model.safetensors").exists()
    assert not list(tmp_path.glob("device_report*"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_plugin_is_on_in_each_rank_of_a_trl_script(tmp_path):
    pytest.importorskip("trl")
    config = (
        (kit.ROOT / "configs/sft.yaml").read_text().replace("true", "{keep_on_host: input_ids}")
    )
    (tmp_path / "x.yaml").write_bytes(
        f"{config}nproc_per_node: 2\n".replace("\n", "\r\n").encode("utf-8-sig")
    )
    model = ["--model_name_or_path", kit.save_checkpoint(tmp_path / "model")]
    done = kit.command(
        "sft", "--config", tmp_path / "x.yaml", "--simulate", *model, "--output_dir", tmp_path
    )
    assert done.returncode == 0, done.stderr
    for rank, name in enumerate(["device_report.json", "device_report.rank1.json"]):
        finding = json.loads((tmp_path / name).read_text())["findings"][0]
        assert (finding["ranks"], finding["operands"][0]["moved_to"]) == ([rank], f"cuda:{rank}")


@pytest.mark.slow
@pytest.mark.parametrize("launch", kit.first(1, [[], ["--nnodes", 1, "--standalone"]]))
def test_trl_decides_how_to_launch_and_the_plugin_is_on(launch, tmp_path):
    pytest.importorskip("trl.cli.commands")
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: bf16\n"
    )
    config = (kit.ROOT / "configs/sft.yaml").read_text()
    config = config.replace("true", "{keep_on_host: input_ids}") + "env: {HF_HUB_OFFLINE: 1}\n"
    (tmp_path / "x.yaml").write_text(config)
    arguments = (
        "--model_name_or_path",
        kit.save_checkpoint(tmp_path / "m"),
        "--output_dir",
        tmp_path,
    )
    done = kit.command(
        *("sft", "--config", tmp_path / "x.yaml", "--simulate", *launch, *arguments),
        HF_HOME=str(tmp_path),
    )
    assert done.returncode == 0, done.stderr
    assert ("default_config.yaml" in done.stderr) == (not launch)
    assert (tmp_path / "device_report.json").exists()


@pytest.mark.slow
def test_run_repairs_outside_a_trainer_too(tmp_path):
    (tmp_path / "loop.py").write_text(
        "import torch\nprint(torch.nn.Linear(2, 3).cuda()(torch.ones(2)).sum().item() < 9)"
    )
    done = kit.command("--local_rank=0", "run", "--simulate", tmp_path / "loop.py")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert "1 device mismatch, 1 repair" in done.stderr


@pytest.mark.slow
def test_a_misspelt_key_of_trls_is_named(tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "x.yaml").write_text("device_placement: true\nlearning_rat: 1\n")
    done = kit.command("sft", "--config", "x.yaml", cwd=tmp_path)
    expected = (
        "trainer-plugins: x.yaml: unknown key 'learning_rat'; did you mean 'learning_rate'?\n"
    )
    assert (done.returncode, done.stderr) == (2, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--config", "gone.yaml", __file__], "gone.yaml: cannot read the file"),
        (["run", "gone.py"], "gone.py: no such file"),
        (["check", "stf"], "stf: no such file"),
        (["check", "no_launcher"], "install"),
        (["align", "--config", "tests", __file__], "tests: cannot read the file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_run_turns_the_plugin_on_for_an_unedited_script(tmp_path):
    prologue = "import sys\nassert sys.argv[1:] == ['--config', 'own']\n"
    prologue += "assert 'transformers' not in sys.modules\n"
    (tmp_path / "train.py").write_text(prologue + BUGGY + "sys.exit(7)\n")
    done = kit.command("run", "--simulate", tmp_path / "train.py", "--config", "own")
    expected = kit.trained(kit.trainer(kit.CPU, cls=kit.with_loss(kit.weighted_loss)))
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(expected, rel=1e-4)
    assert "1 device mismatch, 3 repairs" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "error"), [("false", "Expected all tensors"), ("{strict: on}", "DeviceMismatchError")]
)
def test_run_follows_its_config(value, error, tmp_path):
    (tmp_path / "train.py").write_text(BUGGY)
    (tmp_path / "x.yaml").write_text(f"device_placement: {value}")
    done = kit.command("run", "--simulate", "--config", "x.yaml", "train.py", cwd=tmp_path)
    assert (done.returncode, error in done.stderr) == (1, True)


@pytest.mark.slow
def test_the_fixture_serves_another_project(tmp_path):
    tests = """
        import sys, pytest
        def test_before(): assert "torch" not in sys.modules
        def test_with(simulated_device):
            import torch
            with pytest.raises(RuntimeError, match="same device"):
                torch.ones(2) + torch.ones(2, device=simulated_device)
        def test_after():
            import accelerate
            assert accelerate.Accelerator().device.type == "cpu"
    """
    (tmp_path / "test_other.py").write_text(textwrap.dedent(tests))
    assert "3 passed" in kit.python("-m", "pytest", cwd=tmp_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", kit.first(1, ["wheel", "git"]))
def test_it_trains_when_installed_elsewhere(source, tmp_path):
    pip, target = [sys.executable, "-m", "pip", "-q"], tmp_path / "site"
    requirement = f"git+{kit.ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, kit.ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", target, requirement], check=True)
    arguments = [
        "--config",
        kit.ROOT / "configs/sft.yaml",
        "--dataset_name",
        kit.ROOT / "examples/data/text",
    ]
    arguments += ["--model_name_or_path", kit.save_checkpoint(tmp_path / "model")]
    environment = os.environ | {"PYTHONPATH": str(target)}
    subprocess.run(
        [target / "bin/trainer-plugins", "sft", *arguments],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    assert (target / "trainer_plugins/py.typed").exists()
    assert (tmp_path / "outputs/sft/model.safetensors").exists()


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    model = kit.save_checkpoint(tmp_path / "model")
    main_job = kit.python(
        "examples/weighted_sft.py", "--model", model, "--steps", 4, "--output-dir", tmp_path
    )
    assert "RuntimeError: Expected all tensors" in main_job.stdout, main_job.stderr
    assert "(repaired 4 times)" in main_job.stdout
    assert "mean loss of 5 samples" in kit.python("examples/packed_loss.py").stdout
    assert kit.torchrun("examples/aligned_ddp.py").stdout.count("aligned") == 2


def test_a_checked_job_is_the_first_to_import_torch():
    """A script may set variables that torch reads as it loads."""
    module = "trainer_plugins._rehearsal.check.job.process"
    source = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
