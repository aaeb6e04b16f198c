"""A notebook's lines that are not Python either run, or keep a later error from being blamed."""

import json

import pytest

import kit
from trainer_plugins._rehearsal.launch import magics

slow = pytest.mark.slow
TRAINING = """import os, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(4, 1).cuda()
for batch in DataLoader(torch.ones(4, 4), 2):
    model(batch.cuda()).sum().backward()
"""


@pytest.fixture
def check_cells(tmp_path):
    def run(*cells):
        notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
        (tmp_path / "job.ipynb").write_text(json.dumps(notebook))
        done, _ = kit.check(tmp_path, "job.ipynb", cwd=tmp_path)
        if json.loads((tmp_path / "found.json").read_text())["coverage"]["guard"] != "view":
            pytest.skip("this machine cannot discard what a shell writes")
        return done

    return run


@pytest.mark.parametrize(
    ("command", "programs"),
    [
        ("mkdir a && cp 'b; c' a  # it's a copy", {"mkdir", "cp"}),
        ("# first\nmkdir \\\n  a\nls | wget -i -", {"mkdir", "ls", "wget"}),
        ("/usr/bin/python3 -m pip install x", {"pip"}),
        ("echo a#b; wget x", {"echo", "wget"}),
        ("echo ' #'; wget x", None),
        ("echo $(wget x)", None),
    ],
)
def test_every_program_of_a_command_is_seen(command, programs):
    assert magics._programs(command) == programs


@slow
def test_magics_that_set_things_up_run(check_cells, tmp_path):
    done = check_cells(
        "%%writefile helper.py\nRATE = 1",
        "%%writefile -a helper.py\nRATE += 1",
        "%%bash\n# folders\nmkdir -p out/a\ntouch out/b",
        "%%time\n%env RUN=first\n!mkdir \\\n  out/c\nfolder = 'out'\nnames = !ls {folder}",
        TRAINING,
        "import helper\nrate = %time helper.RATE\nprint(rate, os.environ['RUN'], names)",
        "print('google.colab' in str(get_ipython()))\nget_ipython().system('ls out/a/..')",
    )
    assert (done.returncode, "is skipped" in done.stderr) == (0, False), done.stderr
    assert "2 first ['a', 'b', 'c']\nFalse\n" in done.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"job.ipynb", "found.json"}


@slow
@pytest.mark.parametrize(
    ("line", "fault", "status"),
    [
        ("!pip install nothing", "open('out/a')", 1),
        ("!pip install nothing && mkdir out", "open('out/a', 'w')", 2),
        pytest.param(
            "!wget -P out a", "model(torch.ones(5).cuda())", 1, marks=pytest.mark.exhaustive
        ),
        pytest.param("if False:\n    !wget a", "open('a')", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_an_error_after_a_line_that_may_be_missed_is_unconfirmed(line, fault, status, check_cells):
    done = check_cells(line, TRAINING, fault)
    assert (done.returncode, f"skipped {line}" in done.stderr) == (status, status == 2), done.stderr


@slow
@pytest.mark.exhaustive
def test_a_trainer_saves_the_checkpoint_that_a_later_cell_loads(check_cells):
    train = "import kit\nkit.trainer(None, max_steps=9000, output_dir='out', save_strategy='steps')"
    done = check_cells(f"{train}.train()", "open('out/checkpoint-8500/config.json')", "1 +")
    assert "raised SyntaxError" in done.stderr
    assert "cell 3" in done.stderr
