"""Compares a DDP model with its single-process twin.

torchrun --nproc-per-node 2 examples/aligned_ddp.py
"""

import copy

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from trainer_plugins.alignment import assert_models_aligned

dist.init_process_group("gloo")
torch.manual_seed(0)
baseline = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=2, n_head=2)).eval()  # no dropout
parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(baseline))
ids = torch.randint(100, (2 * dist.get_world_size(), 8))

assert_models_aligned(baseline, parallel, {"input_ids": ids, "labels": ids}, split_dim=0)
print(f"rank {dist.get_rank()}: aligned")
dist.destroy_process_group()
