"""Explains what DDP's reducer refuses, with names where the reducer gives parameters' numbers."""

import re

from trainer_plugins._core.findings.finding import listed
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.frames import locals_of

from .evidence import Evidence

_UNUSED = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")
_TWICE = re.compile(r"Parameter at index (\d+)")


def explain(evidence: Evidence) -> Explanation | None:
    if "Expected to have finished reduction" in evidence.text:
        names = _names(evidence, _UNUSED)
        return Explanation(
            f"DDP waits for gradients that the loss did not give: {names}",
            [],
            "freeze or remove these parameters where the model is built, or set "
            "ddp_find_unused_parameters=True (find_unused_parameters in DDP itself)",
            subject=f"parameter {names}",
        )
    if "mark a variable ready only once" in evidence.text:
        names = _names(evidence, _TWICE)
        return Explanation(
            f"DDP got two gradients in one step for {names}",
            [],
            "the usual cause is reentrant checkpointing: pass use_reentrant=False, or set "
            "ddp_find_unused_parameters=False. Else the parameter is used outside forward(), or "
            "set static_graph=True",
            subject=f"parameter {names}",
        )
    return None


def _names(evidence: Evidence, pattern: re.Pattern[str]) -> str:
    from torch.nn.parallel import DistributedDataParallel

    from trainer_plugins.simulator._interface import names_in_the_reducer

    values = (v for frame, _ in reversed(evidence.frames()) for v in locals_of(frame).values())
    wrappers = (value for value in values if issubclass(type(value), DistributedDataParallel))
    wrapper, numbers = next(wrappers, None), pattern.search(evidence.text)
    if wrapper is None or numbers is None:
        return "some parameters"
    names = names_in_the_reducer(wrapper)
    return listed([names[int(n)] for n in numbers[1].split() if int(n) < len(names)], 4)
