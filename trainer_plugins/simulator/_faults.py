"""Tells listeners what the simulator refuses, at the moment and in the thread where it happens."""

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from trainer_plugins._core.findings.finding import MAX_OPERANDS, Kind, Operand, describe
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches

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


class Listener(Protocol):
    def refused(self, fault: Fault) -> None:
        """The simulator is about to raise CUDA's error."""

    def failed(self, error: Exception, arguments: tuple[object, ...]) -> None:
        """A torch call with these arguments has raised, for whatever reason."""

    def waiting(self, operation: str) -> contextlib.AbstractContextManager[None]:
        """This rank waits for others inside the context."""


_listeners: list[Listener] = []  # a forked worker inherits them
_is_waiting = contextvars.ContextVar("is_waiting", default=False)


def listen(patches: Patches, listener: Listener) -> None:
    _listeners.append(listener)
    patches.on_undo(_listeners.remove, listener)


def refusal(
    message: str,
    operator: str,
    operands: Iterable[tuple[str, torch.Tensor]] = (),
    *,
    kind: Kind = Kind.OPERATION,
    fix: str = ONE_DEVICE,
    error_type: type[Exception] = SimulatedCudaError,
) -> Exception:
    """Report a fault, and return the error to raise."""
    error = error_type(message)
    described = [describe(*operand) for operand in list(operands)[:MAX_OPERANDS]]
    for listener in _listeners:
        listener.refused(Fault(kind, operator, described, fix, sys._getframe(1), error))
    return error


def notice(error: Exception, arguments: tuple[object, ...]) -> None:
    for listener in _listeners:
        listener.failed(error, arguments)


def noticing(function: Function, /, *args: object, **kwargs: object) -> Any:
    """Call `function`, and show listeners its error before the script can swallow it."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        notice(error, (*args, *kwargs.values()))
        raise


@contextlib.contextmanager
def waiting(operation: str) -> Iterator[None]:
    """Of waits inside one another, the listeners hear of the outermost."""
    with contextlib.ExitStack() as stack:
        for listener in () if _is_waiting.get() else _listeners:
            stack.enter_context(listener.waiting(operation))
        stack.callback(_is_waiting.reset, _is_waiting.set(True))
        yield
