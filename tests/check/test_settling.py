"""Whose fault an error is, is shown by running again, or is said to be unconfirmed."""

import dataclasses
import json
import sys
import textwrap

import pytest

import kit
from trainer_plugins import Finding
from trainer_plugins._core.patching import Patches, is_a_wrappers_error
from trainer_plugins._rehearsal.check.command import wording
from trainer_plugins._rehearsal.check.command.gathering import Reported
from trainer_plugins._rehearsal.check.command.settling import settle
from trainer_plugins._rehearsal.check.command.verdict import Status, decide, of_both_runs
from trainer_plugins._rehearsal.check.messages import Coverage, Departed, Departure, Error, Place
from trainer_plugins._rehearsal.failures import Cause, Failure
from trainer_plugins._rehearsal.sandbox.effects import Effects, Withheld

slow = pytest.mark.slow
CLEAN, FOUND, UNCHECKED = Status
EVALUATION, JUMP, STEPS, _, WIDTH, _, VALUES, *_ = Departure
MISMATCH = Finding("operation", "train.py", 9, "mul", 1, "fix", "problem", "f", "")
OUT_OF_TIME = Failure(Cause.TIMEOUT, "time")


def ran(*departures, line=None, passed=(), failure=None, is_likely=False, spared=(), **reported):
    """The verdict of one run, which has raised an error at `line`, if that is given."""
    error = None
    if line:
        crash = Finding("crash", "train.py", line, "unknown", 1, "", "KeyError", "f", "", [], False)
        error = Error(
            0, crash, Place("train.py", line), frozenset(Departure) - {*spared}, True, is_likely
        )
        failure = Failure(Cause.ERROR, f"the script raised KeyError at train.py:{line}")
    made = tuple(Departed(0, 3, kind, kind.name.lower()) for kind in departures)
    reported |= {"error": error, "departures": made, "passed": frozenset(passed)}
    return decide(Reported(failure, coverage=Coverage(steps=3, used_device=True), **reported))


def settled(first, *reruns):
    """The verdict, and the costliest departure that each rerun has done without."""
    left, removed = list(reruns), []

    def run_again(rerun, seconds, words):
        removed.append(max(rerun.without, key=list(Departure).index))
        return left.pop(0)

    return settle(first, run_again, 60), removed


@pytest.mark.parametrize(
    ("runs", "status", "removed"),
    [
        ([ran(line=1)], FOUND, []),
        ([ran(STEPS, line=1), ran(line=1)], FOUND, [STEPS]),
        ([ran(STEPS, line=1), ran()], CLEAN, [STEPS]),
        ([ran(EVALUATION, STEPS, line=1), ran(STEPS, passed=[0])], CLEAN, [EVALUATION]),
        ([ran(JUMP, STEPS, line=1), ran(STEPS), ran(line=1)], FOUND, [JUMP, STEPS]),
        (
            [ran(JUMP, STEPS, line=1), ran(STEPS), ran(failure=OUT_OF_TIME)],
            UNCHECKED,
            [JUMP, STEPS],
        ),
        (
            [ran(EVALUATION, STEPS, line=1), ran(STEPS, line=2, passed=[0]), ran()],
            CLEAN,
            [EVALUATION, STEPS],
        ),
        ([ran(STEPS, line=1), ran(STEPS, line=1, passed=[0]), ran()], CLEAN, [STEPS, STEPS]),
        ([ran(STEPS, line=1, spared=[STEPS])], FOUND, []),
        ([ran(JUMP, STEPS, line=1, spared=[STEPS]), ran(STEPS), ran(line=1)], FOUND, [JUMP, STEPS]),
        (
            [ran(JUMP, STEPS, line=1, spared=[STEPS], is_likely=True), ran(STEPS), ran(line=1)],
            FOUND,
            [JUMP, STEPS],
        ),
        ([ran(STEPS, line=1, spared=[STEPS], is_likely=True)], FOUND, []),
        ([ran(WIDTH, line=1)], UNCHECKED, []),
        ([ran(WIDTH, STEPS, line=1), ran(WIDTH, line=1)], UNCHECKED, [STEPS]),
        ([ran(EVALUATION, line=1, is_likely=True), ran(failure=OUT_OF_TIME)], FOUND, [EVALUATION]),
        ([ran(STEPS, failure=Failure(Cause.EXIT, "exited", status=1)), ran()], CLEAN, [STEPS]),
    ],
)
def test_reruns_go_from_the_cheapest_until_the_error_is_settled(runs, status, removed):
    verdict, reruns = settled(*runs)
    assert (verdict.status, reruns) == (status, removed)
    assert (verdict.failure and verdict.failure.cause is Cause.DEPARTURE) or status != UNCHECKED


@pytest.mark.parametrize("rerun", [ran(), ran(failure=OUT_OF_TIME), ran(line=1)])
def test_no_finding_of_an_earlier_run_is_dropped(rerun):
    verdict, _ = settled(ran(STEPS, line=1, findings=(MISMATCH,)), rerun)
    assert (verdict.status, MISMATCH in verdict.report.findings) == (FOUND, True)


@pytest.mark.parametrize(("line", "notes"), [(7, 0), (8, 1)])
def test_an_error_that_a_rerun_has_found_as_a_fault_is_not_called_unconfirmed(line, notes):
    first = ran(JUMP, line=7, is_likely=True)
    fault = dataclasses.replace(first.doubt.error.finding, line=line)
    verdict, _ = settled(first, ran(failure=Failure(Cause.FAULT, "stopped"), findings=(fault,)))
    assert (verdict.status, len(verdict.notes)) == (FOUND, notes)


def test_an_unconfirmed_error_says_what_was_changed_and_how_to_settle_it():
    verdict, _ = settled(ran(JUMP, STEPS, line=7), ran(STEPS), ran(failure=OUT_OF_TIME))
    assert wording.conclusion(verdict) == (
        "unconfirmed: the script raised KeyError at train.py:7. That may be our doing, since we "
        "had jump after 3 steps, and steps after 3 steps; a run with whole evaluations and no "
        "jumps did not come there; a run with every step passed 3 steps before its time was up. "
        "To settle it, try a higher --settle SECONDS, for every step"
    )


def test_an_error_after_a_withheld_request_is_unconfirmed():
    verdict, _ = settled(ran(line=1, effects=Effects(withheld=(Withheld("a POST", "judge"),))))
    assert (verdict.status, "--allow-host judge" in verdict.failure.message) == (UNCHECKED, True)


@pytest.mark.parametrize(("line", "status"), [(1, FOUND), (2, UNCHECKED)])
def test_an_error_of_both_the_shrunk_and_the_full_size_run_is_a_crash(line, status):
    assert of_both_runs(ran(WIDTH, line=1), ran(VALUES, line=line)).status == status


@pytest.mark.parametrize(("keyword", "is_ours"), [("loader", True), ("laoder", False)])
def test_a_call_that_only_our_wrapper_cannot_take_is_our_error(keyword, is_ours):
    class Library:
        def evaluate(self, loader): ...

    with Patches() as patches:
        patches.wrap(Library, "evaluate", lambda original, library: None)
        with pytest.raises(TypeError) as raised:
            Library().evaluate(**{keyword: []})
    assert is_a_wrappers_error(raised.value) == is_ours


LOOP = """
        import os, queue, threading, torch
        from torch.utils.data import DataLoader
        model, x = torch.nn.Linear(4, 1).cuda(), torch.randn(2_000, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def step(batch=x[:2]):
            model(batch.cuda()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()"""


@slow
@pytest.mark.parametrize(("epochs", "every", "status"), [(3, 600, 1), (10**4, 10**6, 2)])
def test_a_late_crash_is_never_called_clean(epochs, every, status, check, tmp_path):
    done, findings = check(
        f"""{LOOP}
        count = 0
        for epoch in range({epochs}):
            for batch in DataLoader(x, 8):
                step(batch)
                count += 1
                if count % {every} == 0:
                    torch.save(model.state_dict(), f"runs/model_{{count}}.pt")
        """,
        "--steps=3",
        f"--settle={60 if status == 1 else 5}",
    )
    cause = json.loads((tmp_path / "found.json").read_text())["cause"]
    assert (done.returncode, cause) == (status, {1: "fault", 2: "departure"}[status]), done.stderr
    assert [finding["line"] for finding in findings] == [14] * (status == 1)
    assert "runs/model_{count}.pt" in done.stderr


@slow
@pytest.mark.exhaustive
def test_a_rerun_that_gets_past_the_place_is_cut_again(check):
    done, findings = check(
        f"""{LOOP}
        for number in range(1, 10**7):
            step()
            if number % 100 == 0:
                open(f"{{number}}.pt", "w").close()
            if number == 450:
                os.remove("300.pt")
        print("the last line")
        """,
        "--steps=3",
    )
    assert (done.returncode, findings, "the last line" in done.stdout) == (0, [], True), done.stderr


@slow
@pytest.mark.exhaustive
def test_a_schedule_that_is_too_short_is_ticked_to_its_end(check):
    done, (finding,) = check(
        f"""{LOOP}
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=400)
        for epoch in range(2):
            for batch in DataLoader(x, 8):
                step(batch)
                schedule.step()
        """,
        "--steps=3",
    )
    assert (done.returncode, finding["line"], finding["subject"]) == (1, 12, None), done.stderr


@slow
@pytest.mark.exhaustive
def test_a_run_with_no_jumps_does_not_clear_an_error_in_a_loop_that_it_cuts(check):
    done, findings = check(
        f"""{LOOP}
        rates, count = [0.1] * 250 * 59, 0
        for epoch in range(60):
            for batch in DataLoader(x, 8):
                optimizer.param_groups[0]["lr"] = rates[count]
                step(torch.cat([batch] * 999))
                count += 1
        """,
        *("--steps=3", "--settle=12"),
    )
    assert (done.returncode, findings, "rates[count]" in done.stderr) == (2, [], True), done.stderr


@slow
@pytest.mark.exhaustive
def test_a_trainer_comes_to_its_last_epoch_and_a_skipped_checkpoint_is_no_crash(check):
    done, findings = check("""
        import kit, transformers
        class Late(transformers.TrainerCallback):
            def on_epoch_end(self, args, state, control, model, **kwargs):
                if state.epoch > 4:
                    model.lm_head.weight.detach().numpy()
        saves = {"save_strategy": "epoch", "output_dir": "out"}
        kit.trainer(None, callbacks=[Late()], max_steps=-1, num_train_epochs=5, **saves).train()
        transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-24")
        """)
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 5)], done.stderr
    assert "found\n" in done.stdout


@slow
@pytest.mark.exhaustive
def test_a_run_with_no_jumps_does_not_clear_an_error_that_follows_from_a_count(check):
    done, findings = check(
        f"""{LOOP}
        rates, count = [0.1] * 3, 0
        for epoch in range(30):
            for batch in DataLoader(x, 2):
                step(batch)
                count += 1
            optimizer.param_groups[0]["lr"] = rates[count // 9000]
        """,
        *("--steps=3", "--settle=15"),
    )
    assert (done.returncode, findings, "IndexError" in done.stderr) == (2, [], True), done.stderr


HARD_ROWS = """
        losses = []
        for batch in DataLoader(x, 2):
            step(batch)
            losses.append(model(batch.cuda()).detach()[:, 0])
        hard = {}
        """


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("torch.cat(losses)[torch.arange(2_000).cuda()]", []),
        ("torch.cat(losses)[torch.arange(2_001).cuda()]", ["index"]),
        pytest.param(
            "x.cuda().index_select(0, torch.tensor(range(len(losses))[900:]).cuda())",
            [],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_an_index_into_the_results_of_a_cut_epoch_is_settled(line, kinds, check):
    done, findings = check(LOOP + HARD_ROWS.format(line), "--steps=3")
    assert (done.returncode, [f["kind"] for f in findings]) == (len(kinds), kinds), done.stderr
    assert "running again" in done.stderr


@slow
@pytest.mark.parametrize(("rows", "status"), kit.first(1, [(2_000, 0), (2_001, 1)]))
def test_a_nan_from_counts_that_a_cut_epoch_left_at_zero_is_settled(rows, status, check):
    done, findings = check(
        f"""{LOOP}
        counts, weights = torch.zeros({rows}), torch.ones(2_000)
        for epoch in range(2):
            for ids in DataLoader(range(2_000), 8):
                step(x[ids] * weights[ids, None])
                counts[ids] += 1
            weights = weights * (counts / counts).mean()
        """,
        "--steps=3",
    )
    assert (done.returncode, "running again with" in done.stderr) == (status, True), done.stderr
    assert [(f["line"], "div()" in f["problem"]) for f in findings] == [(13, True)] * status


DIVERGING = f"""{LOOP}
        import copy
        start = copy.deepcopy(model.state_dict())
        def fit(rates):
            for rate in rates:
                optimizer.param_groups[0]["lr"] = rate
                step()
        def again(rate):
            global optimizer
            optimizer = torch.optim.SGD(model.parameters(), rate)
            torch.optim.lr_scheduler.LinearLR(optimizer, 1e-9)
            for _ in range(5):
                step()
        fit([10.0**n for n in range(-3, 30)])"""


@slow
@pytest.mark.parametrize(
    ("then", "status"),
    [
        ("model.load_state_dict(start); fit([0.01] * 5)", 0),
        ("model = torch.nn.Linear(4, 1).cuda(); again(1e30)", 1),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("model = torch.nn.Linear(4, 1).cuda(); again(0.01)", 0),
                ("fit([0.01] * 5)", 1),
                ("model.load_state_dict(start); fit([0.01] + [1e30] * 5)", 1),
            ]
        ),
    ],
)
def test_a_nan_counts_unless_the_job_trains_on_from_sound_weights(then, status, check):
    done, findings = check(f"{DIVERGING}\n        {then}")
    assert (done.returncode, [f["kind"] for f in findings]) == (status, ["learning"] * status)


@slow
def test_counts_of_libraries_and_of_visits_reach_their_branches(check):
    done, findings = check(
        f"""{LOOP}
        import deepspeed, tqdm
        config = {{"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        bar, saved, taken = tqdm.tqdm(disable=False), [], torch.zeros(1).cuda()
        for _ in range(10**6):
            engine.backward(engine(x[:2].cuda()).square().mean())
            engine.step()
            bar.update()
            taken += 1
            if bar.n == 90_000:
                model.bias.detach().numpy()
            if engine.global_steps == 70_000:
                model.bias.detach().numpy()
            if taken % 200_000 == 0:
                saved.append("a file")
                for old in saved[:-3]:
                    model.bias.detach().numpy()
        """,
        "--steps=3",
    )
    assert [finding["line"] for finding in findings] == [18, 20, 24], done.stderr


@slow
@pytest.mark.exhaustive
def test_a_callback_that_waits_for_a_count_of_tokens_is_reached(check):
    done, findings = check("""
        import kit, transformers
        class Late(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **kwargs):
                if state.num_input_tokens_seen > 50_000:
                    model.lm_head.weight.detach().numpy()
        options = {"max_steps": 50_000, "include_num_input_tokens_seen": True}
        kit.trainer(None, callbacks=[Late()], **options).train()
        """)
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 5)], done.stderr


@slow
@pytest.mark.exhaustive
def test_a_row_is_not_blamed_for_a_table_that_a_cut_evaluation_left_short(check):
    done, findings = check(f"""{LOOP}
        with torch.no_grad():
            teacher = torch.cat([model(batch.cuda()) for batch in DataLoader(x, 2)])
        for ids in DataLoader(range(2_000), 2):
            (model(x[ids].cuda()) - teacher[ids.cuda()]).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        """)
    assert (done.returncode, findings) == (0, []), done.stderr


@slow
def test_a_callback_sees_the_epochs_in_the_middle_and_its_count_of_them_is_true(check):
    done, findings = check("""
        import kit, transformers
        class Unfreeze(transformers.TrainerCallback):
            ended = 0
            def on_epoch_end(self, args, state, control, model, **kwargs):
                self.ended += 1
                assert self.ended == state.epoch or state.epoch > 5
                if state.epoch == 4:
                    model.lm_head.weight.detach().numpy()
        kit.trainer(None, callbacks=[Unfreeze()], max_steps=-1, num_train_epochs=5.3).train()
        """)
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 8)], done.stderr
    assert "running again" not in done.stderr


@slow
@pytest.mark.parametrize("epochs", kit.first(1, [39.5, 40]))
def test_a_callback_sees_the_last_epoch_begin(epochs, check):
    done, findings = check(f"""
        import kit, transformers
        class Schedule(transformers.TrainerCallback):
            def on_epoch_begin(self, args, state, control, model, **kwargs):
                devices = ["cuda"] * 39 + ["cpu"]
                model.lm_head.weight + model.lm_head.weight.to(devices[round(state.epoch)])
        kit.trainer(None, callbacks=[Schedule()], max_steps=-1, num_train_epochs={epochs}).train()
        """)
    assert [(f["kind"], f["line"]) for f in findings] == [("operation", 5)], done.stderr


@slow
def test_a_stock_trainer_jumps_for_a_function_that_it_was_handed(check):
    done, findings = check("""
        import torch, trl_kit
        def reward(completions, trainer_state, **kwargs):
            scores = torch.rand(len(completions))
            if trainer_state.global_step > 5_000:
                scores = scores * torch.ones(len(scores)).cuda()
            return scores.tolist()
        trl_kit.grpo(None, [], reward, max_steps=9_000).train()
        """)
    assert [(f["kind"], f["line"]) for f in findings] == [("operation", 5)], done.stderr


@slow
@pytest.mark.parametrize(("every", "lines"), kit.first(1, [(100, []), (200, [10])]))
def test_no_jump_leaves_a_module_on_the_host_that_a_skipped_step_would_fetch(every, lines, check):
    done, findings = check(f"""
        import torch
        class Judge(torch.nn.Linear): buffers = lambda self: iter(())
        model, judge = torch.nn.Linear(2, 2).cuda(), Judge(2, 2)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(2).cuda()
        for step in range(1, 90_001):
            optimizer.zero_grad(), model(x).square().sum().backward(), optimizer.step()
            if step % {every}00 == 9_000:
                judge.cuda()
            if step % 10_000 == 0:
                judge(x)
                judge.cpu()
        """)
    assert ([f["line"] for f in findings], done.returncode) == (lines, len(lines)), done.stderr


@slow
@pytest.mark.exhaustive
def test_a_callback_that_counts_on_the_whole_run_at_its_end_is_not_blamed(check):
    done, findings = check("""
        import kit, transformers
        class Count(transformers.TrainerCallback):
            steps = 0
            def on_step_end(self, args, state, control, **kwargs):
                self.steps = sum([self.steps, 1])
            def on_train_end(self, args, state, control, **kwargs):
                assert self.steps == 30
        kit.trainer(None, callbacks=[Count()], max_steps=30).train()
        """)
    assert (done.returncode, findings) == (0, []), done.stderr


@slow
@pytest.mark.exhaustive
def test_an_error_in_a_generator_that_we_read_ahead_is_not_cleared_by_its_earlier_items(check):
    source = f"""{LOOP}
        def rows():
            for number in range(900):
                yield [1 / (number - 600)]
        for row in rows():
            step()
        """
    done, findings = check(source, "--steps=3")
    assert (done.returncode, [finding["kind"] for finding in findings]) == (1, ["crash"])


@slow
def test_a_loops_own_last_batch_runs_unless_its_generator_uses_the_model(check):
    done, (finding,) = check(
        """
        import torch
        model, rows = torch.nn.Linear(2, 2).cuda(), torch.ones(40_001, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for loss in (model(model(batch)).square().mean() for batch in rows.split(8)):
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        for batch in rows.split(8):
            model(batch).square().mean().backward(), optimizer.step(), optimizer.zero_grad()
            if len(batch) == 1:
                batch.numpy()
        """,
        "--settle=1",
    )
    assert (done.returncode, finding["line"]) == (1, 9), done.stderr


@slow
def test_an_endless_loop_that_never_uses_the_device_ends_too(check):
    source = f"{LOOP.replace('.cuda()', '')}\n        while True: step()"
    done, _ = check(source, "--timeout=60")
    assert (done.returncode, "nothing ran on the device" in done.stderr) == (2, True), done.stderr


@slow
def test_a_thread_that_fills_a_queue_leaves_nobody_waiting(check):
    done, findings = check(
        f"""{LOOP}
        def fill(end):
            for batch in loader:
                batches.put(batch)
            for mark in end:
                batches.put(mark)
        loader, batches = DataLoader(x, 2), queue.Queue(2)
        (feeder := threading.Thread(target=fill, args=[[None]])).start()
        while (batch := batches.get()) is not None:
            step(batch)
        feeder.join()
        batches = queue.Queue(2)
        threading.Thread(target=fill, args=[[]]).start()
        taken = ((batches.get(), batches.task_done())[0] for _ in range(len(loader)))
        print(sum(len(model(batch.cuda())) for batch in taken), "rows")
        """,
        "--timeout=100",
    )
    assert (done.returncode, findings, "2000 rows" in done.stdout) == (0, [], True), done.stderr


@slow
def test_a_crash_in_a_library_keeps_its_whole_message_and_gets_no_advice(check):
    done, (finding,) = check(f"""{LOOP}
        step()
        model.load_state_dict(torch.nn.Linear(5, 1).state_dict())
        """)
    assert (done.returncode, finding["line"]) == (1, 9), done.stderr
    assert ("size mismatch for weight" in finding["problem"], finding["fix"]) == (True, "")


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "fault",
    [
        "import dataclasses as d; d.make_dataclass('Config', ['lr'], frozen=True)(1).lr = 2",
        "import torch.distributed.checkpoint as c; c.load({'w': x}, checkpoint_id='nowhere')",
    ],
    ids=["in generated code", "no Exception"],
)
def test_an_unusual_error_is_a_crash_at_the_users_line(check, fault):
    done, (finding,) = check(f"""{LOOP}
        step()
        {fault}
        """)
    assert (done.returncode, finding["line"]) == (1, 9), done.stderr


@slow
def test_ranks_jump_together_and_a_break_on_one_is_named(check):
    done, findings = check(
        f"""{LOOP}
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        model = torch.nn.parallel.DistributedDataParallel(model.cuda())
        for number in range(10**5):
            step(x[rank::500])
            if rank == 0:
                if number == 7_000:
                    model.module.weight.detach().numpy()
                if model.module.bias.item() > 9:
                    break
        """,
        "--ranks=2",
    )
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 15)], done.stderr
    assert "a branch never ran at train.py:16" in done.stdout


@slow
@pytest.mark.exhaustive
def test_a_script_is_steered_under_a_tool_that_compiles_it(tmp_path):
    source = f"""{LOOP}
        for number in range(10**6):
            step()
        print("the last step was", number)
        """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    tool = sys.executable, "-m", "cProfile", "-o", "profile", "train.py"
    done, _ = kit.check(tmp_path, "--steps=3", *tool, cwd=tmp_path)
    assert (done.returncode, "the last step was 999999" in done.stdout) == (0, True), done.stderr


@slow
def test_a_rewritten_script_looks_as_it_does_to_python(check, tmp_path):
    (tmp_path / "helper.py").write_text("def double(row):\n    return {'b': 2 * (row['a'] > 1)}\n")
    source = """
        import datasets, helper, inspect, sys, torch
        print("seen", __name__, __file__, __spec__, __package__, sys.argv, sys.path[0], dir())
        print("seen", inspect.getsource(helper.double).split())
        print("seen", datasets.fingerprint.Hasher.hash(helper.double))
        def clean(text):
            return text if len(text) > 1 else None
        def make(inner):
            return lambda row: [inner(clean(word)) for word in row if word]
        for function in (lambda row: clean(row)), make(clean):
            print("seen", datasets.fingerprint.Hasher.hash(function))
        torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").sum()
        """
    checked, _ = check(source, "--allow-writes")
    assert not (tmp_path / "__pycache__").exists()
    outputs = (done.stdout for done in (checked, kit.python(tmp_path / "train.py", cwd=tmp_path)))
    ours, pythons = ([line for line in out.splitlines() if "seen" in line] for out in outputs)
    assert (ours, len(ours)) == (pythons, 5)


@slow
def test_a_loop_of_function_transforms_is_checked(check):
    done, findings = check(f"""{LOOP}
        weight = torch.ones(4).cuda()
        for batch in DataLoader(x, 8):
            weight = weight - torch.func.grad(lambda w: (batch.cuda() @ w).mean())(weight)
        """)
    assert (done.returncode, findings) == (0, []), done.stderr


@slow
@pytest.mark.exhaustive
def test_an_error_in_our_reading_of_the_weights_is_ours(check):
    done, findings = check(f"""{LOOP}
        step()
        from trainer_plugins._sanity.rules import values
        values.own_part = lambda tensor: tensor.view(99)
        step()
        """)
    assert (done.returncode, findings, "please report it" in done.stderr) == (2, [], True)
