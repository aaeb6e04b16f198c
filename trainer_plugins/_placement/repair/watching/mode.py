"""Defines the torch function mode that watches every call, and switches it on and off."""

import sys
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import STOCK, package_of
from trainer_plugins._core.torch_compat import (
    mode_at,
    mode_count,
    never_compile_alone,
    pop_mode,
    push_mode,
)

from .. import rules
from ..call import Call
from ..collectives import COLLECTIVES
from ..repairer import Repairer
from .compiled import is_compiling, is_tracing, repair_eagerly, trace

# Calls that need a look even when all their tensors are on one device.
_ALWAYS_EXAMINED = {
    *("numpy", "__array__", "pin_memory", "register_hook", "register_post_accumulate_grad_hook"),
    *rules.HOST_ARGUMENTS,
    *("_foreach_addcmul", "_foreach_addcmul_", "_foreach_addcdiv", "_foreach_addcdiv_"),
}
_SEQUENCES = (list, tuple)
_LOOK_EVERY = 101  # calls; a prime, so that it falls on another call in each step


class Probe(NamedTuple):
    """A module's first call, during which we look for user code other than the `confined`."""

    frame: FrameType
    confined: Container[CodeType]


class RepairMode(TorchFunctionMode):
    """Compares the devices of each call's tensors, and hands a suspect call to the repairer."""

    def __init__(self, repairer: Repairer) -> None:
        self.repairer = repairer
        self.probe: Probe | None = None
        self.user_calls = 0
        self.look_around: Callable[[], None] | None = None  # called now and then
        self._calls = 0

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        # This runs for every torch call, so the healthy path makes no Python call of its own.
        if is_tracing():
            return trace(self.repairer, func, args, kwargs or {})
        if self.probe is not None:
            _eagerly(self._look_for_user_code, self.probe)
        elif self.look_around is not None:
            self._calls += 1
            if self._calls % _LOOK_EVERY == 0:
                _eagerly(self.look_around)
        if self.repairer.receiving:
            _eagerly(self.repairer.receiving.deliver_to, Call(func, args, kwargs or {}))
        is_suspect = getattr(func, "__name__", "") in _ALWAYS_EXAMINED or func in COLLECTIVES
        if kwargs:
            is_suspect = is_suspect or kwargs.get("generator") is not None
        elif len(args) == 1 and not is_suspect and type(args[0]) is Tensor:
            return func(args[0])
        first = device = None
        for value in (*args, *kwargs.values()) if kwargs else args:
            for item in value if isinstance(value, _SEQUENCES) else (value,):
                if isinstance(item, Tensor):
                    if first is None:
                        first = item
                    elif item.device != (device := device or first.device):
                        is_suspect = True
        if is_suspect and not is_compiling():
            return repair_eagerly(self.repairer, func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _look_for_user_code(self, probe: Probe) -> None:
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame is not probe.frame:
            code = frame.f_code
            if package_of(code.co_filename) not in STOCK and code not in probe.confined:
                self.user_calls += 1
                return
            frame = frame.f_back


# After a graph break, Dynamo compiles whatever the eager code calls. It would reuse the mode's
# answer to `x.shape` for `x.device`, since its guards cannot tell those two functions apart.
never_compile_alone(RepairMode.__torch_function__)


@torch.compiler.disable
def _eagerly(function: Callable[..., None], *args: object) -> None:
    function(*args)


Position = tuple[RepairMode | None, int]


def swap_mode(mode: RepairMode | None, position: int = sys.maxsize) -> Position:
    """Put `mode` in the place of this thread's repair mode, leaving all other modes as they are.

    Returns the arguments that undo it.
    """
    depth = mode_count()
    if depth == 0 or (depth == 1 and type(mode_at(0)) is RepairMode):
        alone = pop_mode() if depth else None  # the usual case, made quick
        if mode is not None:
            push_mode(mode)
        return alone, 0 if depth else position
    stack = []
    while mode_count():
        stack.append(pop_mode())
    stack.reverse()
    previous = None
    for index, other in enumerate(stack):
        if type(other) is RepairMode:
            previous, position = stack.pop(index), index
            break
    if mode is not None:
        stack.insert(position, mode)
    for other in stack:
        push_mode(other)
    return previous, position


def run_under(
    mode: RepairMode | None, function: Function, /, *args: object, **kwargs: object
) -> Any:
    """Call `function` watched by `mode`, or unwatched if it is None."""
    previous = swap_mode(mode)
    try:
        return function(*args, **kwargs)
    finally:
        swap_mode(*previous)


def active_mode() -> RepairMode | None:
    for index in range(mode_count()):
        if type(mode := mode_at(index)) is RepairMode:
            return mode
    return None
