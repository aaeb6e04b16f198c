"""Each command line of the README and the manual runs as it is written."""

import json
import os
import re
import shutil
import subprocess

import pytest

import kit

pytestmark = pytest.mark.hub
COMMAND = re.compile(r"^ *(?:\$ )?((?:cp .*&& )?(?:trainer-plugins|torchrun) .*?)(?: +#.*)?$", re.M)
BLOCK = re.compile(r"^```(?:sh|console|yaml)\n(.*?)^```", re.M | re.S)
LINES = [
    line
    for page in (kit.ROOT / "README.md", *sorted(kit.ROOT.glob("docs/*.md")))
    for block in BLOCK.findall(page.read_text())
    for line in COMMAND.findall(block)
]
FAULTY = ("check examples/five_bugs.py", "align examples/per_rank_mean.py")
ZERO3 = """
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 1}
"""


@pytest.fixture
def project(tmp_path):
    """The repository's examples, and a job under each name that the manual uses."""
    for folder in ("examples", "configs"):
        shutil.copytree(kit.ROOT / folder, tmp_path / folder)
    job = (
        (tmp_path / "examples/per_rank_mean.py")
        .read_text()
        .replace('"--stock" in sys.argv', "True")
    )
    files = {
        "train.py": job,
        "package/train.py": job,
        "go.sh": "set -e\nmkdir -p logs\npython train.py | tee logs/train.log\n",
        "zero3.yaml": ZERO3,
        "notebook.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": job}]}),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_lines_are_found():
    assert "trainer-plugins check --config configs/sft.yaml sft" in LINES


@pytest.mark.parametrize(
    "line", [*LINES, "trainer-plugins sft --config configs/sft.yaml --simulate"]
)
def test_a_line_runs(line, project, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "hub-cache"
    environment = os.environ | {"HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
    done = subprocess.run(
        line, shell=True, cwd=project, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == line.endswith(FAULTY), done.stdout + done.stderr
