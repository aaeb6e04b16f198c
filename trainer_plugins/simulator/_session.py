"""Switches the simulated devices on and off."""

import contextlib
import functools
import os
from collections.abc import Iterator

import torch

from .._patching import Patches
from . import _private, _runtime
from ._autocast import register_autocast
from ._collectives import register_backends, stand_in_for_nccl
from ._cuda import disguise_as_cuda
from ._libraries import adapt_libraries
from ._memory import route_around_the_allocator
from ._special import register_all
from ._state import NAME, SimulatorError, counts, machine
from ._torch import accept_pinning_in_factories, stand_in_for_native_hooks
from ._unsupported import refuse_early


@functools.cache
def _register() -> None:
    """The part that torch cannot undo. It is inert while no device is switched on."""
    _private.require_support()
    _private.register_backend(_runtime)
    register_all()
    register_autocast()
    register_backends()
    route_around_the_allocator(Patches())
    os.register_at_fork(after_in_child=lambda: setattr(machine, "forked", machine.devices > 0))


@contextlib.contextmanager
def simulate(*, devices: int = 2, as_cuda: bool = False) -> Iterator[torch.device]:
    """Simulate accelerators inside a `with` block, and yield this process's own.

    `Accelerator` and `Trainer` choose it by themselves. Under torchrun, rank r owns device r and
    collectives follow NCCL's rules. With `as_cuda`, code that names CUDA gets these devices.
    """
    if devices < 1:
        raise ValueError(f"devices must be at least 1, got {devices}")
    if machine.devices:
        raise SimulatorError("simulate() is already active in this process, and does not nest.")
    _register()
    with Patches() as patches, contextlib.ExitStack() as stack:
        patches.set(machine, "devices", max(devices, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        machine.current = 0
        device = torch.device(NAME, max(int(os.environ.get("LOCAL_RANK", 0)), 0))
        counts.reset()
        stand_in_for_native_hooks(patches)
        stand_in_for_nccl(patches)
        if as_cuda:
            disguise_as_cuda(patches, stack)
            refuse_early(patches)
        else:
            accept_pinning_in_factories(patches)
        adapt_libraries(patches, device)
        yield device
