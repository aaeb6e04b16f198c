"""job.py NAME: the fine-tune of that name in jobs.json, written as a user would write it."""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

FILE = json.loads(Path(__file__).with_name("jobs.json").read_bytes())


def load(job, folder):
    options = dict(job.get("load", {}))
    if "quantise" in job:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**job["quantise"])
    head = getattr(transformers, f"AutoModelFor{job.get('head', 'CausalLM')}")
    model = head.from_pretrained(folder, **options)
    if "quantise" in job:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if "lora" in job:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **job["lora"]))
    return model


def rows(job, count):
    ids = torch.randint(5, 1000, (job["length"],))
    mask = (torch.arange(len(ids)) < len(ids) - 8 * job.get("padded", False)).long()
    labels = 1 if job.get("head") == "SequenceClassification" else ids
    return [{"input_ids": ids, "attention_mask": mask, "labels": labels}] * count


class Distiller(transformers.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        with torch.no_grad():
            target = self.teacher(inputs["input_ids"], use_cache=False).logits.float().softmax(-1)
        logps = model(inputs["input_ids"], use_cache=False).logits.float().log_softmax(-1)
        return torch.nn.functional.kl_div(logps, target, reduction="batchmean")


def train(job, folder):
    settings = {"max_steps": 3, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **settings, **job["arguments"])
    trainer = (Distiller if job.get("teacher") else transformers.Trainer)(
        load(job, folder), arguments, train_dataset=rows(job, 1024), compute_metrics=lambda _: {}
    )
    if job.get("teacher"):
        trainer.teacher = load(job, folder).to(arguments.device)
    trainer.train()
    if "evaluate" in job:
        trainer.evaluate(rows(job, job["evaluate"]))


if __name__ == "__main__":
    job = FILE["jobs"][sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**FILE["models"][job["model"]]).save_pretrained(folder)
        train(job, folder)
