"""A shortened trainer's `log_history` has the entries of the real run."""

import random

import pytest

import kit
from trainer_plugins._core import stand_ins
from trainer_plugins._core.patching import Patches
from trainer_plugins._rehearsal.check.job.later import log_history
from trainer_plugins._rehearsal.cut.trainers import Progress, ShortRun

STEPS_PER_EPOCH = 6


def trainer_with(**settings):
    trainer = kit.trainer(kit.CPU, data=kit.examples(2 * STEPS_PER_EPOCH), **settings)
    trainer.eval_dataset = {"near": kit.examples(2), "far": kit.examples(2)}
    return trainer


def train_briefly(trainer, steps, folder):
    with Patches() as patches:
        stand_ins.install(patches, ShortRun(steps, folder, None, Progress()).stand_ins())
        trainer.train()


def shapes(trainer):
    return [(sorted(entry), entry["epoch"]) for entry in trainer.state.log_history[:-1]]


@pytest.mark.parametrize("seed", range(8))
def test_it_has_the_real_runs_keys_and_epochs_in_their_order(seed, tmp_path):
    draw = random.Random(seed)
    settings = {
        "max_steps": draw.randint(9, 20),
        "logging_strategy": draw.choice(["steps", "steps", "epoch", "no"]),
        "eval_strategy": draw.choice(["steps", "epoch", "no"]),
        "logging_steps": draw.choice([1, 4, 0.3, 500]),
        "eval_steps": draw.choice([3, 7, 0.5]),
        "logging_first_step": draw.random() < 0.3,
        "eval_delay": draw.choice([0, 2, 8]),
    }
    real, short = trainer_with(**settings), trainer_with(**settings)
    real.train()
    train_briefly(short, 2, tmp_path)
    log_history.complete(short, settings["max_steps"], STEPS_PER_EPOCH)
    assert shapes(short) == [(keys, pytest.approx(at, abs=0.01)) for keys, at in shapes(real)]


def test_a_run_that_is_whole_gets_no_added_log_and_keeps_its_delay(tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 1, "eval_delay": 3}
    trainer = trainer_with(max_steps=3, logging_steps=2, **settings)
    train_briefly(trainer, 3, tmp_path)
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if "loss" in entry] == [2]
    assert [entry["step"] for entry in history if "eval_far_loss" in entry] == [3]


def test_it_stays_as_it_is_if_the_job_logs_by_itself(tmp_path):
    def loss(trainer, model, inputs):
        trainer.log({"tokens": 12})
        return model(**inputs).loss

    trainer = trainer_with(cls=kit.with_loss(loss), max_steps=50)
    train_briefly(trainer, 2, tmp_path)
    before = shapes(trainer)
    log_history.complete(trainer, 50, STEPS_PER_EPOCH)
    assert shapes(trainer) == before


@pytest.mark.slow
@pytest.mark.parametrize("case", kit.cases([("epoch", 0), ("steps", 1)], in_ci=[("epoch", 0)]))
def test_a_table_of_both_losses_goes_by_the_real_lengths(case, check):
    strategy, status = case
    done, findings = check(
        f"""
        import kit, pandas
        trainer = kit.trainer(
            None, data=kit.examples(40), output_dir="out", max_steps=-1, num_train_epochs=4,
            logging_strategy="{strategy}", logging_steps=7, eval_strategy="epoch",
            save_strategy="epoch", load_best_model_at_end=True,
        )
        trainer.train()
        history, best = trainer.state.log_history, trainer.state.best_model_checkpoint
        assert any(str(entry["step"]) == best.split("-")[-1] for entry in history[:-1])
        losses = {{key: [x[key] for x in history if key in x] for key in ("loss", "eval_loss")}}
        pandas.DataFrame(losses, index=range(4))
        """
    )
    assert (done.returncode, len(findings)) == (status, status), done.stderr
    assert ("running again" in done.stderr) == bool(status)
