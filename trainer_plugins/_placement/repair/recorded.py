"""Looks up which operands a device accepts from elsewhere, as `tools/sweep` has recorded it.

An operand's label is its parameter's name, with "()" if it is 0-dim. The answer can depend on the
other operands, so the file holds it for each operation, for each set of labels, for each label.

Another type's file holds only where it is stricter than CUDA. That it accepts more may only mean
that the vendor's kernels, which do the check, did not run in the recording.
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

FOLDER = Path(__file__).with_name("records")
_RECORDS = {"cuda": "cuda", "sim": "cuda", "npu": "npu"}  # by the type of device
# Where one operand may be while the rest are on a device, and the reverse.
HOST, OTHER_DEVICE, ONLY_ONE_ON_A_DEVICE = "host", "other device", "only one on a device"


@functools.cache
def _recording(kind: str) -> Any:
    return json.loads((FOLDER / f"{kind}.json").read_bytes())


def knows(device_type: str) -> bool:
    return device_type in _RECORDS


def has(name: str) -> bool:
    return name in _recording("cuda")["operations"]


def error_type(name: str) -> type[Exception]:
    """What CUDA raises when it refuses this operation."""
    return getattr(builtins, _recording("cuda")["errors"].get(name, "RuntimeError"))


def labels(call: Call, name: str, operands: Mapping[Slot, Tensor]) -> dict[Slot, str]:
    names = parameter_names(call.func, name, frozenset(slot.key for slot in operands))
    return {s: names[s.key] + ("" if t.dim() else "()") for s, t in operands.items()}


def context(labels: Mapping[Slot, str]) -> str:
    return " ".join(sorted(set(labels.values())))


@functools.cache
def other_places(device_type: str, name: str, context: str, label: str) -> frozenset[str] | None:
    """Where else this operand may be, or None if nobody asked CUDA."""
    on_cuda = _places(_recording("cuda")["operations"].get(name, {}), context, label)
    operations = _recording(_RECORDS.get(device_type, "cuda"))["operations"]
    own = _places(operations.get(name, {}), context, label)
    return on_cuda if on_cuda is None or own is None else on_cuda & own


def _places(contexts: Any, context: str, label: str) -> frozenset[str] | None:
    if context in contexts:
        return frozenset(contexts[context][label])
    answers = [frozenset(known[label]) for known in contexts.values() if label in known]
    return frozenset.intersection(*answers) if answers else None
