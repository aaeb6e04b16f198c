"""Trains on a laptop, and would crash on a GPU five times over.

trainer-plugins check examples/five_bugs.py
"""

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
teacher = GPT2LMHeadModel(config).eval()
class_weights = torch.linspace(1, 2, config.vocab_size)
seen = torch.zeros(config.vocab_size)


class DistillingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = inputs["input_ids"]
        logits, labels = model(ids).logits[:, :-1], ids[:, 1:]
        losses = F.cross_entropy(logits.mT, labels, weight=class_weights, reduction="none")
        losses = losses * torch.linspace(0, 1, labels.shape[1])
        with torch.no_grad():
            target = teacher(ids).logits[:, :-1]
        seen[labels] += 1
        self.last_losses = losses.detach().numpy()
        return losses.mean() + F.mse_loss(logits, target)


data = [{"input_ids": ids} for ids in torch.randint(config.vocab_size, (64, 9))]
args = TrainingArguments("outputs/five_bugs", report_to="none", disable_tqdm=True)
DistillingTrainer(GPT2LMHeadModel(config), args, train_dataset=data).train()
