"""Which operand CUDA takes from another place than the rest, as `tools/sweep` recorded it.

An operand's label is its parameter's name, with "()" if it is 0-dim. The answer can depend on the
other operands, so the file holds it for each operation, for each set of labels, for each label.
"""

import builtins
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .call import Call, Slot
from .parameters import parameter_names

FILE = Path(__file__).with_suffix(".json")
# Where one operand may be while the rest are on a device, and the reverse.
HOST, OTHER_DEVICE, ONLY_ONE_ON_A_DEVICE = "host", "other device", "only one on a device"


@functools.cache
def _recording() -> Any:
    return json.loads(FILE.read_bytes())


def has(name: str) -> bool:
    return name in _recording()["operations"]


def error_type(name: str) -> type[Exception]:
    """What CUDA raises when it refuses this operation."""
    return getattr(builtins, _recording()["errors"].get(name, "RuntimeError"))


def labels(call: Call, name: str, operands: Mapping[Slot, Tensor]) -> dict[Slot, str]:
    names = parameter_names(call.func, name, frozenset(slot.key for slot in operands))
    return {s: names[s.key] + ("" if t.dim() else "()") for s, t in operands.items()}


def context(labels: Mapping[Slot, str]) -> str:
    return " ".join(sorted(set(labels.values())))


@functools.cache
def other_places(name: str, context: str, label: str) -> frozenset[str] | None:
    """Where else this operand may be, or None if nobody asked CUDA."""
    contexts = _recording()["operations"].get(name, {})
    if context in contexts:
        return frozenset(contexts[context][label])
    answers = [frozenset(known[label]) for known in contexts.values() if label in known]
    return frozenset.intersection(*answers) if answers else None
