"""Implements the devices' random stream, and their generators.

The devices draw from the CPU's stream, which is why a seeded run keeps the CPU's numbers. Once a
job seeds or restores their stream alone, they get one of their own, until the two agree again.
"""

import collections
import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator

import torch

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.frames import calling_package

from .. import _private as private
from .._faults import refusal
from .._state import NAME, machine

__all__ = [
    *("manual_seed", "manual_seed_all", "initial_seed"),
    *("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all"),
]

_HostGenerator = torch.Generator
_STATE_SIZES = (8, 16)  # bytes of a CUDA generator's state: a seed, and an offset or none
_device_generators: dict[int, torch.Generator] = {}  # held, so that no address is used again
_MAX_SAVED = 1024  # states of 5 kB. Gradient checkpointing saves one for each layer in each step.
_saved = collections.OrderedDict[bytes, torch.Tensor]()  # by the offsets that name them


def _stream() -> torch.Generator:
    return machine.own_stream or torch.default_generator


def _continue_from(state: torch.Tensor) -> None:
    with private.without_modes():
        is_shared = state.equal(torch.get_rng_state())
    machine.own_stream = None if is_shared else _HostGenerator().set_state(state)


@contextlib.contextmanager
def drawing_from(stream: torch.Generator) -> Iterator[None]:
    """Lends a stream's state to the CPU's generator, since not every operator takes a generator."""
    state = torch.get_rng_state()
    torch.set_rng_state(stream.get_state())
    try:
        yield
    finally:
        stream.set_state(torch.get_rng_state())
        torch.set_rng_state(state)


def manual_seed(seed: int) -> None:
    if calling_package() == "torch":  # `torch.manual_seed` seeds the CPU only after this call.
        machine.own_stream = None
    else:
        _continue_from(_HostGenerator().manual_seed(int(seed)).get_state())


manual_seed_all = manual_seed


def initial_seed() -> int:
    return _stream().initial_seed()


def get_rng_state(device: torch.types.Device = None) -> torch.Tensor:
    """A seed and an offset, as CUDA's. The offset names a state that this process keeps."""
    with private.without_modes():
        state = _stream().get_state()
        # DTensor adds to the offset, which must be a multiple of 4 and must not overflow.
        offset = b"\0" + hashlib.blake2b(state.numpy().data, digest_size=6).digest() + b"\0"
    _saved[offset] = _saved.pop(offset, state)
    if len(_saved) > _MAX_SAVED:
        _saved.popitem(last=False)
    seed = initial_seed().to_bytes(8, "little")
    return torch.tensor([*seed, *offset], dtype=torch.uint8, device="cpu")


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
    if (state := _saved.get(bytes(new_state[8:].tolist()))) is not None:
        _continue_from(state)


def set_rng_state_all(new_states: Iterable[object]) -> None:
    for state in new_states:
        set_rng_state(state)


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


class DefaultGenerator(DeviceGenerator):
    """Stands in for an item of `torch.cuda.default_generators`."""

    def manual_seed(self, seed: int) -> torch.Generator:
        manual_seed(seed)
        return super().manual_seed(seed)

    def initial_seed(self) -> int:
        return initial_seed()

    def get_state(self) -> torch.Tensor:
        return get_rng_state()

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        set_rng_state(state)
        return self


class _GeneratorFactory(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)

    def __call__(cls, device: torch.types.Device = "cpu") -> torch.Generator:
        device = torch.empty(0, device=device).device
        return generator_on(device.index) if device.type == NAME else _HostGenerator(device)


def generator_on(index: int, kind: type[DeviceGenerator] = DeviceGenerator) -> torch.Generator:
    generator = kind()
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
