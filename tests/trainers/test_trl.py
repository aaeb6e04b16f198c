import asyncio

import pytest
import torch
import trl_kit

import kit
from kit import Scaled
from trainer_plugins import DeviceCollator, DevicePlacementCallback


def test_sft_with_lora_checkpointing_and_accumulation(device):
    peft = pytest.importorskip("peft")

    def build(device, callbacks):
        model = kit.llama()
        model.model.layers[1].mlp = Scaled(model.model.layers[1].mlp)
        model.enable_input_require_grads()
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
        )
        settings = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
        return trl_kit.sft(device, callbacks, model=model, **settings)

    assert [finding.function for finding in kit.assert_repaired(build, device)] == ["forward"]


def test_sft_takes_a_wrapped_collator(device):
    expected = kit.trained(trl_kit.sft(kit.CPU, []))
    trainer = trl_kit.sft(device, [], dataloader_num_workers=1, save_strategy="epoch")
    kind = type(trainer.data_collator)
    trainer.data_collator = DeviceCollator(trainer.data_collator)
    assert isinstance(trainer.data_collator, kind)
    assert kit.trained(trainer) == pytest.approx(expected, rel=1e-3)


def test_dpo_with_a_reference_model_left_on_the_host(device):
    def build(device, callbacks):
        trainer = trl_kit.dpo(device, callbacks)
        trainer.ref_model.cpu()
        return trainer

    (finding,) = kit.assert_repaired(build, device)
    assert (finding.kind, finding.library.split()[0]) == ("module", "trl")


def test_dpo_precomputes_under_the_plugin(device):
    def build(device, callbacks):
        reference = kit.llama()
        reference.model.norm = Scaled(reference.model.norm)
        return trl_kit.dpo(
            device, callbacks, precompute_ref_log_probs=True, options={"ref_model": reference}
        )

    expected = kit.trained(build(kit.CPU, []))
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        build(device, []).train()
    assert kit.trained(build(device, [DevicePlacementCallback()])) == pytest.approx(
        expected, rel=1e-3
    )


def test_grpo_with_a_scorer_left_on_the_host(simulated_device):  # CUDA would sample other tokens
    def build(device, callbacks):
        scorer = kit.llama("ForSequenceClassification", seed=3, num_labels=1)

        def reward(completions, **kwargs):
            ids = torch.tensor([[3 + int(n)] for n in trl_kit.letters(completions)], device=device)
            return scorer(input_ids=ids).logits[:, 0].tolist()

        return trl_kit.grpo(device, callbacks, reward)

    assert kit.assert_repaired(build, simulated_device)[0].function == "reward"


def test_an_async_reward_function_is_repaired_on_trls_thread(simulated_device):
    if not hasattr(pytest.importorskip("trl.trainer.utils"), "start_event_loop_in_daemon"):
        pytest.skip("this TRL has no async reward functions")
    trainers = []

    def build(device, callbacks):
        async def reward(completions, **kwargs):
            scores = torch.tensor(trl_kit.letters(completions), device=device)
            return (scores * torch.full([1], 0.5)).tolist()

        trainers.append(trl_kit.grpo(device, callbacks, reward))
        return trainers[-1]

    async def modes():
        return torch.overrides._get_current_function_mode_stack()

    assert kit.assert_repaired(build, simulated_device)[0].function == "reward"
    assert not asyncio.run_coroutine_threadsafe(modes(), trainers[-1].async_loop).result()
