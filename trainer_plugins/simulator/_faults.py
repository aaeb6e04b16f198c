"""Tells listeners what the simulator refuses, at the moment and in the thread where it happens."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from types import FrameType

import torch

from .._base.patching import Patches
from .._findings.finding import MAX_OPERANDS, Kind, Operand, describe
from ._state import SimulatedCudaError

ONE_DEVICE = "put the tensors of this line on one device, with .to(accelerator.device)"


@dataclasses.dataclass(frozen=True)
class Fault:
    """One refusal. `error` is about to be raised in `frame`, and its text is CUDA's."""

    kind: Kind
    operator: str
    operands: list[Operand]
    fix: str
    frame: FrameType
    error: Exception


_listeners: list[Callable[[Fault], None]] = []  # a forked worker inherits them


def listen(patches: Patches, listener: Callable[[Fault], None]) -> None:
    _listeners.append(listener)
    patches.on_undo(_listeners.remove, listener)


def refusal(
    message: str,
    operator: str,
    operands: Iterable[tuple[str, torch.Tensor]] = (),
    *,
    kind: Kind = Kind.OPERATION,
    fix: str = ONE_DEVICE,
) -> SimulatedCudaError:
    """Report a fault, and return the error to raise."""
    error = SimulatedCudaError(message)
    described = [describe(*operand) for operand in list(operands)[:MAX_OPERANDS]]
    for listener in _listeners:
        listener(Fault(kind, operator, described, fix, sys._getframe(1), error))
    return error
