"""A per-sample loss over packed micro-batches, whose bounds stay on the host."""

import contextlib

import torch

from trainer_plugins import losses
from trainer_plugins.simulator import simulate

with contextlib.nullcontext("cuda") if torch.cuda.is_available() else simulate() as device:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50)).to(device)
    ids = torch.randint(50, (2, 1, 12)).to(device)  # two micro-batches of one packed row each
    bounds = [torch.tensor([0, 3, 12]), torch.tensor([0, 4, 6, 12])]

    labels = list(map(losses.shift_labels, ids, bounds))
    weights = [losses.token_weights(*pair, "sample") for pair in zip(labels, bounds, strict=True)]
    total = losses.total_weight(weights)  # of the whole step, on all ranks

    step_loss = 0.0
    for row, row_labels, row_weights in zip(ids, labels, weights, strict=True):
        logps = losses.token_logps(model(row), row_labels)
        loss = losses.normalize_loss(losses.elementwise_loss(logps, row_weights), total)
        loss.backward()
        step_loss += loss.item()
    print(f"mean loss of {total.item():.0f} samples: {step_loss:.4f}")
