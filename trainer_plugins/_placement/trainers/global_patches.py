"""What is patched process-wide while a trainer runs, because no instance stands in the way."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.patching import Patches, SharedPatches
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


# Module, class or None, attribute, replacement, and what is lost if the attribute has gone.
_HOOK_POINTS: tuple[tuple[str, str | None, str, Method, str], ...] = (
    ("data_loader", None, "send_to_device", _send_to_device, "keep_on_host in data loaders"),
    (
        *("utils.operations", None, GATHER, functools.partial(run_collective, "gather")),
        "returning the result of gather() to the host",
    ),
    ("optimizer", "AcceleratedOptimizer", "step", step_optimizer, "speed in the optimizer"),
    (
        *("optimizer", "AcceleratedOptimizer", "zero_grad", functools.partial(run_under, None)),
        "speed in the optimizer",
    ),
)


def _owner(module: str, cls: str | None) -> object:
    found = import_module(f"accelerate.{module}")
    return getattr(found, cls, None) if cls else found


def missing_hook_points() -> dict[str, str]:
    return {
        f"accelerate's {name}": loss
        for module, cls, name, _, loss in _HOOK_POINTS
        if not hasattr(_owner(module, cls), name)
    }


def _install(patches: Patches) -> None:
    for module, cls, name, around, _ in _HOOK_POINTS:
        if hasattr(owner := _owner(module, cls), name):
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
