"""Patches accelerate process-wide while a trainer runs, where there is no instance to patch."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.patching import Patches, SharedPatches
from trainer_plugins._core.stand_ins import owner_and_name
from trainer_plugins._core.upstream import GATHER

from ..repair.watching.mode import run_under
from .accelerator import run_collective, step_optimizer
from .batches import Batches

_local = threading.local()


def _send_to_device(original: Function, batch: Any, device: Any, **options: Any) -> object:
    batches: Batches | None = getattr(_local, "batches", None)
    if batches is None:
        return original(batch, device, **options)
    return batches.from_loader(original, batch, device, options)


_GATHER, _UNWATCHED = (
    functools.partial(run_collective, "gather"),
    functools.partial(run_under, None),
)
# Each function in accelerate, its wrapper, and what is lost if a version lacks that function.
_HOOK_POINTS: dict[str, tuple[Method, str]] = {
    "data_loader:send_to_device": (_send_to_device, "keep_on_host in data loaders"),
    f"utils.operations:{GATHER}": (_GATHER, "returning the result of gather() to the host"),
    "optimizer:AcceleratedOptimizer.step": (step_optimizer, "speed in the optimizer"),
    "optimizer:AcceleratedOptimizer.zero_grad": (_UNWATCHED, "speed in the optimizer"),
}


def _hook_points() -> Iterator[tuple[object, str, Method, str]]:
    for target, (around, loss) in _HOOK_POINTS.items():
        module, _, path = target.partition(":")
        yield *owner_and_name(import_module(f"accelerate.{module}"), path), around, loss


def missing_hook_points() -> dict[str, str]:
    points = _hook_points()
    return {f"accelerate's {n}": loss for owner, n, _, loss in points if not hasattr(owner, n)}


def _install(patches: Patches) -> None:
    for owner, name, around, _ in _hook_points():
        if hasattr(owner, name):
            patches.wrap(owner, name, around)


accelerate_patches = SharedPatches(_install)


@contextlib.contextmanager
def placing_with(batches: Batches) -> Iterator[None]:
    """Have this thread's prepared loaders place their batches through `batches`."""
    outer, _local.batches = getattr(_local, "batches", None), batches
    try:
        with accelerate_patches:
            yield
    finally:
        _local.batches = outer
