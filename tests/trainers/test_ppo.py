"""The three generations of PPOTrainer. Each test runs on the stacks that have its generation."""

import os
import random

import numpy as np
import pytest
import torch
import transformers

import kit
from kit import Scaled
from trainer_plugins import DeviceCollator, attach
from trainer_plugins.simulator._stand_ins.devices import forget_accelerate_state

trl = pytest.importorskip("trl")
IS_STEPPED = hasattr(getattr(trl, "PPOTrainer", None), "step")
stepped = pytest.mark.skipif(not IS_STEPPED, reason="needs TRL 0.11 or older")
QUERIES = [row["input_ids"] for row in kit.examples(2)]


def stepped_trainer(device):
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # the simulator restores it
    forget_accelerate_state()
    sizes = (
        {"mini_batch_size": 1}
        if hasattr(trl.PPOConfig, "mini_batch_size")
        else {"forward_batch_size": 1}
    )
    config = trl.PPOConfig(
        batch_size=2, ppo_epochs=1, accelerator_kwargs={"cpu": device == kit.CPU}, **sizes
    )
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    gpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(kit.VOCABULARY, n_embd=16, n_layer=1, n_head=2)
    )
    trainer = trl.PPOTrainer(
        config,
        trl.AutoModelForCausalLMWithValueHead.from_pretrained(gpt2),
        tokenizer=kit.tokenizer(),
    )
    trainer.current_device = device  # 0.11 takes it to be cuda:0
    return trainer


def step(trainer, responses=QUERIES):
    rewards = [torch.tensor(1.0), torch.tensor(-1.0)]
    stats = trainer.step(QUERIES, responses, rewards)
    trainer.log_stats(stats, {"query": ["a", "b"], "response": ["c", "d"]}, rewards)
    return float(stats["ppo/loss/total"])


@stepped
@pytest.mark.parametrize("way", ["collator", "attach"])
def test_a_collator_that_returns_host_tensors_inside_step(way, simulated_device):
    if trl.__version__ != "0.2.1":
        pytest.skip("later versions move what the collator returns")
    device = simulated_device

    def build(device):
        trainer = stepped_trainer(device)
        trainer.data_collator = lambda rows: {"input_ids": torch.stack(rows).cpu()}
        return trainer

    reference = build(kit.CPU)
    expected = [step(reference), step(reference)]
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        step(build(device))
    trainer = build(device)
    if way == "attach":
        attach(trainer)
    else:
        trainer.data_collator = DeviceCollator(trainer.data_collator)
    assert [step(trainer), step(trainer)] == pytest.approx(expected, rel=1e-4)


@stepped
def test_host_queries_through_generate_step_and_log_stats(simulated_device, capsys):
    def rollout(trainer):
        return step(
            trainer,
            [
                trainer.generate(query, max_new_tokens=5, pad_token_id=0)[0, -5:]
                for query in QUERIES
            ],
        )

    device = simulated_device
    expected = rollout(stepped_trainer(kit.CPU))
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        rollout(stepped_trainer(device))
    trainer, logged = stepped_trainer(device), {}
    trainer.accelerator.log = lambda logs, **kwargs: logged.update(logs)
    with attach(trainer) as plugin:
        assert rollout(trainer) == pytest.approx(expected, rel=1e-4)
    (finding,) = plugin.report.findings
    assert finding.file == __file__
    assert finding.fix.startswith("move it first: query.to(")
    assert logged["device_repairs"] == 2
    assert "1 device mismatch, 2 repairs" in capsys.readouterr().err


def looping_ppo():
    if IS_STEPPED:
        pytest.skip("needs TRL 0.12 to 1.12")
    return trl if hasattr(trl, "PPOTrainer") else pytest.importorskip("trl.experimental.ppo")


def test_a_reward_model_with_a_host_tensor(simulated_device):
    ppo = looping_ppo()
    prompts = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": [[3, 4, 5]] * 4})

    def build(device, callbacks):
        value, reward = (
            kit.llama("ForSequenceClassification", seed, num_labels=1) for seed in (1, 2)
        )
        reward.model.norm = Scaled(reward.model.norm)
        settings = {"total_episodes": 4, "response_length": 3, "num_sample_generations": 0}
        args = kit.arguments(device, ppo.PPOConfig, **settings)
        models = {
            "model": kit.llama(),
            "ref_model": kit.llama(),
            "reward_model": reward,
            "value_model": value,
        }
        return ppo.PPOTrainer(
            args,
            kit.tokenizer(),
            **models,
            train_dataset=prompts,
            eval_dataset=prompts,
            callbacks=callbacks,
        )

    def run(trainer):
        trainer.train()
        return kit.history(trainer, ["objective/scores", "loss/value_avg"])

    assert len(kit.assert_repaired(build, simulated_device, run=run)) == 1


def test_the_ppo_config_trains(tmp_path):
    pytest.importorskip("trl.experimental.ppo")
    arguments = [
        "--model_name_or_path",
        kit.save_checkpoint(tmp_path / "model"),
        "--output_dir",
        tmp_path,
    ]
    done = kit.python("examples/ppo.py", "--config", "configs/ppo.yaml", "--use_cpu", *arguments)
    assert (done.returncode, done.stdout.count("objective/scores")) == (0, 2), done.stderr
