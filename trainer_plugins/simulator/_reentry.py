"""Puts a torch function mode back where torch calls the job's own code.

torch takes a mode off the stack while the call that the mode has let through is running. Some
calls come back into Python: a custom operator's kernel, a tensor subclass's methods for dispatch,
and a hook that packs saved tensors. That code may name "cuda" too, so it needs the disguise.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.patching import Patches

from . import _private as private


class Reentry:
    """Runs the job's callbacks under `mode`, from `install` until those patches are undone."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        self._mode = mode
        self._patches: Patches | None = None
        self.covered: set[type] = set()

    def install(self, patches: Patches) -> None:
        patches.set(self, "_patches", patches)
        patches.on_undo(self.covered.clear)
        patches.wrap(torch.library.Library, "impl", self._register_a_kernel)
        patches.wrap(torch.autograd.graph.saved_tensors_hooks, "__init__", self._construct_hooks)

    def run(self, function: Function, /, *args: object, **kwargs: object) -> Any:
        if self._patches is None:  # A kernel stays registered after the simulation.
            return function(*args, **kwargs)
        with private.with_modes(), self._mode:
            return function(*args, **kwargs)

    def cover(self, classes: Iterable[type]) -> None:
        """Wraps the methods by which those classes take over torch's calls."""
        for cls in set(classes) - self.covered:
            self.covered.add(cls)
            for name in ("__torch_function__", "__torch_dispatch__"):
                method = getattr(cls, name, None)
                is_the_jobs = inspect.ismethod(method) and not _is_torchs(method)
                if is_the_jobs and self._patches is not None:
                    self._patches.wrap(cls, name, self.run)

    def _register_a_kernel(
        self, original: Function, library: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any
    ) -> None:
        if callable(fn) and fn is not torch.library.fallthrough_kernel:
            fn = functools.partial(self.run, fn)
        original(library, op_name, fn, *args, **kwargs)

    def _construct_hooks(
        self, original: Function, hooks: object, pack_hook: Method, unpack_hook: Method
    ) -> None:
        is_checkpoints = getattr(pack_hook, "__module__", "") == "torch.utils.checkpoint"
        pack = pack_hook if is_checkpoints else functools.partial(self.run, pack_hook)
        original(hooks, pack, unpack_hook)


def _is_torchs(method: Method) -> bool:
    return f"{method.__module__}.".startswith("torch.")
