"""`check` goes through every row, and reaches what a job does later."""

import json
import random
import re

import datasets
import numpy
import pytest
import torch

import kit
from trainer_plugins._rehearsal.check.job.rows.arrow import Columns
from trainer_plugins._rehearsal.check.job.rows.survey import Survey
from trainer_plugins._rehearsal.check.job.rows.traits import Measure, Trait, merge, traits_of

slow = pytest.mark.slow
LOOP = """
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 3)).cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.arange(40_000) % 10
        y = x % 3
        def step(a, b):
            torch.nn.functional.cross_entropy(model(a.cuda()), b.cuda()).backward()
            optimizer.step(), optimizer.zero_grad()"""


@pytest.fixture
def check(check):
    """With no limit of time on the rows, which a busy machine would reach."""
    return lambda source, *options: check(source, "--rows=all", *options)


def random_rows(draw, count):
    return [[draw.randrange(500) for _ in range(draw.randint(1, 60))] for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
def test_the_picked_batches_hold_every_extreme(seed):
    rows = random_rows(random.Random(seed), 80)
    batches = [traits_of({"input_ids": torch.tensor([row])}) for row in rows]
    survey, everything, ran = Survey(batches[0]), {}, dict(batches[0])
    for position, traits in enumerate(batches):
        survey.add(position, traits)
        merge(everything, traits.items())
    for position in survey.picks(list(Measure)):
        merge(ran, batches[position].items())
    assert ran == everything


@pytest.mark.parametrize("seed", range(10))
def test_arrow_finds_the_extremes_of_the_rows_that_are_reached(seed):
    draw = random.Random(seed)
    data = datasets.Dataset.from_dict({"ids": random_rows(draw, 200)}).shuffle(seed)
    order = draw.sample(range(200), 120)
    columns, rows = Columns(data, numpy.array(order), numpy.arange(4, 121, 4)), data[order]["ids"]
    picked = [row for p in columns.extremes(float("inf")) for row in rows[4 * p : 4 * p + 4]]
    for measure in (len, max, lambda row: -len(row), lambda row: -min(row)):
        assert max(map(measure, picked)) == max(map(measure, rows))
    long = [place for place, row in enumerate(rows) if len(row) >= 50]
    found = columns.rows_from(Trait(Measure.LONGEST, "ids", 1), 50)
    assert found == (order[long[0]], long[0] // 4, len(long))


@slow
def test_a_bad_row_is_named_with_its_step_and_its_kin(check):
    done, (finding,) = check(f"""{LOOP}
        y[[30_001, 35_000]] = 3
        rows = TensorDataset(x, y)
        for a, b in DataLoader(rows, 8, num_workers=1, multiprocessing_context="fork"):
            step(a, b)
        """)
    assert (done.returncode, finding["subject"]) == (1, "row 30001 of the training set")
    assert "dies at step 3,751. Rows like it: 2" in finding["problem"]


@slow
@pytest.mark.exhaustive
def test_loaders_that_are_read_side_by_side_stay_paired_and_are_each_surveyed(check):
    done, (finding,) = check(f"""{LOOP}
        ragged = [x[: 1 + number * 7 % 31 + 9 * (number == 3_000)] for number in range(4_000)]
        pair = [DataLoader(rows, None) for rows in (ragged, [row % 3 for row in ragged])]
        for a, b in zip(*pair, strict=True):
            step(a, b)
        y[30_001] = 3
        for a, b in zip(DataLoader(x, 8), DataLoader(y, 8)):
            step(a, b)
        """)
    assert (done.returncode, finding["subject"]) == (1, "row 30001 of the training set")
    assert "88,000 of 88,000 rows" in done.stdout


@slow
@pytest.mark.exhaustive
def test_each_row_is_counted_once_however_its_loader_is_read(check):
    done, findings = check(f"""{LOOP}
        import accelerate
        ahead = accelerate.Accelerator().prepare(DataLoader(x[:9_999], 8))
        for a, b in zip(ahead, DataLoader(y[:9_999], 8)):
            step(a, b)
        batches = iter(DataLoader(TensorDataset(x, y), 8))
        for _ in range(5_000):
            step(*next(batches))
        """)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "59,998 of 59,998 rows" in done.stdout


@slow
@pytest.mark.exhaustive
def test_a_loop_that_cycles_through_its_loader_ends(check):
    done, findings = check(
        f"""{LOOP}
        import accelerate
        loader = accelerate.Accelerator().prepare(DataLoader(TensorDataset(x[:999], y[:999]), 8))
        def cycle():
            while True:
                yield from loader
        batches, count = cycle(), 0
        while count < 700_000:
            next(batches), step(*next(batches))
            count += 1
        print("the last line")
        """,
        "--timeout=200",
    )
    assert (done.returncode, findings) == (0, []), done.stderr
    assert re.search(r"the last line.* 999 of 999 rows", done.stdout, re.DOTALL)


@slow
def test_an_epoch_that_ends_after_one_step_is_not_counted_as_another_set(check):
    done, _ = check(f"""{LOOP}
        import accelerate
        loader = accelerate.Accelerator().prepare(DataLoader(TensorDataset(x[:96], y[:96]), 8))
        for steps in (6, 1):
            batches = iter(loader)
            for _ in range(steps):
                next(batches), step(*next(batches))
        """)
    assert " 96 of 96 rows" in done.stdout


@slow
@pytest.mark.exhaustive
def test_a_generator_that_ends_with_its_loader_keeps_feeding_a_bare_next(check):
    done, findings = check(
        f"""{LOOP}
        def moved(loader):
            for a, b in loader:
                yield a.cuda(), b.cuda()
        batches = moved(DataLoader(TensorDataset(x, y), 8))
        for _ in range(4_000):
            step(*next(batches))
        """,
        *("--steps=3", "--settle=1"),
    )
    assert (done.returncode, findings) == (0, []), done.stderr


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("outside", "inside", "outer", "inner", "status"),
    [
        ("batches = forever(loader)", "pass", 1_800, 2, 0),
        ("batches = forever(loader)", "pass", 2, 1_900, 1),
        ("batches = iter(loader)", "pass", 2, 1_900, 1),
        ("pass", "batches = forever(loader)", 2, 1_900, 0),
    ],
)
def test_a_pass_is_read_as_far_as_the_loops_that_it_outlasts_go(
    outside, inside, outer, inner, status, check
):
    done, findings = check(f"""{LOOP}
        y[30_001] = 3
        def forever(loader):
            while True:
                yield from loader
        loader = DataLoader(TensorDataset(x, y), 8)
        {outside}
        for _ in range({outer}):
            {inside}
            for _ in range({inner}):
                step(*next(batches))
        """)
    assert done.returncode == status, done.stderr
    assert [finding["subject"] for finding in findings] == [
        "row 30001 of the training set"
    ] * status


@slow
@pytest.mark.exhaustive
def test_a_count_that_our_cuts_have_changed_is_no_crash(check):
    done, findings = check(f"""{LOOP}
        seen, history, rows = 0, [], TensorDataset(x, y)
        for epoch in range(20):
            for a, b in DataLoader(rows, 8):
                history.append(step(a, b) or 0.0)
        for a in DataLoader(x[:4_000], 8):
            seen += len(model(a.cuda()))
        assert seen == 4_000
        torch.tensor(history).view(20, 5_000)
        """)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "running again with whole evaluations" in done.stdout + done.stderr


@slow
def test_an_array_that_a_cut_evaluation_leaves_unfilled_is_no_crash(check):
    done, findings = check(f"""{LOOP}
        scores = torch.full((1_000,), torch.nan)
        for rows in DataLoader(range(1_000), 4):
            scores[rows] = model(x[rows].cuda())[:, 0].detach().cpu()
        assert scores.isfinite().all()
        """)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "running again with whole evaluations" in done.stdout + done.stderr


@slow
def test_the_last_batch_runs_though_the_survey_ends_before_it(check):
    done, (finding,) = check(
        f"""{LOOP}
        class Transformed(TensorDataset):
            def __getitem__(self, row):
                return torch.nn.Identity()(super().__getitem__(row))
        for a, b in DataLoader(Transformed(x[:39_993], y[:39_993]), 8):
            step(a, b.squeeze())
        """,
        "--rows=100",
    )
    assert (done.returncode, finding["subject"]) == (1, "the last batch"), done.stderr
    assert "dies at step 5,000" in finding["problem"]


@slow
@pytest.mark.parametrize("drop_last", kit.cases([False, True], in_ci=[False]))
def test_code_that_starts_in_a_late_epoch_meets_the_short_last_batch(drop_last, check):
    done, findings = check(
        f"""{LOOP}
        loader = DataLoader(TensorDataset(x[:803], y[:803]), 8, drop_last={drop_last})
        for epoch in range(5000):
            for a, b in loader:
                step(a, b * torch.ones(8).long() if epoch > 4000 else b)
        """,
        *("--steps=3", "--settle=1"),
    )
    assert done.returncode == (not drop_last), done.stderr
    assert int(re.search(r"steps and ([\d,]+) later", done.stdout)[1].replace(",", "")) < 2000
    assert drop_last or "dies at step 101 of that epoch" in findings[0]["problem"]


@slow
@pytest.mark.exhaustive
def test_a_branch_that_was_reached_is_not_said_to_be_missed_by_a_worker(check):
    done, _ = check(f"""{LOOP}
        loader = DataLoader(TensorDataset(x, y), 8, num_workers=1, multiprocessing_context="fork")
        for number, (a, b) in enumerate(loader):
            step(a, b)
            if number == 4_000:
                print("reached the branch")
        """)
    assert "reached the branch" in done.stdout
    assert "not reached" not in done.stdout + done.stderr


@slow
def test_lightning_validates_a_cut_epoch_and_goes_on_to_its_test(check):
    done, findings = check(
        f"""{LOOP}
        import lightning
        class Job(lightning.LightningModule):
            def training_step(self, batch):
                return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            def validation_step(self, batch):
                self.log("score", self.training_step(batch))
            def test_step(self, batch):
                pass
            def on_test_start(self):
                raise KeyError("in the test")
            def configure_optimizers(self):
                return optimizer
        job, loader = Job(), DataLoader(TensorDataset(x, y), 8)
        few = DataLoader(TensorDataset(x[:20], y[:20]), 8)
        job.model, stop = model, lightning.pytorch.callbacks.EarlyStopping("score")
        trainer = lightning.Trainer(devices=1, max_epochs=50, callbacks=[stop], logger=False)
        trainer.fit(job, loader, few)
        trainer.test(job, loader)
        """,
        *("--rows=0", "--settle=1"),
    )
    # No row is blamed, though the last batch that ran was a short one.
    assert (done.returncode, findings, "in the test" in done.stderr) == (2, [], True), done.stderr


@slow
@pytest.mark.parametrize(
    ("test", "data", "options", "end"),
    [
        ("self.global_step == 77_000", "rows", "max_epochs=50", 50),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("self.current_epoch == 31", "rows", "max_steps=50 * len(loader)", 50),
                ("number == 3_000", "Stream()", "max_epochs=50", 50),
                ("number == 3_000", "rows", "max_epochs=100, accumulate_grad_batches=2", 100),
            ]
        ),
    ],
)
def test_lightning_comes_to_a_branch_and_ends_at_the_real_step(test, data, options, end, check):
    done, findings = check(
        f"""{LOOP}
        import lightning
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return zip(x[:32_000], y)
        class Job(lightning.LightningModule):
            def training_step(self, batch, number):
                if {test}:
                    next(self.parameters()).detach().numpy()
                if number == 4_000:
                    raise KeyError("past the epoch's end")
                return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            def on_train_end(self):
                print("ends at", self.current_epoch, self.global_step)
            def configure_optimizers(self):
                return optimizer
        (job := Job()).model, rows = model, TensorDataset(x[:32_000], y[:32_000])
        loader = DataLoader({data}, 8)
        lightning.Trainer(devices=1, {options}, enable_progress_bar=False).fit(job, loader)
        """,
        "--steps=3",
    )
    assert [finding["kind"] for finding in findings] == ["host"], done.stderr
    assert f"ends at {end} 200000\n" in done.stdout


@slow
@pytest.mark.exhaustive
def test_an_error_in_the_last_steps_own_branch_is_not_the_last_batchs(check):
    done, findings = check(f"""{LOOP}
        loader, seen = DataLoader(TensorDataset(x[:9_999], y[:9_999]), 8), set()
        for number, (a, b) in enumerate(loader):
            step(a, b), seen.add(number)
            if number == len(loader) - 1:
                assert len(seen) == len(loader)
        """)
    assert (done.returncode, findings) == (0, []), done.stdout


@slow
@pytest.mark.exhaustive
def test_a_short_batch_is_named_though_the_loop_knows_it_for_the_last(check):
    _, (finding,) = check(f"""{LOOP}
        loader = DataLoader(TensorDataset(x[:9_999], y[:9_999]), 8)
        for number, (a, b) in enumerate(loader):
            if number == len(loader) - 1:
                print("the last")
            step(a.view(8), b)
        """)
    assert finding["subject"] == "the last batch"


@slow
@pytest.mark.exhaustive
def test_a_second_data_set_of_the_same_size_is_surveyed_too(check):
    done, (finding,) = check(f"""{LOOP}
        wrong = y.clone().index_fill(0, torch.tensor(30_001), 3)
        for labels in (y, wrong):
            for a, b in DataLoader(TensorDataset(x, labels), 8):
                step(a, b)
        """)
    assert (done.returncode, finding["subject"]) == (1, "row 30001 of the training set")


@slow
def test_what_the_real_run_never_meets_is_no_fault(check):
    done, findings = check(f"""{LOOP}
        y[30_001] = 3
        for number, (a, b) in enumerate(DataLoader(TensorDataset(x, y), 8)):
            step(a, b)
            if number == 9_000:
                1 / 0
            if number >= 2_000:
                break
        with torch.no_grad():
            guesses = [model(a.cuda()).argmax(-1).cpu() for a in DataLoader(x[:4_000], 8)]
        print((torch.cat(guesses) == y[:4_000]).float().mean())

        import kit, transformers
        rows = kit.examples(2_000)
        rows[1_500] = {{"input_ids": torch.full((6,), 99)}}
        in_order = {{"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 4}}
        trainer = kit.trainer(None, data=rows, max_steps=100, **in_order)
        trainer.train()
        assert len(trainer.predict(kit.examples(1_000)).predictions) == 1_000
        """)
    assert (done.returncode, findings) == (0, []), done.stderr


@slow
def test_later_branches_and_the_last_line_are_reached(check):
    done, findings = check(f"""{LOOP}
        rows = TensorDataset(x, y)
        for epoch in range(50):
            for number, (a, b) in enumerate(DataLoader(rows, 8)):
                step(a, b)
                if (number + 1) % 3_000 == 0:
                    model[1].weight.detach().numpy()
            if epoch % 20 == 19:
                model[0].weight.detach().numpy()
        batches = iter(DataLoader(TensorDataset(x, y), 8))
        while (batch := next(batches, None)) is not None:
            step(*batch)
        model[1].bias.detach().numpy()
        """)
    assert done.returncode == 1, done.stderr
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 14), ("host", 16), ("host", 20)]


@slow
@pytest.mark.exhaustive
def test_a_trainer_reaches_its_callbacks_and_its_best_metric(check, tmp_path):
    done, (sampled, crash) = check(
        """
        import kit
        sample = kit.EachStep(lambda model, step: step % 700 or model.lm_head.weight.data.numpy())
        every = {"eval_strategy": "steps", "save_strategy": "steps", "logging_steps": 100}
        kit.trainer(None, max_steps=1_000, callbacks=[sample], save_total_limit=1, **every).train()
        best = {"load_best_model_at_end": True, "metric_for_best_model": "f1"}
        kit.trainer(None, max_steps=1_000, **best, **every).train()
        """
    )
    assert (done.returncode, sampled["line"], crash["kind"]) == (1, 2, "crash"), done.stderr
    assert "metric_for_best_model" in crash["fix"]
    coverage = json.loads((tmp_path / "found.json").read_text())["coverage"]
    assert coverage["checkpoint_bytes"] > 3 * 4 * kit.llama().num_parameters()


NAMED_CHECKPOINTS = [
    ("save_strategy='steps', max_steps=9_000", "'checkpoint-4500'", 0),
    ("save_strategy='steps', max_steps=9_001, save_total_limit=1", "f'checkpoint-{9001}'", 0),
    ("save_strategy='epoch', max_steps=-1, num_train_epochs=9", "'checkpoint-400'", 0),
    ("save_strategy='steps', max_steps=9_000", "'checkpoint-4501'", 2),
    ("save_strategy='steps', max_steps=9_000, save_total_limit=2", "'checkpoint-500'", 2),
]


@slow
@pytest.mark.parametrize("case", kit.cases(NAMED_CHECKPOINTS, in_ci=NAMED_CHECKPOINTS[:1]))
def test_a_trainer_saves_a_checkpoint_that_the_job_names_if_the_real_run_keeps_it(case, check):
    settings, step, status = case
    source = f"""
        import kit, os
        kit.trainer(None, data=kit.examples(200), output_dir="out", {settings}).train()
        os.stat(os.path.join("out", {step}, "model.safetensors"))
        """
    done, findings = check(source, "--settle=1")
    assert (done.returncode, findings) == (status, []), done.stderr


@slow
def test_a_trainer_reaches_what_waits_for_the_users_own_counts(check):
    done, findings = check(
        """
        import kit, transformers
        class Counting(transformers.Trainer):
            calls = 0
            def training_step(self, model, *args, **kwargs):
                self.calls += 1
                if self.calls % 301 == 0:
                    print("call", self.calls, self.state.global_step)
                return super().training_step(model, *args, **kwargs)
        class Sampling(transformers.TrainerCallback):
            steps = odd = 0
            def on_evaluate(self, *args, metrics, **kwargs):
                self.loss = metrics["eval_loss"]
            def on_save(self, args, state, control, **kwargs):
                state.global_step != 900 or print('saved at', 900)
            def on_step_end(self, args, state, control, model, **kwargs):
                self.steps += 1
                self.odd += self.steps == 1
                if self.steps == 700:
                    print("step", self.steps, state.global_step, self.loss)
                    model.lm_head.weight.data.numpy()
                if self.odd > 5 or self.steps > 1_000:
                    raise RuntimeError("the real run never comes here")
        sampling, sizes = Sampling(), {"max_steps": 1_000, "gradient_accumulation_steps": 2}
        every = dict(eval_strategy="steps", save_strategy="steps", eval_steps=300, save_steps=300)
        kit.trainer(None, cls=Counting, callbacks=[sampling], **sizes, **every).train()
        assert type(sampling.steps) is int
        """
    )
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 20)], done.stderr
    assert "saved at 900" in done.stdout
    assert {"call 301 150", "step 700 700"} <= set(re.findall(r"\w+ \d+ \d+", done.stdout))


@slow
def test_a_called_function_keeps_the_step_and_a_count_of_bad_batches_is_left_alone(check):
    done, findings = check(f"""{LOOP}
        class Job:
            steps = bad = 0
            def take(self, a, b):
                step(a, b)
                self.steps += 1
                if self.steps % 3_000 == 0:
                    model[1].weight.detach().numpy()
                self.bad += not len(a)
                if self.bad > 10:
                    raise RuntimeError("too many empty batches")
        job = Job()
        for a, b in DataLoader(TensorDataset(x, y), 8):
            job.take(a, b)
        """)
    assert [(f["kind"], f["line"]) for f in findings] == [("host", 15)], done.stderr
    assert "a branch never ran at train.py:17" in done.stdout


@slow
@pytest.mark.parametrize(("size", "status"), [(3, 1), (8, 0)])
def test_the_last_batch_is_the_real_runs_whatever_shrink_caps(size, status, check):
    done, findings = check(
        f"""
        import kit, torch
        def loss(trainer, model, inputs):
            scores = model(inputs["input_ids"]).logits[:, 0, :1].squeeze()
            targets = inputs["labels"][:, 0] * 0.0
            return torch.nn.functional.binary_cross_entropy_with_logits(scores, targets)
        sizes = {{"per_device_train_batch_size": {size}, "max_steps": -1, "num_train_epochs": 1}}
        kit.trainer(None, cls=kit.with_loss(loss), data=kit.examples(499), **sizes).train()
        """,
        "--shrink",
    )
    assert done.returncode == status, done.stderr
    assert [finding["subject"] for finding in findings] == ["the last batch"] * status


@slow
def test_a_row_that_trl_has_shuffled_keeps_its_number(check):
    done, (finding,) = check(
        """
        import datasets, kit, transformers, trl
        sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 300}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=99, **sizes))
        texts = kit.texts(600)
        texts[422] = "long " * 80
        options = {"max_steps": -1, "shuffle_dataset": True, "per_device_train_batch_size": 8}
        data = datasets.Dataset.from_dict({"text": texts})
        args = kit.arguments(None, trl.SFTConfig, **options)
        trl.SFTTrainer(model, args, train_dataset=data, processing_class=kit.tokenizer()).train()
        """,
        "--shrink",
    )
    assert (done.returncode, finding["subject"][:8]) == (1, "row 422 "), done.stderr


@slow
@pytest.mark.exhaustive
def test_ranks_whose_streams_end_apart_hang(check):
    done, (finding,) = check(
        """
        import os, torch
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        class Share(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.randn(500 + 4 * rank, 2) + rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(Share(), 2):
            model(x.cuda()).sum().backward(), optimizer.step(), optimizer.zero_grad()
        """,
        "--ranks=2",
    )
    assert (done.returncode, finding["kind"]) == (1, "hang"), done.stderr
    assert "250 and 252" in finding["problem"]


@slow
@pytest.mark.exhaustive
def test_ranks_that_a_skipped_batch_has_put_out_of_step_come_to_their_hang_in_time(check):
    done, findings = check(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(300):
            if rank == 1 and step == 100:
                continue
            model(torch.ones(1).cuda()).backward(), optimizer.step(), optimizer.zero_grad()
        dist.barrier()
        """,
        *("--ranks=2", "--timeout=90"),
    )
    assert (done.returncode, {f["kind"] for f in findings}) == (1, {"hang"}), done.stderr


@slow
def test_memory_that_grows_is_extended_to_the_whole_loop(check, tmp_path):
    done, (finding,) = check(
        """
        import torch
        model = torch.nn.Linear(8, 2**16).cuda()
        with torch.no_grad():
            kept = [model(x.cuda()) for x in torch.utils.data.DataLoader(torch.ones(2**17, 8), 256)]
        """,
        "--gpu=a10g",
    )
    memory = json.loads((tmp_path / "found.json").read_text())["memory"]
    assert (done.returncode, finding["kind"]) == (1, "memory"), done.stderr
    assert memory["peak_bytes"] == pytest.approx(2**17 * 2**16 * 4, rel=0.01)


@slow
def test_rows_limits_the_pass_and_the_coverage_says_so(check):
    done, findings = check(
        f"""{LOOP}
        y[30_001] = 3
        for a, b in DataLoader(TensorDataset(x, y), 8):
            step(a, b)
        """,
        *("--rows=800", "--steps=3"),
    )
    assert (done.returncode, findings) == (0, []), done.stderr
    assert re.search(r"\d of 40,000 rows.*--rows all", done.stdout)
