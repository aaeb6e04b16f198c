"""A loss that is right on one process and wrong on two.

trainer-plugins align examples/per_rank_mean.py            # not aligned
trainer-plugins align examples/per_rank_mean.py --stock    # aligned
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class MeanTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss  # the mean over this rank's tokens, however few


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


data = [{"input_ids": torch.randint(1, 50, (3 + i * 7 % 20,))} for i in range(32)]
config = GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
args = TrainingArguments("outputs/per_rank_mean", per_device_train_batch_size=2, disable_tqdm=True)
trainer_class = Trainer if "--stock" in sys.argv else MeanTrainer
trainer_class(GPT2LMHeadModel(config), args, collate, data).train()
