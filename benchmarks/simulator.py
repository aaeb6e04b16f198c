"""The simulator's own cost."""

import contextlib
import copy
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

from trainer_plugins.simulator import simulate

from .timing import duration, interleave, ratio

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
SCRIPT = """
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128256, (64, 128))]
args = TrainingArguments("out", per_device_train_batch_size=2)
Trainer(AutoModelForCausalLM.from_pretrained("llama"), args, train_dataset=data).train()
"""
LORA_SCRIPT = """
import peft, torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("llama", dtype="bfloat16")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128256, (64, 4096))]
settings = {"per_device_train_batch_size": 1, "bf16": True, "gradient_checkpointing": True}
args = TrainingArguments("out", **settings)
Trainer(model, args, train_dataset=data).train()
"""
QLORA_SCRIPT = """
import datasets, peft, tokenizers, torch, transformers, trl

transformers.MistralConfig().save_pretrained("mistral")
options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
load = transformers.AutoModelForCausalLM.from_pretrained
model = load("mistral", quantization_config=options, dtype=torch.bfloat16)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
data = datasets.Dataset.from_dict({"input_ids": [[5] * (100 + n * 37 % 900) for n in range(2000)]})
sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
args = trl.SFTConfig("out", optim="paged_adamw_8bit", **sizes)
lora = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05)
trl.SFTTrainer(model, args, None, data, processing_class=tokenizer, peft_config=lora).train()
"""
ROWS_SCRIPT = """
import datasets, numpy, pyarrow, transformers

ids = numpy.random.default_rng(0).integers(99, size=ROWS * 32, dtype="int32")
column = pyarrow.ListArray.from_arrays(numpy.arange(0, ids.size + 1, 32, dtype="int32"), ids)
data = datasets.Dataset(pyarrow.table({"input_ids": column, "labels": column}), fingerprint="a")
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=99, n_embd=12, n_layer=1))
transformers.Trainer(model, transformers.TrainingArguments("out"), train_dataset=data).train()
"""


def step(rounds):
    def seconds(context):
        with context() as device:
            if device not in runs:
                model = copy.deepcopy(distilgpt2).to(device)
                runs[device] = model, torch.optim.AdamW(model.parameters(), fused=True)
            model, optimizer = runs[device]
            start = time.perf_counter()
            model(ids.to(device), labels=ids.to(device)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return time.perf_counter() - start

    distilgpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=6)
    )  # its architecture
    ids, runs = torch.randint(50257, (4, 128)), {}
    contexts = [lambda: contextlib.nullcontext("cpu"), simulate, lambda: simulate(as_cuda=True)]
    cpu, plain, disguised = interleave(
        [functools.partial(seconds, c) for c in contexts], max(rounds // 3, 1)
    )
    yield f"distilgpt2 at 4 x 128: {ratio(plain, cpu)} of the CPU's {duration(cpu)} step"
    yield f"the same with the CUDA disguise: {ratio(disguised, cpu)}"


def _resident_bytes(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
    return 0


def shrink(rounds):
    yield f"a 70B Llama at 2 x 128: {_cost(SCRIPT, '--shrink')}"


def fit(rounds):
    yield f"a 70B Llama with LoRA at 1 x 4096: {_cost(LORA_SCRIPT, '--gpu', 'a100-80gb')}"
    yield f"a 7B Mistral with QLoRA at 4 x 1000: {_cost(QLORA_SCRIPT, '--gpu', 'a100-80gb')}"


def rows(rounds):
    for flags in (["--rows", "0"], []):
        cost = _cost(f"ROWS = 10**6{ROWS_SCRIPT}", *flags)
        yield f"a million tokenised rows, {'unread' if flags else 'all read'}: {cost}"


def _cost(script, *flags):
    with tempfile.TemporaryDirectory() as directory:
        transformers.LlamaConfig(**LLAMA_70B).save_pretrained(Path(directory, "llama"))
        Path(directory, "train.py").write_text(script)
        command = [sys.executable, "-m", "trainer_plugins", "check", *flags, "train.py"]
        start, peak, before = time.perf_counter(), 0, os.times()
        process = psutil.Popen(
            command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while process.poll() is None:
            peak = max(peak, _resident_bytes(process))
            time.sleep(0.02)
    elapsed = time.perf_counter() - start
    cpu = sum(os.times()[2:4]) - sum(before[2:4])  # of the processes that have ended
    cost = f"{elapsed:.0f} s, {cpu:.0f} CPU s, {peak / 1e9:.2f} GB"
    return f"{cost}, exit status {process.returncode}"
