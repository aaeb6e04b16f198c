"""Fine-tunes a real model with a device bug in its loss: once without the plugin, once with it.

Runs on the GPU if there is one, and on the simulated accelerator if not.
"""

import argparse
import contextlib
from pydoc_data.topics import topics

import datasets
import torch
import transformers
from trl import SFTConfig, SFTTrainer

from trainer_plugins import DevicePlacementCallback
from trainer_plugins.losses import shift_labels, token_logps
from trainer_plugins.simulator import simulate


class WeightedTrainer(SFTTrainer):
    """Later tokens have seen more context, so they count for more."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        labels = shift_labels(inputs["labels"])
        logps = token_logps(logits, labels).cpu()  # the bug: harmless on a laptop
        weights = (labels != -100) * torch.linspace(0.5, 1, labels.shape[1], device=labels.device)
        losses = -logps * weights
        return losses.sum() / weights.sum()


def build_trainer(options):
    paragraphs = [
        text for page in topics.values() for text in page.split("\n\n") if len(text) > 300
    ]
    args = SFTConfig(
        options.output_dir,
        max_steps=options.steps,
        max_length=64,
        pad_to_multiple_of=None,
        per_device_train_batch_size=4,
        learning_rate=2e-4,
        logging_steps=max(options.steps // 4, 1),
        gradient_checkpointing=False,
        bf16=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    args._n_gpu = 1  # TRL refuses nn.DataParallel, which Trainer picks on a machine with more
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    return WeightedTrainer(
        model, args, train_dataset=datasets.Dataset.from_dict({"text": paragraphs})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--output-dir", default="outputs/weighted_sft")
    options = parser.parse_args()
    datasets.disable_progress_bars()

    with contextlib.nullcontext() if torch.accelerator.is_available() else simulate():
        trainer = build_trainer(options)
        print(f"\nWithout the plugin, on {trainer.args.device}:", flush=True)
        try:
            trainer.train()
        except RuntimeError as error:
            print(f"RuntimeError: {error}")

        print("\nWith the plugin:", flush=True)
        callback = DevicePlacementCallback()
        trainer.add_callback(callback)
        trainer.train()

    losses = [f"{log['loss']:.2f}" for log in trainer.state.log_history if "loss" in log]
    print(f"\nLoss: {' -> '.join(losses)}\n\n{callback.report}")


if __name__ == "__main__":
    main()
