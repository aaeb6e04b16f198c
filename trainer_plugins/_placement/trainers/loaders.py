"""Carries a collated batch through a data loader's workers, pinning and moves."""

import dataclasses
import enum
import warnings
from typing import Any

import torch
from torch.utils.data import get_worker_info

from trainer_plugins._core import upstream
from trainer_plugins._core.frames import STOCK, frames, owner_of, package_of

from ..batch.placement import KEPT, Placer


class Route(enum.Enum):
    """What happens to a batch after the collator returns it."""

    DIRECT = enum.auto()  # the caller uses it
    LOADER = enum.auto()  # a DataLoader hands it on, perhaps through a worker and pinning
    ACCELERATE = enum.auto()  # the same, and then accelerate calls `.to` on it
    DISPATCHED = enum.auto()  # accelerate takes it apart and broadcasts it
    WRAPPED = enum.auto()  # the user's own collator goes on with it, and a DataLoader after that


def deliver(batch: object, device: str | None, patterns: tuple[str, ...]) -> object:
    """What a collator returns so that `batch` reaches its consumer placed."""
    route = _route()
    if route is Route.DIRECT:
        return Placer(device or current_device(), patterns).place(batch)
    if route is not Route.DISPATCHED:
        return DeferredBatch(batch, device, patterns, route is Route.ACCELERATE).pass_on(route)
    if patterns:
        warnings.warn(
            "With dispatch_batches, accelerate moves the whole batch, DeviceCollator's "
            "keep_on_host keys too. Pass accelerator_config={'dispatch_batches': False}, or give "
            "keep_on_host to DevicePlacementCallback, which copies them back.",
            stacklevel=3,
        )
    return batch


def _route() -> Route:
    """A collator is told nothing, so this reads the call stack, which a forked worker inherits."""
    is_fetched = is_wrapped = False
    for frame in frames():
        code = frame.f_code
        package = package_of(code.co_filename)
        if not is_fetched:
            is_fetched = package == "torch" and code.co_name == upstream.FETCH_BATCH
            is_wrapped |= package not in STOCK
        elif package == "accelerate" and code.co_name == upstream.DISPATCH_BATCHES:
            return Route.DISPATCHED
        elif package == "accelerate" and code.co_name == "__iter__":
            if not is_wrapped and getattr(owner_of(frame), "device", None) is not None:
                return Route.ACCELERATE
            break
    if not is_fetched:
        return Route.DIRECT
    return Route.WRAPPED if is_wrapped else Route.LOADER


def current_device() -> torch.device:
    from accelerate import state

    if device := upstream.accelerate_state().get("device"):
        return device
    if hasattr(state, "PartialState"):
        return state.PartialState().device
    # accelerate 0.16 has no state without an Accelerator. A Trainer of its time sets CUDA's device.
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _will_be_pinned() -> bool:
    for frame in frames():
        name = frame.f_code.co_name
        iterator = owner_of(frame) if name == upstream.NEXT_BATCH else None
        if name == upstream.PIN_LOOP or getattr(iterator, upstream.WILL_PIN, False):
            return True
    return False


class _Pinner(Placer):
    __slots__ = ()

    def _move(self, tensor: torch.Tensor, zone: int) -> torch.Tensor:
        return tensor.pin_memory() if tensor.is_cpu and zone != KEPT else tensor


@dataclasses.dataclass
class DeferredBatch:
    """A batch that is still on the host, since workers and pinning refuse device tensors."""

    batch: Any
    device: str | None
    patterns: tuple[str, ...]
    waits_for_accelerate: bool

    def pass_on(self, route: Route = Route.LOADER) -> object:
        """The placed batch if nothing more stands in its way, else what can travel further."""
        if self.waits_for_accelerate or get_worker_info() is not None or _will_be_pinned():
            if route is Route.WRAPPED:  # the user's code expects a batch
                return Placer("cpu", self.patterns, zones=(), protect=True).place(self.batch)
            return self
        return self.to()

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self.batch, self.device, self.patterns, self.waits_for_accelerate)

    def pin_memory(self) -> Any:
        self.batch = _Pinner("cpu", self.patterns, zones=()).place(self.batch)
        return self if self.waits_for_accelerate else self.to()

    def to(self, device: torch.device | None = None, non_blocking: bool = False) -> Any:
        target = self.device or device or current_device()
        placer = Placer(target, self.patterns, non_blocking=non_blocking, protect=True)
        return placer.place(self.batch)


def _arrive(*fields: Any) -> object:
    """Runs in the main process, when it takes a worker's batch from the queue."""
    return DeferredBatch(*fields).pass_on()
