"""Implements `torch.sim`, the counterpart of `torch.cuda`. All work is synchronous."""

import contextlib
import functools
import time
import types
from collections.abc import Iterable

import torch

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.notes import note

from .. import _private as private
from .._faults import refusal
from .._state import NAME, counts, machine
from .memory import resolve
from .statistics import *  # noqa: F403

_HostGenerator = torch.Generator
_STATE_SIZES = (8, 16)  # bytes of a CUDA generator's state: a seed, and an offset or none
_device_generators: dict[int, torch.Generator] = {}  # held, so that no address is used again


def is_available() -> bool:
    return machine.devices > 0


def is_initialized() -> bool:
    """Until then, a device mesh chooses this rank's device by itself."""
    return machine.is_initialised


def _is_in_bad_fork() -> bool:
    return machine.forked


def device_count() -> int:
    return machine.devices


def current_device() -> int:
    return machine.current


def set_device(device: torch.types.Device) -> None:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        machine.current = resolve(torch.device(NAME, index)).index


def exchange_device(device: torch.types.Device) -> int:
    previous = machine.current
    set_device(device)
    return previous


class device:
    """Makes a device current inside a `with` block."""

    def __init__(self, device: torch.types.Device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._previous = exchange_device(self._device)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


def synchronize(device: torch.types.Device = None) -> None:
    counts.syncs += 1


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


init = ipc_collect = set_stream = set_per_process_memory_fraction = _do_nothing
reset_accumulated_memory_stats = set_sync_debug_mode = _do_nothing
# The devices draw from the CPU's random stream, which is why a run keeps the CPU's numbers.
manual_seed = manual_seed_all = _do_nothing
initial_seed = torch.initial_seed


def get_rng_state(device: torch.types.Device = None) -> torch.Tensor:
    """A seed and an offset, as CUDA's. DTensor moves the offset to its own shard."""
    seed = list(torch.initial_seed().to_bytes(8, "little"))
    return torch.tensor(seed + [0] * 8, dtype=torch.uint8, device="cpu")


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()] * machine.devices


def set_rng_state(new_state: object, device: torch.types.Device = None) -> None:
    """Refuses what CUDA does, such as a state that `map_location` has put on the GPU."""
    refuse = functools.partial(refusal, operator="set_rng_state", kind=Kind.GENERATOR)
    if not (torch.is_tensor(new_state) and new_state.is_cpu and new_state.dtype == torch.uint8):
        fix = 'give it one state, on the host: load the checkpoint with map_location="cpu"'
        raise refuse("RNG state must be a torch.ByteTensor", fix=fix, error_type=TypeError)
    if new_state.numel() not in _STATE_SIZES:
        raise refuse("RNG state is wrong size", fix="save it with torch.cuda.get_rng_state()")


def set_rng_state_all(new_states: Iterable[object]) -> None:
    for state in new_states:
        set_rng_state(state)


def utilization(device: torch.types.Device = None) -> int:
    return 0


def get_amp_supported_dtype() -> list[torch.dtype]:
    """CUDA's autocast casts to any of these. Jobs ask for float32 to widen a part of a model."""
    return [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    if including_emulation and not machine.card.is_ampere_or_later:
        note(f"the {machine.card.name} only emulates bfloat16, which is slow")
    return including_emulation or machine.card.is_ampere_or_later


def is_tf32_supported() -> bool:
    return machine.card.is_ampere_or_later


def get_device_name(device: torch.types.Device = None) -> str:
    return machine.card.name


def get_device_capability(device: torch.types.Device = None) -> tuple[int, int]:
    return machine.card.capability


class _Properties(types.SimpleNamespace):
    """The class is ours, so that a property which it lacks counts as a gap in the simulator."""


def get_device_properties(device: torch.types.Device = None) -> _Properties:
    major, minor = get_device_capability()
    return _Properties(
        name=get_device_name(),
        major=major,
        minor=minor,
        total_memory=machine.card.memory,
        # The rest are an A100's.
        **{"multi_processor_count": 108, "max_threads_per_multi_processor": 2048, "warp_size": 32},
        **{"memory_clock_rate": 1_593_000, "memory_bus_width": 5120, "clock_rate": 1_410_000},
        **{"L2_cache_size": 40 * 2**20, "regs_per_multiprocessor": 65536, "is_integrated": 0},
        **{"shared_memory_per_block": 49152, "shared_memory_per_multiprocessor": 167_936},
    )


class Event:
    """Stands in for `torch.cuda.Event`. It records the host's clock."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    wait = _do_nothing
    synchronize = synchronize


class Stream:
    """Stands in for `torch.cuda.Stream`. All work is done at once, so it never has to wait."""

    def __init__(self, device: torch.types.Device = None, *args: object, **kwargs: object) -> None:
        self.device, self.device_index = torch.device(NAME, machine.current), machine.current
        self.stream_id = self.device_type = self.priority = 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> "Stream":
        return self

    __exit__ = wait_event = wait_stream = _do_nothing
    synchronize = synchronize


current_stream = default_stream = Stream


def stream(stream: Stream | None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def is_current_stream_capturing() -> bool:
    return False


class DeviceGenerator(_HostGenerator):
    _device: torch.device

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        """A state that CUDA has saved is no state of the CPU's generator, but it holds a seed."""
        if state.is_cpu and state.numel() in _STATE_SIZES:
            return self.manual_seed(int.from_bytes(bytes(state[:8].tolist()), "little"))
        return super().set_state(state)


class _GeneratorFactory(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)

    def __call__(cls, device: torch.types.Device = "cpu") -> torch.Generator:
        device = torch.empty(0, device=device).device
        return generator_on(device.index) if device.type == NAME else _HostGenerator(device)


def generator_on(index: int) -> torch.Generator:
    generator = DeviceGenerator()
    generator._device = torch.device(NAME, index)
    _device_generators[private.identity(generator)] = generator
    return generator


class Generator(metaclass=_GeneratorFactory):
    """Stands in for `torch.Generator`, which cannot make one for a Python backend."""


def require_device_generator(operator: str, generator: torch.Generator) -> None:
    if private.identity(generator) not in _device_generators:
        raise refusal(
            "Expected a 'cuda' device type for generator but found 'cpu'",
            operator,
            kind=Kind.GENERATOR,
            fix="make the generator where the numbers are drawn: torch.Generator(tensor.device)",
        )
