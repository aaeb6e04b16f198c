"""What the user reads: the order on a terminal, and a coverage line that is true."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
import transformers

import kit

slow = pytest.mark.slow
CHATTY = "import torch\nfor n in range(99): print('line', n)\nx = torch.ones(2).cuda()\n"
ACCEPTED = "x * x.cpu()  # trainer-plugins: ignore"


def on_a_terminal(folder, source, *options):
    (folder / "train.py").write_text(source)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trainer_plugins", "check", *options, "train.py"]
    with subprocess.Popen(command, cwd=folder, stdout=theirs, stderr=theirs), open(ours) as screen:
        os.close(theirs)
        shown = []
        with contextlib.suppress(OSError):  # Linux's word for the end
            shown.extend(screen)
    return "".join(shown)


def test_a_terminal_shows_progress_then_findings_notes_and_the_verdict(tmp_path):
    shown = on_a_terminal(tmp_path, f"{CHATTY}open('log', 'w')\nx + x.cpu()\n{ACCEPTED}")
    parts = "0 steps, 0 findings: checking", "Fix: move", "note: 1 finding", "covered", "1 device"
    assert sorted(parts, key=shown.index) == list(parts)
    assert ("line 98" in shown, "discarded" in shown) == (False, False)


@slow
def test_a_failure_shows_the_last_lines_and_v_shows_all(tmp_path):
    shown = on_a_terminal(tmp_path, f"{CHATTY}raise ValueError('no such\\ncolumn')")
    assert ("line 98\n" in shown, "line 1\n" in shown) == (True, False)
    assert shown.endswith("the script raised ValueError at train.py:4: no such column\n")
    shown = on_a_terminal(tmp_path, f"{CHATTY}open('log', 'w')", "-v")
    assert ("line 1\n" in shown, "note: discarded the writes to log" in shown) == (True, True)


def coverage(folder):
    return json.loads((folder / "found.json").read_text())["coverage"]


LOOP = """
import torch
model, teacher = torch.nn.Linear(4, 1).cuda(), torch.nn.Linear(4, 1).cuda().eval()
optimizer = torch.optim.SGD(model.parameters())
loader = torch.utils.data.DataLoader(torch.ones(8, 4).cuda())
for rows in loader:
    with torch.no_grad(): target = teacher(rows)
    (model(rows) - target).sum().backward(), optimizer.step()
"""


@slow
@pytest.mark.parametrize(
    ("ending", "has_evaluated"),
    [
        ("for rows in loader: teacher(rows)", False),
        ("for rows in loader: model(rows)", True),
        ("with torch.inference_mode(): model.eval()(rows)", True),
    ],
)
def test_a_plain_loop_has_evaluated_if_it_ran_the_model_without_training(
    ending, has_evaluated, check, tmp_path
):
    done, _ = check(LOOP + ending)
    assert coverage(tmp_path)["evaluated"] == has_evaluated, done.stderr


@slow
@pytest.mark.parametrize("flag", kit.first(1, ["--shrink", "--gpu=t4"]))
def test_the_steps_are_the_real_jobs(flag, check, tmp_path):
    transformers.LlamaConfig(num_hidden_layers=1, vocab_size=99).save_pretrained(tmp_path / "m")
    done, _ = check(
        """
        import kit, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("m", dtype="bfloat16")
        sizes = dict(per_device_train_batch_size=8, gradient_accumulation_steps=4, max_steps=-1)
        kit.trainer(None, model=model, data=kit.examples(100), num_train_epochs=5, **sizes).train()
        """,
        flag,
    )
    assert (done.returncode, " of 20 steps" in done.stdout) == (0, True), done.stdout + done.stderr


@slow
@pytest.mark.parametrize(
    ("line", "cause"),
    kit.first(
        1,
        [
            ("torch.cuda.current_stream().cuda_stream", "simulator"),
            ("assert x.sum() == 3", "error"),
            ("torch.ones(2, device='cuda', size=1)", "error"),
        ],
    ),
)
def test_a_gap_in_the_simulator_is_not_blamed_on_the_script(line, cause, check, tmp_path):
    done, _ = check(CHATTY + line)
    assert json.loads((tmp_path / "found.json").read_text())["cause"] == cause, done.stderr
    assert ("the script raised" in done.stderr) == (cause == "error")


def test_each_of_our_flags_after_the_script_gets_a_hint(tmp_path):
    done = kit.command("check", "true", "--format=github", "--allow-host", "--config", cwd=tmp_path)
    hints = [line.split()[2] for line in done.stderr.splitlines() if "goes to the script" in line]
    assert hints == ["--allow-host", "--format"]
