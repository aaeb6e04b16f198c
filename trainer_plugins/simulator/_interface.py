"""Offers all that `check` may use of the simulator. An import contract keeps it from the rest."""

from collections.abc import Callable, Iterable

from trainer_plugins._core.cards import Card
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import launched_ranks, local_world_size
from trainer_plugins._core.stand_ins import StandIn, install

from ._backend.autocast import cache_casts
from ._backend.ddp import names_in_the_reducer as names_in_the_reducer
from ._backend.owners import usable_device as usable_device
from ._faults import Fault as Fault
from ._faults import Listener, listen
from ._faults import refusal as refusal
from ._memory import fused
from ._memory.allocator import Allocator as Allocator
from ._memory.allocator import Block as Block
from ._memory.blanks import AT_FULL_SIZE, WHEN_SHRUNK
from ._memory.meter import Allocation as Allocation
from ._memory.meter import Use as Use
from ._memory.tracking import Tracker
from ._memory.tracking import allocation_on_device as allocation_on_device
from ._session import register, switch_on
from ._stand_ins import FOR_CHECK, blank_files
from ._stand_ins.device_maps import simulable_device_map as simulable_device_map
from ._stand_ins.gaps import is_a_gap as is_a_gap
from ._stand_ins.packages import stand_in_for_packages
from ._stand_ins.quantisation import quantisation_for as quantisation_for
from ._stand_ins.unsupported import as_simulator_error as as_simulator_error
from ._state import add_uncertainty as add_uncertainty
from ._state import counts, machine


def rehearse(
    patches: Patches,
    devices: int,
    is_data_parallel: bool,
    listener: Listener,
    stand_ins: Iterable[StandIn],
    require_room: Callable[[int], None],
) -> None:
    """Simulate CUDA with every stand-in: ours, then `stand_ins`.

    `require_room` gets the bytes of each large tensor before the host's memory is used for it.
    """
    patches.set(machine, "require_room", require_room)
    switch_on(patches, devices, True, [*FOR_CHECK, *stand_ins])
    patches.set(machine, "offers_data_parallel", is_data_parallel)
    patches.set(machine, "keeps_the_cpus_bits", False)
    stand_in_for_packages(patches)
    listen(patches, listener)


def show_devices(count: int) -> None:
    """Changes how many there are, unless one has been used."""
    if not machine.is_initialised:
        machine.devices = max(count, local_world_size())


def has_its_own_device() -> bool:
    return machine.is_initialised and not machine.forked


def track_memory(patches: Patches, card: Card, *, full_size: bool) -> Tracker:
    """Before `rehearse`. Large tensors then have a shape and no values."""
    patches.set(machine, "card", card)
    patches.set(machine, "tracker", tracker := Tracker(card, launched_ranks()))
    patches.set(machine, "blank_from", AT_FULL_SIZE if full_size else WHEN_SHRUNK)
    if full_size:
        register()
        patches.set(machine, "full_size", tracker)
        patches.set(machine, "kernel_cache", {})
        patches.set(machine, "fused_kernels", fused.KERNELS)
        cache_casts(patches)
        install(patches, blank_files.STAND_INS)
    return tracker


def drop_the_values_of_large_tensors() -> None:
    """From now on, as at full size."""
    machine.blank_from = AT_FULL_SIZE


def work_so_far() -> float:
    """About the seconds that a laptop takes for it, whatever this machine has taken."""
    return counts.kernels * 2e-4 + machine.elements * 5e-9


def collectives_so_far() -> int:
    return machine.collectives


def has_blanks() -> bool:
    """Whether tensors of a usual size have no values."""
    return machine.blank_from == AT_FULL_SIZE


def has_made_up_text() -> bool:
    return machine.has_made_up_text


def has_replaced_attention() -> bool:
    """Whether SDPA runs under its own name, where the job has asked for another kind."""
    return machine.has_replaced_attention
