import pytest
import torch
import transformers
import trl_kit
from reduction_kit import assert_step_matches_the_definition

import kit
from trainer_plugins import DevicePlacementCallback, attach


@pytest.mark.parametrize(("size", "accumulation"), [(8, 1), (2, 4), (3, 4)])
@pytest.mark.parametrize("reduction", ["token", "sample", "square"])
@pytest.mark.parametrize("layout", ["padded", "packed", "sft_padded", "sft_packed"])
def test_the_gradient_does_not_depend_on_the_batching(
    layout, reduction, size, accumulation, device
):
    assert_step_matches_the_definition(layout, reduction, device, size, accumulation)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=kit.VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.MixtralConfig(
        vocab_size=kit.VOCABULARY, output_router_logits=True, router_aux_loss_coef=0.5, **sizes
    )
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    "build",
    [
        lambda c: kit.trainer(
            kit.CPU, data=kit.examples(ragged=True), callbacks=c, gradient_accumulation_steps=2
        ),
        lambda c: kit.trainer(kit.CPU, model=t5(), data=kit.examples(ragged=True), callbacks=c),
        lambda c: kit.trainer(kit.CPU, model=mixtral(), callbacks=c),
        lambda c: trl_kit.sft(
            kit.CPU, c, model=kit.llama(attention_dropout=0.5), gradient_accumulation_steps=2
        ),
    ],
)
def test_token_equals_the_stock_loss_and_keeps_the_metrics(build):
    def run(callbacks):
        trainer = build(callbacks)
        trainer.train()
        trainer.evaluate(trainer.train_dataset)
        return kit.history(trainer, ["loss", "grad_norm", "eval_loss", "mean_token_accuracy"])

    assert run([DevicePlacementCallback(loss_reduction="token")]) == pytest.approx(
        run([]), rel=1e-4
    )


def test_a_loss_of_the_users_own_is_never_replaced():
    trainer = kit.trainer(kit.CPU, cls=kit.with_loss(kit.weighted_loss))
    with pytest.raises(ValueError, match="OwnLossTrainer has a compute_loss of its own"):
        attach(trainer, loss_reduction="sample")
    assert "train" not in vars(trainer)
    trainer = kit.trainer(kit.CPU, label_smoothing_factor=0.1)
    with (
        attach(trainer, loss_reduction="sample"),
        pytest.raises(ValueError, match="label_smoothing"),
    ):
        trainer.train()


def unshifted():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}
    return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=kit.VOCABULARY, **sizes))


def prompt_tuned():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=1)
    return peft.get_peft_model(kit.llama(), config)


@pytest.mark.parametrize("build", [unshifted, prompt_tuned])
def test_a_model_that_pairs_labels_otherwise_is_refused(build):
    callback = DevicePlacementCallback(loss_reduction="sample")
    with pytest.raises(ValueError, match=r"loss_reduction.*(another loss|prompt tuning)"):
        kit.trainer(kit.CPU, model=build(), callbacks=[callback]).train()
