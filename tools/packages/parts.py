"""Tiny models, data and trainers for the jobs."""

import os

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

IDS = torch.arange(3, 67).view(8, 8) % 32
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
SIZES = {"vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = transformers.LlamaConfig(**SIZES, intermediate_size=64)
GPT2 = transformers.GPT2Config(**SIZES, bos_token_id=1, eos_token_id=1)
ADAM = {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}}
AUTO_ADAM = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
CLASSES = transformers.LlamaForCausalLM, transformers.GPT2LMHeadModel  # imported before the fork


def llama():
    return AutoModelForCausalLM.from_config(LLAMA)


def saved(config=LLAMA):
    """Each rank's own copy, though transformers saves on the first alone."""
    model, folder = AutoModelForCausalLM.from_config(config), f"model-{os.getpid()}"
    config.save_pretrained(folder)
    torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
    return folder


def quantised(config=LLAMA, bits=4, device_map=None, dtype=torch.bfloat16, **options):
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **options)
    return AutoModelForCausalLM.from_pretrained(
        saved(config), quantization_config=settings, device_map=device_map, dtype=dtype
    )


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def arguments(kind=TrainingArguments, **changes):
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    settings |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return kind("out", **settings | changes)


def trainer(model=None, rows=ROWS, **changes):
    return Trainer(model or llama(), arguments(**changes), train_dataset=rows, eval_dataset=rows)


def train(model=None, rows=ROWS, **changes):
    return trainer(model, rows, **changes).train().global_step


def zero(stage=2, options=(), **changes):
    """A config as Trainer's users write one."""
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = dict.fromkeys((*names, "gradient_clipping"), "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    options = {"stage": stage, "reduce_bucket_size": 10**4, **dict(options)}
    return config | {"zero_optimization": options} | changes


def engine(stage=1, optimizer=None, **changes):
    import deepspeed

    model = torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 2}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10**4}}
    config |= {} if optimizer else {"optimizer": ADAM}
    config = {key: value for key, value in (config | changes).items() if value is not None}
    own = optimizer and optimizer(model.parameters(), lr=0.1)
    return deepspeed.initialize(model=model, optimizer=own, config=config)[0]


def step(engine, dtype=torch.float32):
    engine.backward(engine(torch.ones(2, 4, device="cuda", dtype=dtype)).sum())
    engine.step()
    return engine.global_steps


class Regressor(torch.nn.Linear):
    """`noise` adds a float32 tensor to its input."""

    def __init__(self, noise):
        super().__init__(4, 1)
        self.noise = noise

    def forward(self, x, labels):
        x = x + torch.rand(x.shape, device=x.device) if self.noise else x
        return {"loss": (super().forward(x).squeeze(1) - labels).square().mean()}


FLOAT_ROWS = [{"x": torch.ones(4), "labels": 1.0}] * 8
