"""`check --resume` launches a job again, on the files of its first checkpoint."""

import json

import pytest

import kit
from launch_kit import check_on, tree
from trainer_plugins._core.cards import GIB, Card
from trainer_plugins._rehearsal.check.measurement import GpuPeak, Measurement

slow = pytest.mark.slow
LOOP = """
import os, torch
model = torch.nn.Linear(4, 1).cuda()
optimizer, average, first = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(1).cuda(), 0
if os.path.exists("out/state.pt"):
    print("found", sorted(os.listdir("out")), os.path.exists("old"))
    state = torch.load("out/state.pt", map_location="cpu")
    first, average = state["step"], {restore}
for step in range(first + 1, 5001):
    model(torch.ones(4).cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
    average = average + model.bias.detach()
    if step % {period} == 0:
        os.makedirs("out", exist_ok=True)
        if os.path.exists("old"): os.remove("old")
        state = dict(step=step, average=average, optimizer=optimizer.state_dict())
        torch.save(state, "out/draft"), os.rename("out/draft", "out/state.pt")
        open(f"out/{{step}}.txt", "w")
open("out/DONE", "w")
"""


def loop(restore="state['average'].cuda()", period=1000):
    return LOOP.format(restore=restore, period=period)


@slow
@pytest.mark.parametrize(
    "machine", kit.first(1, ["this one", "docker", "unprivileged", "unguarded"])
)
def test_the_second_launch_sees_the_files_of_the_first_checkpoint(machine, tmp_path):
    (tmp_path / "old").touch()
    before = tree(tmp_path)
    done = check_on(machine, tmp_path, loop("state['average']"), "--resume")
    assert "found ['1000.txt', 'state.pt'] False\n" in done.stdout, done.stderr
    (finding,) = done.report["findings"]
    assert (finding["line"], finding["problem"][:20]) == (11, "in the second launch")
    assert (done.report["coverage"]["resumed"], tree(tmp_path)) == (True, before)


@slow
def test_without_the_flag_it_is_offered(check):
    done, _ = check(loop("state['average']"))
    assert (done.returncode, "--resume" in done.stdout) == (0, True)


@slow
@pytest.mark.exhaustive
def test_a_checkpoint_that_torch_refuses_is_a_finding_of_the_second_launch(check):
    source = loop().replace("dict(step=step,", "dict(step=step, shape=os.uname(),")
    done, (finding,) = check(source, "--resume")
    assert (done.returncode, finding["kind"], finding["line"]) == (1, "setup", 6), done.stderr


@slow
@pytest.mark.exhaustive
def test_a_checkpoint_that_cannot_be_loaded_is_a_crash_once_a_whole_run_confirms_it(check):
    done, (finding,) = check(loop("state['mean']", period=50), "--resume")
    assert (done.returncode, finding["kind"], finding["line"]) == (1, "crash", 7), done.stderr
    assert "KeyError: 'mean'" in finding["problem"]


@slow
@pytest.mark.exhaustive
def test_a_rerun_stops_at_a_file_of_weights_if_the_job_saves_nothing_better(check):
    source = """
        import os, torch
        model = torch.nn.Linear(4, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if os.path.exists("weights.pt"):
            model.load_state_dict(torch.load("weights.pt"))
        for epoch in range(10**4):
            for batch in torch.utils.data.DataLoader(torch.ones(50, 4)):
                model(batch.cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
            torch.save({"model": model.state_dict()}, "weights.pt")
        """
    done, findings = check(source, "--resume", "--steps=3")
    assert (done.returncode, kit.lines(findings), "every step" in done.stderr) == (1, [5], True)


@slow
def test_an_error_that_only_our_shorter_epoch_causes_is_cleared(check):
    source = """
        import os, torch
        model, state = torch.nn.Linear(4, 1).cuda(), dict(epoch=0, step=0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.ones(60, 4))
        if os.path.exists("state.pt"):
            state = torch.load("state.pt")
        assert state["step"] == state["epoch"] * len(loader)
        for epoch in range(state["epoch"], 3):
            for x in loader:
                model(x.cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
                state["step"] += int(x[0, 0])
            torch.save(state | dict(epoch=epoch + 1, o=optimizer.state_dict()), "state.pt")
    """
    done, findings = check(source, "--resume", "--steps=2")
    assert (done.returncode, findings) == (0, []), done.stderr


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (loop(period=5000), "finds itself finished"),
        (loop().replace('exists("out/state', 'exists("out/other'), "starts from nothing"),
        (loop(period=9000).replace("out/DONE", "DONE"), "made no second launch"),
    ],
    ids=lambda value: value[-16:],
)
def test_a_second_launch_that_does_not_go_on_gets_a_note(source, words, check):
    done, _ = check(source, "--resume")
    assert (done.returncode, words in done.stderr) == (0, True), done.stderr


TRAINER = """
    import os, kit, torch, transformers
    class Average(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.average = torch.load("average.pt", "cpu") if state.global_step else None
        def on_step_end(self, args, state, control, model, **kwargs):
            weight = model.lm_head.weight.detach()
            self.average = weight.clone() if self.average is None else self.average + weight
        def on_save(self, args, state, control, **kwargs):
            if args.should_save: torch.save(self.average, "average.pt")
    options = dict(output_dir="out", max_steps=900, save_strategy="steps", save_steps=300)
    trainer = kit.trainer(None, callbacks=[Average], **options)
    trainer.train(resume_from_checkpoint=os.path.exists("average.pt"))
"""


@slow
@pytest.mark.parametrize("flag", kit.first(1, ["--ranks=2", "--shrink", "--gpu=t4"]))
def test_a_trainer_resumes_from_its_own_checkpoint_with_what_its_callbacks_saved(flag, check):
    done, (finding,) = check(TRAINER, "--resume", flag)
    assert (finding["line"], finding["problem"][:20]) == (7, "in the second launch"), done.stderr


@slow
@pytest.mark.exhaustive
def test_fix_mends_a_fault_of_the_second_launch(check, tmp_path):
    done, findings = check(loop("state['average']"), "--resume", "--fix")
    assert (done.returncode, findings) == (0, []), done.stdout + done.stderr
    assert "average.to(" in (tmp_path / "train.py").read_text()


@slow
@pytest.mark.exhaustive
def test_a_checkpoint_that_stays_on_the_gpu_is_a_part_of_its_own(check, tmp_path):
    source = """
        import os, torch
        model = torch.nn.Linear(6000, 6000, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if os.path.exists("state.pt"):
            state = torch.load("state.pt")
            model.load_state_dict(state[0])
        for step in range(2):
            model(torch.ones(6000).cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
            torch.save([model.state_dict(), model.weight.detach() * 1], "state.pt")
    """
    done, (finding,) = check(source, "--resume", "--gpu=1GiB")
    parts = json.loads((tmp_path / "found.json").read_text())["memory"]["gpus"][0]["parts"]
    assert parts["checkpoint"] == pytest.approx(2 * parts["weights"], rel=0.01), done.stdout
    assert ('map_location="cpu"' in finding["fix"], "LoRA" in finding["fix"]) == (True, False)


@pytest.mark.parametrize(
    ("excess", "words"),
    [(2**22, "needs 1.004 GiB, and the card has 1.000 GiB"), (-1, "needs just under the 1.0 GiB")],
)
def test_two_sizes_are_never_printed_as_equal(excess, words):
    peak = GpuPeak(0, GIB + excess, 0, {}, "training", "train.py", 1, None, None)
    memory = Measurement(Card("card", GIB, (8, 0)), 1, 0, [peak], [], False, [])
    assert memory.describe_need().startswith(words)


def test_the_files_cannot_be_taken_back_where_writes_are_allowed():
    done = kit.command("check", "--resume", "--allow-writes", "true")
    assert (done.returncode, "--allow-writes" in done.stderr) == (2, True)
