"""Keeps a repairer on for the length of a run, in backward and in DataParallel's threads too."""

import asyncio
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from trainer_plugins._core import torch_compat
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames, owner_of
from trainer_plugins._core.patching import Patches, SharedPatches

from ..foreign import explain_foreign_kernel
from ..optimizers import checked_states, place_state
from ..peers import share_refusal
from ..policy import Policy
from ..repairer import Repairer
from . import trust
from .backward import HOOK_REGISTRATIONS, UserFunctions, has_user_hooks, notice_module_hook
from .bypass import Bypasses, rebind_in_replica
from .compiled import is_compiling, is_tracing, way_to_the_mismatch
from .expose import expose_to_modes
from .mode import RepairMode, active_mode, run_under, swap_mode
from .stepping import run_step

# Assignment, `.to()` and functional_call change a module's tensors through these.
_MOVERS = [(nn.Module, "register_parameter"), (nn.Module, "register_buffer")]
_MOVERS += torch_compat.CONVERT_TENSORS, torch_compat.SWAP_TENSOR
# These visit every parameter, and take any mix of devices.
_OVER_ALL_GRADIENTS = (
    (Optimizer, "zero_grad"),
    (nn.utils, "clip_grad_norm_"),
    (torch.amp.GradScaler, "unscale_"),
)
_watches: list["Watch"] = []


class Watch:
    """A context in which this thread's torch calls are repaired."""

    def __init__(self, repairer: Repairer) -> None:
        self.mode = RepairMode(repairer)
        self._bypasses, self._exits = Bypasses(), ExitStack()
        self._user_functions = UserFunctions(self.mode, self._exits.enter_context(Patches()))
        repairer.must_watch_backward |= not repairer.policy.steps_aside

    def __enter__(self) -> "Watch":
        _leave_forked_workers_alone()
        self._exits.enter_context(_shared_patches)
        _watches.append(self)
        self._exits.callback(_watches.remove, self)
        self._exits.callback(self._bypasses.remove)
        self._exits.callback(way_to_the_mismatch.clear)
        self._exits.callback(swap_mode, *swap_mode(self.mode))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._exits.close()
        repairer = self.mode.repairer
        for receipt in list(repairer.receiving):
            receipt.is_completed()
        if isinstance(error, Exception) and repairer.is_on and repairer.policy.raises:
            explain_foreign_kernel(repairer, error)
            share_refusal(error)

    def extend_to(self, loop: asyncio.AbstractEventLoop) -> None:
        """Repair on the thread that runs `loop` too, in all that is scheduled from now on."""
        _set_mode_of(loop, RepairMode(self.mode.repairer))
        self._exits.callback(_set_mode_of, loop, None)

    def step_aside_in(self, models: Iterable[nn.Module]) -> None:
        """Stop watching the parts of `models` that can be trusted, once they have run clean."""
        if self.mode.repairer.policy.steps_aside:
            run_under(None, self._install_bypasses, list(models))

    def step_aside_in_what_runs(self) -> None:
        """The same for a script that names no models or optimizers: they are found as they run."""
        met: weakref.WeakSet[nn.Module] = weakref.WeakSet()

        def look_for_a_model() -> None:
            calls = [frame for frame in frames() if frame.f_code is torch_compat.MODULE_CALL]
            if calls and not is_compiling() and (model := owner_of(calls[-1])) not in met:
                met.add(model)
                self._bypasses.install([model])

        self.mode.look_around = look_for_a_model
        patches = self._exits.enter_context(Patches())
        for cls in vars(torch.optim).values():
            if isinstance(cls, type) and issubclass(cls, Optimizer) and "step" in vars(cls):
                patches.wrap(cls, "step", _step)
        for owner, name in _OVER_ALL_GRADIENTS:
            patches.wrap(owner, name, _unwatched)

    def _install_bypasses(self, models: list[nn.Module]) -> None:
        self._bypasses.remove()
        self._bypasses.install(models)
        self.mode.repairer.must_watch_backward |= has_user_hooks(models)


def enclosing_policy() -> Policy:
    """The policy of the outermost watch, which a command puts around the whole script."""
    return _watches[0].mode.repairer.policy if _watches else Policy()


def _set_mode_of(loop: asyncio.AbstractEventLoop, mode: RepairMode | None) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(swap_mode, mode)


@functools.cache
def _leave_forked_workers_alone() -> None:
    """A worker inherits the mode, and has no device to repair anything on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: swap_mode(None))


def _install(patches: Patches) -> None:
    patches.wrap(*torch_compat.RUN_BACKWARD, _backward)
    patches.wrap(type(torch.autograd.Function), "__init__", UserFunctions.notice_definition)
    patches.wrap(torch.overrides, "has_torch_function", _has_torch_function)
    patches.wrap(nn.Module, "zero_grad", _unwatched)
    patches.wrap(*torch_compat.REPLICATE, rebind_in_replica)
    patches.wrap(nn.DataParallel, "parallel_apply", _parallel_apply)
    for name in HOOK_REGISTRATIONS:
        patches.wrap(nn.Module, name, notice_module_hook)
    for owner, name in _MOVERS:
        patches.set(owner, name, _noticing_moves(getattr(owner, name)))
    patches.on_undo(register_optimizer_step_pre_hook(_before_optimizer_step).remove)
    expose_to_modes(patches)


_shared_patches = SharedPatches(_install)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not is_tracing() and _watches and checked_states.get(optimizer) is not optimizer.state:
        run_under(None, place_state, _watches[-1].mode.repairer, optimizer)


def _step(
    original: Function, optimizer: torch.optim.Optimizer, *args: object, **kwargs: object
) -> object:
    return run_step(optimizer, functools.partial(original, optimizer), *args, **kwargs)


def _backward(run: Function, *args: object, **kwargs: object) -> object:
    """torch takes the mode off for `backward()`. The engine hands it on to its threads."""
    for watch in reversed(_watches):
        watch._user_functions.cover_new_ones()
        if watch.mode.repairer.must_watch_backward:
            return run_under(watch.mode, run, *args, **kwargs)
    return run(*args, **kwargs)


@functools.cache  # Dynamo guards on the wrapper, and would recompile for a new one in each run
def _noticing_moves(original: Function) -> Function:
    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        if not is_tracing():
            trust.notice_move()
        return original(*args, **kwargs)

    return wrapper


def _unwatched(original: Function, *args: object, **kwargs: object) -> object:
    if is_tracing():
        return original(*args, **kwargs)
    return run_under(None, original, *args, **kwargs)


def _has_torch_function(original: Callable[..., bool], tensors: object) -> bool:
    """nn.TransformerEncoder and its parts leave their fast path under a mode, changing results."""
    caller = "" if is_tracing() else sys._getframe(2).f_globals.get("__name__", "")
    if not caller.startswith("torch.nn.modules"):
        return original(tensors)
    return bool(run_under(None, original, tensors))


def _parallel_apply(original: Function, parallel: object, replicas: Any, *args: object) -> object:
    if (mode := active_mode()) is not None:
        mode.repairer.replicating_thread = threading.get_ident()
        replicas = [functools.partial(run_under, RepairMode(mode.repairer), r) for r in replicas]
    return original(parallel, replicas, *args)
