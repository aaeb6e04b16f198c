"""Lets the mode step aside in the trusted subtrees of a model, where it would cost the most.

A bypass sits in the slot that `Module.compile()` uses. Unlike a pair of hooks, it can use
`finally`, is left out of pickles and copies, and leaves torch's fused attention paths on.
"""

import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import Any

from torch import nn

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import CALL, COMPILED_CALL, COMPILED_CHILD, children_of

from ..confinement import Unconfined
from ..confinement.reach import Reach
from ..home import current_device
from . import trust
from .compiled import is_tracing
from .mode import Probe, RepairMode, run_under, swap_mode

_LISTS = (nn.ModuleList, nn.ModuleDict)
_MAX_CHANGES = 3  # to what the user's code reads, after which proofs cost more than they save
_UNCLEAN = "its first call needed a repair, or ran code that is not proved"
_UNSAFE_ARGUMENTS = "its call has tensors on two devices, or an argument that may hold code"


class Bypasses:
    """The bypasses that one watch has put on its models. It keeps none of the models alive."""

    def __init__(self) -> None:
        self._patches: weakref.WeakKeyDictionary[nn.Module, Patches] = weakref.WeakKeyDictionary()
        self.changes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

    def install(self, roots: Iterable[nn.Module]) -> None:
        """Bypass the largest subtrees of `roots` that hold only library code and confined code."""
        visited: set[nn.Module] = set()
        added: set[nn.Module] = set()
        is_stock = functools.cache(trust.is_stock_itself)
        pending = [(root, False) for root in roots][::-1]
        while pending:
            module, is_inside_bypass = pending.pop()
            _drop_a_copied_bypass(module)
            if module in visited or isinstance(vars(module).get(COMPILED_CALL), Bypass):
                continue
            visited.add(module)
            # Inside a bypass, only whole models get another: code calls `model.model(...)` and
            # `model.forward(...)` directly. A bypass on each layer would cost a call for each.
            if is_inside_bypass and (isinstance(module, _LISTS) or not _has_layers(module)):
                continue
            is_candidate = children_of(module) and not isinstance(module, _LISTS)
            if is_candidate and self._try(module, [*filterfalse(is_stock, module.modules())]):
                added.add(module)
                is_inside_bypass = True
            if not _is_compiled(module):
                pending += [(child, is_inside_bypass) for child in module.children()][::-1]
        if added:
            self._renew_fingerprints_around(added)

    def _renew_fingerprints_around(self, added: set[nn.Module]) -> None:
        """A new bypass adds an attribute to its module, which its parents would take for a change.

        Only their fingerprints are renewed: renewing any other could hide a real change.
        """
        for module in self._patches:
            bypass = vars(module).get(COMPILED_CALL)
            if isinstance(bypass, Bypass) and not added.isdisjoint(module.modules()):
                bypass.fingerprint = trust.Fingerprint(module)

    def _try(self, module: nn.Module, own_parts: list[nn.Module]) -> bool:
        try:
            if own_parts and self.changes.get(module, 0) >= _MAX_CHANGES:
                raise Unconfined(f"what its code reads has changed {_MAX_CHANGES} times")
            reach = trust.reach_of(module, own_parts) if own_parts else None
        except Unconfined as reason:
            _say_why_it_is_watched(module, reason)
            return False
        patches = self._patches.setdefault(module, Patches())
        patches.set(module, COMPILED_CALL, bypass := Bypass(module, self, reach))
        patches.on_undo(bypass.forget)
        return True

    def remove(self, modules: Iterable[nn.Module] | None = None) -> None:
        for module in list(self._patches if modules is None else modules):
            if module in self._patches:
                self._patches.pop(module).undo()


def _say_why_it_is_watched(module: nn.Module, reason: object) -> None:
    logger = logging.getLogger("trainer_plugins")
    logger.debug("%s stays watched: %s", type(module).__name__, reason)


def _drop_a_copied_bypass(module: nn.Module) -> bool:
    """A copy of a module's __dict__, as regional compilation makes, holds the original's bypass."""
    bypass = vars(module).get(COMPILED_CALL)
    if not isinstance(bypass, Bypass) or bypass.module() is module:
        return False
    del vars(module)[COMPILED_CALL]
    if bypass.compiled is not None:
        vars(module)[COMPILED_CALL] = bypass.compiled
    return True


def _has_layers(module: nn.Module) -> bool:
    return any(isinstance(part, nn.ModuleList) for part in module.modules())


def _is_compiled(module: nn.Module) -> bool:
    slot = vars(module).get(COMPILED_CALL)
    compiled = slot.compiled if isinstance(slot, Bypass) else slot
    return COMPILED_CHILD in children_of(module) or compiled is not None


class Bypass:
    """Calls one module unwatched, once a call with the same signature has run clean.

    `verdicts` remembers the outcome of each signature's first, watched call. `fingerprint` notices
    a change to the subtree, and `reach` one to what the user's code in it reads. After a change the
    bypass is installed anew.
    """

    fingerprint: trust.Fingerprint | None = None
    original: nn.Module | None = None  # if the module is one of nn.DataParallel's replicas

    def __init__(self, module: nn.Module, bypasses: Bypasses, reach: Reach | None) -> None:
        self.module: Callable[[], Any] = weakref.ref(module, self.forget)
        self.bypasses, self.reach = bypasses, reach
        self.compiled: Method | None = vars(module).get(COMPILED_CALL)
        self.verdicts = trust.verdicts_for(module)

    def forget(self, _: object = None) -> None:
        """Breaks the reference cycles through the module's attributes, so it can be freed."""
        self.fingerprint = self.reach = None

    def __reduce__(self) -> tuple[object, ...]:  # for the modules that copy all of their __dict__
        return type(None), ()

    def for_replica(self, replica: nn.Module) -> "Bypass":
        bypass = object.__new__(Bypass)
        vars(bypass).update(vars(self), module=weakref.ref(replica), original=self.module())
        return bypass

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        module = self.module()
        if is_tracing():
            return (self.compiled or getattr(module, CALL))(*args, **kwargs)
        caller = sys._getframe(1).f_locals.get("self", module)
        if caller is not module and _drop_a_copied_bypass(caller):
            return caller(*args, **kwargs)
        call = self.compiled or getattr(module, CALL)
        mode, position = swap_mode(None)
        if mode is None:
            return call(*args, **kwargs)
        try:
            if (layout := self._layout(module)) is None:
                return self._call_after_change(mode, call, args, kwargs)
            signature = trust.signature(module, layout, args, kwargs)
            verdict = self.verdicts.get((signature, self.reach is None))
            if verdict is None:
                return self._first_call(mode, signature, call, args, kwargs)
            return call(*args, **kwargs) if verdict else run_under(mode, call, *args, **kwargs)
        finally:
            swap_mode(mode, position)

    def _layout(self, module: nn.Module) -> trust.Layout | None:
        """Returns the devices of the subtree's tensors, or None if other code may run in it now."""
        original = module if self.original is None else self.original
        if self.fingerprint is None or self.fingerprint.has_changed(original):
            return None
        layout = self.fingerprint.layout(original)
        if self.original is not None and layout.strip():
            # The fingerprint is the original's, and a replica's tensors are on its thread's device.
            layout = str(current_device(layout.split()[0].partition(":")[0]))
        if self.reach is None:
            return layout
        return None if self.reach.has_changed() else f"{layout} {self.reach.devices()}"

    def _call_after_change(self, mode: RepairMode, call: Function, args: Any, kwargs: Any) -> Any:
        module, bypasses = self.module(), self.bypasses
        if self.original is None:
            bypasses.changes[module] = bypasses.changes.get(module, 0) + 1
            bypasses.remove(module.modules())
            bypasses.install([module])
            call = vars(module).get(COMPILED_CALL) or call
        return run_under(mode, call, *args, **kwargs)

    def _first_call(
        self, mode: RepairMode, signature: trust.Signature, call: Function, args: Any, kwargs: Any
    ) -> Any:
        """Run watched, and trust such calls from now on if no repair or unproven code came up."""
        module, key = self.module(), (signature, self.reach is None)
        is_possible = self.reach is None or signature.confines()
        if any(map(_is_compiled, module.modules())):
            # A watched first call would compile it twice, so go by the devices alone.
            self.verdicts[key] = is_possible and len(signature.devices()) <= 1
            return run_under(None if self.verdicts[key] else mode, call, *args, **kwargs)
        before, outer = (mode.repairer.interventions, mode.user_calls), mode.probe
        mode.probe = Probe(sys._getframe(), self.reach.codes if self.reach else ())
        try:
            result = run_under(mode, call, *args, **kwargs)
        finally:
            mode.probe = outer
        if self._layout(module) == signature.layout:
            is_clean = is_possible and before == (mode.repairer.interventions, mode.user_calls)
            self.verdicts[key] = is_clean
            if not is_clean and self.original is None:
                _say_why_it_is_watched(module, _UNCLEAN if is_possible else _UNSAFE_ARGUMENTS)
                self.bypasses.install(module.children())
        return result


def rebind_in_replica(original: Callable[..., nn.Module], module: nn.Module) -> nn.Module:
    """A replica starts as a copy of the module's __dict__, and must not run the original."""
    replica = original(module)
    if isinstance(bypass := vars(replica).get(COMPILED_CALL), Bypass):
        vars(replica)[COMPILED_CALL] = bypass.for_replica(replica)
    return replica
