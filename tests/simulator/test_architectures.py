"""One forward and backward pass gives the CPU's results, dropout and all."""

import copy

import pytest
import torch
import transformers
from torch import nn

import kit
from trainer_plugins import place
from trainer_plugins._rehearsal.check.job.shrink import shrink_config
from trainer_plugins.simulator import simulate

RTOL, ATOL = 1e-4, 1e-5
DECODERS = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox opt bloom falcon
    olmo2 mamba
"""
EXPERTS = "mixtral qwen2_moe qwen3_moe olmoe deepseek_v3 gpt_oss"
ENCODERS = "bert roberta distilbert electra deberta-v2 modernbert"
ENCODER_DECODERS = "t5 bart marian"
VISION = "vit swin convnext resnet dinov2 clip_vision_model"
AUDIO = "wav2vec2 hubert whisper"
STAGES = {"depths": [1] * 4, "hidden_sizes": [8] * 4}
SETTINGS = {
    "swin": {"depths": [2], "num_heads": [2], "embed_dim": 8, "window_size": 4},
    "convnext": STAGES,
    "resnet": STAGES,
    "wav2vec2": {"conv_dim": [8] * 7},
    "hubert": {"conv_dim": [8] * 7},
    "whisper": {"max_source_positions": 8},
}


def build(name):
    config = transformers.AutoConfig.for_model(name, **SETTINGS.get(name, {}))
    if name not in ("swin", "convnext", "resnet"):
        shrink_config(config)
    for option, value in {
        "vocab_size": 40,
        "decoder_vocab_size": 40,
        "pad_token_id": 0,
        "image_size": 32,
    }.items():
        if hasattr(config, option):
            setattr(config, option, value)
    torch.manual_seed(0)
    ids = torch.randint(3, 40, (2, 7))
    inputs = {"input_ids": ids, "attention_mask": torch.tensor([[1] * 7, [1] * 5 + [0] * 2])}
    if name in VISION.split():
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32)}
    elif name == "whisper":
        inputs = {"input_features": torch.randn(2, 80, 16)}
    elif name in AUDIO.split():
        inputs, config.apply_spec_augment = {"input_values": torch.randn(2, 1600)}, False
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return transformers.AutoModel.from_config(config).train(), inputs


def results(model, inputs, device):
    model = copy.deepcopy(model).to(device)
    torch.manual_seed(1)
    output = model(**place(inputs, device))[0]
    output.sin().mean().backward()
    return place([output.detach(), {name: p.grad for name, p in model.named_parameters()}], "cpu")


@pytest.mark.parametrize(
    "name", " ".join([DECODERS, EXPERTS, ENCODERS, ENCODER_DECODERS, VISION, AUDIO]).split()
)
def test_transformers(name, simulated_device):
    model, inputs = build(name)
    expected = results(model, inputs, kit.CPU)
    with kit.repairing(simulated_device) as report:
        actual = results(model, inputs, simulated_device)
    torch.testing.assert_close(actual, expected, rtol=RTOL, atol=ATOL)
    assert not report.findings


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, simulated_device):
    model, inputs = kind(3, 4, num_layers=2, bidirectional=True), {"input": torch.randn(5, 2, 3)}
    expected = results(model, inputs, kit.CPU)
    torch.testing.assert_close(
        results(model, inputs, simulated_device), expected, rtol=RTOL, atol=ATOL
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", " ".join([DECODERS, EXPERTS, ENCODERS, VISION]).split())
def test_transformers_takes_its_cuda_paths_under_the_disguise(name):
    model, inputs = build(name)
    with simulate(as_cuda=True) as device, torch.autocast("cuda", torch.bfloat16):
        assert results(model.bfloat16(), inputs, device)[0].isfinite().all()
