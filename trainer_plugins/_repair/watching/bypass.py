"""Lets the mode step aside in library-only subtrees of a model, where it would cost the most.

A bypass sits in the slot that `Module.compile()` uses. Unlike a pair of hooks, it can use
`finally`, is left out of pickles and copies, and leaves torch's fused attention paths on.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ..._base.patching import Patches
from ..._torch_compat import CALL, COMPILED_CALL, COMPILED_CHILD, children_of
from ..home import current_device
from . import trust
from .compiled import is_tracing
from .mode import RepairMode, run_under, swap_mode

_LISTS = (nn.ModuleList, nn.ModuleDict)


class Bypasses:
    """The bypasses that one watch has put on its models."""

    def __init__(self) -> None:
        self._patches: dict[nn.Module, Patches] = {}

    def install(self, roots: Iterable[nn.Module]) -> None:
        """Bypass the largest library-only subtrees of `roots`."""
        stock: dict[nn.Module, bool] = {}

        def is_stock(module: nn.Module) -> bool:
            if module not in stock:
                stock[module] = False  # in case it is its own descendant
                children = [is_stock(child) for child in module.children()]
                stock[module] = all(children) and trust.is_stock_itself(module)
            return stock[module]

        def visit(module: nn.Module, is_inside_bypass: bool) -> None:
            _drop_anothers_bypass(module)
            if module in visited or isinstance(vars(module).get(COMPILED_CALL), Bypass):
                return
            visited.add(module)
            # Inside a bypass, only whole models get another: code calls `model.model(...)` and
            # `model.forward(...)` directly. A bypass on each layer would cost a call for each.
            if is_inside_bypass and (isinstance(module, _LISTS) or not _has_layers(module)):
                return
            if is_stock(module) and children_of(module) and not isinstance(module, _LISTS):
                patches = self._patches.setdefault(module, Patches())
                patches.set(module, COMPILED_CALL, bypass := Bypass(module, self))
                patches.on_undo(setattr, bypass, "fingerprint", None)  # the two are in a cycle
                is_inside_bypass = True
            if not _is_compiled(module):
                for child in module.children():
                    visit(child, is_inside_bypass)

        visited: set[nn.Module] = set()
        for root in roots:
            visit(root, False)
        for held in (stock, visited):  # the two closures are in a cycle, and outlive this
            held.clear()
        for module in self._patches:  # adding a bypass is itself a change
            if isinstance(bypass := vars(module).get(COMPILED_CALL), Bypass):
                bypass.fingerprint = trust.Fingerprint(module)

    def remove(self, modules: Iterable[nn.Module] | None = None) -> None:
        for module in list(self._patches if modules is None else modules):
            if module in self._patches:
                self._patches.pop(module).undo()


def _drop_anothers_bypass(module: nn.Module) -> bool:
    """A copy that was made of a module's __dict__, as for regional compilation, has its bypass."""
    bypass = vars(module).get(COMPILED_CALL)
    if not isinstance(bypass, Bypass) or bypass.module is module:
        return False
    del vars(module)[COMPILED_CALL]
    if bypass.compiled is not None:
        vars(module)[COMPILED_CALL] = bypass.compiled
    return True


def _has_layers(module: nn.Module) -> bool:
    return any(isinstance(part, nn.ModuleList) for part in module.modules())


def _is_compiled(module: nn.Module) -> bool:
    slot = vars(module).get(COMPILED_CALL)
    return (
        COMPILED_CHILD in children_of(module)
        or (slot.compiled if isinstance(slot, Bypass) else slot) is not None
    )


class Bypass:
    """Calls one module unwatched, once a call with the same signature has run clean."""

    fingerprint: trust.Fingerprint | None = None
    is_in_replica = False

    def __init__(self, module: nn.Module, bypasses: Bypasses) -> None:
        self.module, self.bypasses = module, bypasses
        self.compiled: Callable[..., Any] | None = vars(module).get(COMPILED_CALL)
        self.verdicts = trust.verdicts_for(module)

    def __reduce__(self) -> tuple[Any, ...]:  # for the modules that copy all of their __dict__
        return type(None), ()

    def for_replica(self, replica: nn.Module) -> "Bypass":
        bypass = object.__new__(Bypass)
        vars(bypass).update(vars(self), module=replica, fingerprint=self.fingerprint)
        bypass.is_in_replica = True
        return bypass

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.compiled or getattr(self.module, CALL)
        if is_tracing():
            return call(*args, **kwargs)
        caller = sys._getframe(1).f_locals.get("self", self.module)
        if caller is not self.module and _drop_anothers_bypass(caller):
            return caller(*args, **kwargs)
        mode, position = swap_mode(None)
        if mode is None:
            return call(*args, **kwargs)
        try:
            if self.fingerprint is None or self.fingerprint.has_changed():
                return self._call_after_change(mode, call, args, kwargs)
            signature = trust.signature(self.module, self._layout(self.fingerprint), args, kwargs)
            verdict = self.verdicts.get(signature)
            if verdict is None and any(map(_is_compiled, self.module.modules())):
                # A watched first call would compile it twice, so go by the devices alone.
                verdict = self.verdicts[signature] = len(signature.devices()) <= 1
            if verdict is None:
                return self._probe(mode, signature, call, args, kwargs)
            return call(*args, **kwargs) if verdict else run_under(mode, call, *args, **kwargs)
        finally:
            swap_mode(mode, position)

    def _layout(self, fingerprint: trust.Fingerprint) -> trust.Layout:
        layout = fingerprint.layout()
        if not self.is_in_replica or not layout.strip():
            return layout
        # The fingerprint is the original's, and a replica's tensors are all on its thread's device.
        return str(current_device(layout.split()[0].partition(":")[0]))

    def _call_after_change(self, mode: RepairMode, call: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_in_replica:
            self.bypasses.remove(self.module.modules())
            self.bypasses.install([self.module])
            call = vars(self.module).get(COMPILED_CALL) or call
        return run_under(mode, call, *args, **kwargs)

    def _probe(
        self, mode: RepairMode, signature: trust.Signature, call: Any, args: Any, kwargs: Any
    ) -> Any:
        """Run watched, and trust such calls from now on if no repair and no user code came up."""
        before = mode.repairer.interventions, mode.user_calls
        outer, mode.probed_frame = mode.probed_frame, sys._getframe()
        try:
            result = run_under(mode, call, *args, **kwargs)
        finally:
            mode.probed_frame = outer
        if (
            self.fingerprint and self._layout(self.fingerprint) == signature.layout
        ):  # else it has moved
            is_clean = before == (mode.repairer.interventions, mode.user_calls)
            self.verdicts[signature] = is_clean
            if not is_clean and not self.is_in_replica:
                self.bypasses.install(self.module.children())
        return result


def rebind_in_replica(original: Callable[..., nn.Module], module: nn.Module) -> nn.Module:
    """A replica starts as a copy of the module's __dict__, and must not run the original."""
    replica = original(module)
    if isinstance(bypass := vars(replica).get(COMPILED_CALL), Bypass):
        vars(replica)[COMPILED_CALL] = bypass.for_replica(replica)
    return replica
