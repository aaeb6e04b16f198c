"""Holds the state of the simulated devices, and their errors."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from trainer_plugins._core.cards import ANY_CARD
from trainer_plugins._core.patching import Patches

if TYPE_CHECKING:
    from ._memory.tracking import Tracker

NAME = "sim"
# Quicker than `tensor.device`, which the disguise turns into a Python call.
device_of = torch.Tensor.device.__get__


class SimulatorError(RuntimeError):
    """Something that the simulator cannot do. It says nothing about the script on a real GPU."""


class SimulatedCudaError(RuntimeError):
    """An operation that CUDA or NCCL refuses, in their words."""


@dataclasses.dataclass
class Counts:
    """Work that the simulated devices have done since the last `reset()`."""

    host_to_device: int = 0
    device_to_host: int = 0
    device_to_device: int = 0
    syncs: int = 0
    kernels: int = 0

    @property
    def copies(self) -> int:
        return self.host_to_device + self.device_to_host + self.device_to_device

    def reset(self) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, 0)


class _Machine:
    """Holds the state of the simulated machine. A simulation patches it, and undoes that."""

    devices = 0  # none outside simulate(), so that the process looks as it did before
    is_initialised = forked = False
    visible = ""  # CUDA_VISIBLE_DEVICES, which CUDA reads once, when a device is first used
    owners: dict[str | None, int] = {}  # the other ranks, by the GPUs that they have used
    own_device: int | None = None  # of this rank's latest collective
    offers_data_parallel = False  # whether Trainer may see more than one device
    patches = Patches()  # of the running simulation, for changes that a stand-in makes later
    keeps_the_cpus_bits = True  # else half-precision products run in float32, which is faster
    has_left_out_fsdp = has_made_up_text = has_replaced_attention = False
    has_chosen_flash_attention = False  # for one of transformers' models
    elements = collectives = 0  # that kernels have read, and that this rank has joined
    made_up: dict[Any, object] = {}  # each `Answer`, with when the job last got it
    offered_packages: set[str] = set()  # the stand-ins that transformers and its kin may find
    own_stream: torch.Generator | None = None  # of random numbers, if it is not the CPU's
    card = ANY_CARD
    require_room: Callable[[int], None] | None = None  # gets the bytes of each large tensor
    tracker: "Tracker | None" = None  # counts the devices' memory
    blank_from = 0  # elements from which a float tensor has no values, unless it is 0
    full_size: "Tracker | None" = None  # the tracker, if stand-ins are to hold what CUDA would
    kernel_cache: dict[object, Any] | None = None  # results by shapes, at full size
    fused_kernels: Mapping[str, Callable[..., torch.Tensor]] = {}  # in the place of the CPU's
    _thread = threading.local()

    @property
    def current(self) -> int:
        return getattr(self._thread, "device", 0)

    @current.setter
    def current(self, index: int) -> None:
        self._thread.device = index


counts = Counts()
machine = _Machine()


def index_in(device: torch.types.Device) -> int | None:
    """The index that an argument of a `torch.cuda` function names, if it names one."""
    return device if device is None or isinstance(device, int) else torch.device(device).index


def add_uncertainty(reason: str) -> None:
    """Say why the figure for memory is uncertain, if there is to be one."""
    if machine.tracker is not None:
        machine.tracker.uncertainties[reason] = None
