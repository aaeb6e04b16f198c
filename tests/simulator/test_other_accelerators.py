"""Trainer and accelerate take the simulated device, whatever else the machine has."""

import accelerate
import pytest
import torch
import transformers

import kit
from trainer_plugins.simulator import simulate


@pytest.mark.parametrize("backend", [torch.backends.mps, torch.xpu])
def test_a_built_in_backend_is_hidden_and_comes_back(backend, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    with simulate(as_cuda=True):
        assert transformers.TrainingArguments(tmp_path).device.type == "cuda"
        assert accelerate.Accelerator().device.type == "cuda"
    assert backend.is_available()


@pytest.mark.slow
@pytest.mark.parametrize("command", kit.first(1, ["check", "run --simulate"]))
def test_a_vendors_package_is_hidden(command, tmp_path):
    files = {
        "torch_npu/__init__.py": "import torch\ntorch.utils.rename_privateuse1_backend('npu')",
        "torch_npu-1.dist-info/METADATA": "Name: torch_npu\nVersion: 1\n",
        "torch_npu-1.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:torch",
        "job.py": "import torch, transformers\n"
        "print((torch.ones(1, device=transformers.TrainingArguments('o').device) * 2).device)",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = kit.command(*command.split(), "job.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert (done.returncode, "cuda:0" in done.stdout) == (0, True), done.stderr
