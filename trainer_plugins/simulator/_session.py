"""Switches the simulated devices on and off."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator

import torch

from trainer_plugins._core import stand_ins
from trainer_plugins._core.accelerators import hide_other_accelerators
from trainer_plugins._core.notes import say_each_note_once
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import local_rank, local_world_size
from trainer_plugins._core.stand_ins import StandIn

from . import _private as private
from ._backend import runtime
from ._backend.autocast import register_autocast, register_torchvisions
from ._backend.collectives import register_backends, stand_in_for_nccl
from ._backend.custom_kernels import register_all
from ._backend.data_parallel import stand_in_for_peer_copies
from ._backend.ddp import stand_in_for_the_reducer
from ._backend.gloo import register_gloo_kernels
from ._backend.memory import route_around_the_allocator
from ._backend.native_hooks import accept_pinning_in_factories, stand_in_for_native_hooks
from ._disguise import disguise_as_cuda, disguised
from ._stand_ins import ALWAYS, UNDER_DISGUISE, prepare_libraries
from ._state import NAME, SimulatorError, counts, machine


@functools.cache
def register() -> None:
    """The part that torch cannot undo. It is inert while no device is switched on."""
    private.require_support()
    private.register_backend(runtime)
    register_all()
    register_autocast()
    register_backends()
    register_gloo_kernels()
    route_around_the_allocator(Patches())
    os.register_at_fork(after_in_child=lambda: setattr(machine, "forked", machine.is_initialised))


@contextlib.contextmanager
def simulate(*, devices: int = 2, as_cuda: bool = False) -> Iterator[torch.device]:
    """Simulate accelerators inside a `with` block, and yield this process's own.

    `Accelerator` and `Trainer` choose it by themselves. Under torchrun, rank r owns device r and
    collectives follow NCCL's rules. With `as_cuda`, code that names CUDA gets these devices.
    """
    with Patches() as patches:
        device = switch_on(patches, devices, as_cuda, UNDER_DISGUISE if as_cuda else ALWAYS)
        yield disguised(device) if as_cuda else device


def switch_on(
    patches: Patches, devices: int, as_cuda: bool, library_stand_ins: Iterable[StandIn]
) -> torch.device:
    """Simulate until `patches` is undone. Returns this process's device."""
    if devices < 1:
        raise ValueError(f"devices must be at least 1, got {devices}")
    if machine.devices:
        raise SimulatorError("simulate() is already active in this process, and does not nest.")
    register()
    hide_other_accelerators(patches)
    patches.set(machine, "patches", patches)
    patches.set(machine, "devices", max(devices, local_world_size()))
    unused = {"is_initialised": False, "owners": {}, "own_device": None}
    patches.on_undo(vars(machine).update, unused | {"own_stream": None, "made_up": {}})
    device = torch.device(NAME, max(local_rank() or 0, 0))
    machine.current = 0 if as_cuda else device.index  # A job for CUDA has to set its device itself.
    counts.reset()
    say_each_note_once(patches)
    private.hide_wrappers_from_torchscript(patches)
    stand_in_for_native_hooks(patches)
    stand_in_for_nccl(patches)
    stand_in_for_the_reducer(patches)
    stand_in_for_peer_copies(patches)
    patches.when_imported("torchvision", register_torchvisions)
    if as_cuda:
        disguise_as_cuda(patches)
    else:
        accept_pinning_in_factories(patches)
    prepare_libraries(patches, disguised(device) if as_cuda else device)
    stand_ins.install(patches, library_stand_ins)
    return device
