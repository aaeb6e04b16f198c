"""place() against the libraries' own functions."""

import functools
import timeit

import torch
from accelerate.utils import send_to_device

from trainer_plugins import place

from .timing import duration, interleave, ratio


def _rivals():
    try:
        from lightning.fabric.utilities import move_data_to_device
    except ImportError:
        print("Lightning is left out: pip install '.[benchmark]'")
        return {"accelerate": send_to_device}
    return {"accelerate": send_to_device, "Lightning": move_data_to_device}


def _seconds(move, batch, device):
    return timeit.timeit(lambda: move(batch, device), number=200) / 200


def place_batches(rounds):
    def four():
        return {name: torch.ones(8, 128) for name in ("ids", "mask", "labels", "positions")}

    rivals = _rivals()
    batches = {"4 tensors": four(), "200 nested": {"rows": [{"row": four()} for _ in range(50)]}}
    # To the CPU nothing is copied, so the walk is all there is. To meta, each tensor is allocated.
    for device in map(torch.device, ["cpu", "cuda" if torch.cuda.is_available() else "meta"]):
        for label, batch in batches.items():
            moves = [place, *rivals.values()]
            ours, *others = interleave(
                [functools.partial(_seconds, m, batch, device) for m in moves], rounds
            )
            ratios = (f"{ratio(ours, t)} of {name}" for name, t in zip(rivals, others, strict=True))
            yield f"{label} to {device}: {duration(ours)}, {', '.join(ratios)}"
