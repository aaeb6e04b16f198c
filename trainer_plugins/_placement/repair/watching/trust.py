"""Decides which modules can run unwatched: library or confined code that has run clean."""

import gc
import weakref
from collections.abc import Mapping
from itertools import chain, compress, islice, repeat, starmap
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from trainer_plugins._core.frames import is_stock, is_stock_class
from trainer_plugins._core.torch_compat import (
    GLOBAL_FORWARD_HOOKS,
    children_of,
    forward_hooks_of,
    tensor_tables_of,
    without_modes,
)

from ..confinement import Unconfined
from ..confinement.reach import TABLES, Reach

Layout = str  # the device of each tensor, as text: that is quick to hash and to compare


class Signature(NamedTuple):
    """What two calls of a module must share for one to vouch for the other."""

    training: bool
    arguments: frozenset[tuple[object, object]]  # by key: a tensor's device, or a value's type
    layout: Layout

    def devices(self) -> set[str]:
        given = {str(kind) for _, kind in self.arguments if isinstance(kind, torch.device)}
        return given | set(self.layout.split())

    def confines(self) -> bool:
        """Whether confined code is safe in this call: one device, and no argument with code."""
        kinds = (kind for _, kind in self.arguments if isinstance(kind, type))
        return len(self.devices()) <= 1 and all(map(_is_inert, kinds))


def _is_inert(kind: type) -> bool:
    is_from_transformers = kind.__module__.startswith("transformers.") and is_stock_class(kind)
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return kind in _PLAIN | {tuple, list, dict} or (is_from_transformers and not is_callable)


Verdicts = dict[tuple[Signature, bool], bool]  # by signature, and by whether all is library code

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_verdicts: weakref.WeakKeyDictionary[nn.Module, tuple[list[int], Verdicts]] = (
    weakref.WeakKeyDictionary()
)
_forward_of = attrgetter("forward")
_moves = 0  # counted, since reading every tensor's device at each step is slow


def notice_move() -> None:
    """Some module's tensor may be on another device from now on."""
    global _moves
    _moves += 1


def verdicts_for(module: nn.Module) -> Verdicts:
    """What is known of `module`, as long as it has the same parts."""
    parts = list(map(id, module.modules()))
    if module not in _verdicts or _verdicts[module][0] != parts:
        _verdicts[module] = parts, {}
    return _verdicts[module][1]


def signature(
    module: nn.Module, layout: Layout, args: tuple[object, ...], kwargs: dict[str, object]
) -> Signature:
    found: set[tuple[object, object]] = set()
    pending = [*enumerate(args), *kwargs.items()]
    for key, value in islice(pending, 10_000):  # grows as it goes; bounded for cycles
        if isinstance(value, torch.Tensor):
            found.add((key, value.device))
            continue
        found.add((key, type(value)))
        if type(value) in _PLAIN:
            continue
        if isinstance(value, (tuple, list)):
            pending.extend(zip(repeat(key), value))
        elif isinstance(value, Mapping):
            pending.extend(zip(repeat(key), value.values()))
        elif not isinstance(value, type):  # a key-value cache, say
            pending.extend(zip(repeat(key), getattr(value, "__dict__", {}).values()))
    return Signature(module.training, frozenset(found), layout)


def _functions_held(module: nn.Module) -> dict[str, object]:
    return {k: v for k, v in vars(module).items() if callable(v) and not isinstance(v, type)}


def _users_functions(module: nn.Module) -> list[object]:
    tables = (_functions_held(module), *forward_hooks_of(module), *GLOBAL_FORWARD_HOOKS)
    functions = (function for table in tables for function in table.values())
    return [f for f in (type(module).forward, *functions) if not is_stock(f)]


def is_stock_itself(module: nn.Module) -> bool:
    """Whether no user code runs in `module`, leaving its children aside."""
    if isinstance(module, torch.jit.ScriptModule):  # anyone's code, and not built like the others
        return False
    return is_stock_class(type(module)) and not _users_functions(module)


def reach_of(module: nn.Module, own_parts: list[nn.Module]) -> Reach:
    """What the user's code in `own_parts` of `module` can reach. Raises `Unconfined`."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in own_parts):
        raise Unconfined("it holds TorchScript")
    return Reach(list(module.modules()), chain.from_iterable(map(_users_functions, own_parts)))


class Fingerprint:
    """Notices changes to a subtree, without a Python call for each module.

    It holds no reference to the subtree's root, so that `del model` frees it.
    """

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        self._descendants = parts[1:]
        # Most of a LoRA model's modules are tables, in which no library looks for an attribute.
        self._attributes = [vars(part) for part in parts if type(part) not in TABLES]
        self._children = [
            children_of(p) for p in parts if children_of(p) or isinstance(p, _CONTAINERS)
        ]
        self._known_children = gc.get_referents(*self._children)  # their values, in one C call
        self._known_shape = self._shape(module)

        self._classes = list(set(map(type, parts)))
        self._function_slots = [(vars(p), name) for p in parts for name in _functions_held(p)]
        self._known_functions = self._functions()

        hooks = (table for p in parts for table in forward_hooks_of(p))
        self._hooks = [*GLOBAL_FORWARD_HOOKS, *hooks]
        self._hook_counts, self._next_hook_id = list(map(len, self._hooks)), RemovableHandle.next_id

        self._layout: tuple[int, Layout] = -1, ""

    def _shape(self, module: nn.Module) -> tuple[object, ...]:
        return type(module), list(map(type, self._descendants)), list(map(len, self._attributes))

    def _functions(self) -> list[object]:
        return [*map(_forward_of, self._classes), *starmap(dict.get, self._function_slots)]

    def has_changed(self, module: nn.Module) -> bool:
        """Whether other code may run in the subtree now."""
        if self._next_hook_id != RemovableHandle.next_id:  # a hook was registered, somewhere
            if list(map(len, self._hooks)) != self._hook_counts:
                return True
            self._next_hook_id = RemovableHandle.next_id
        children = gc.get_referents(*self._children)
        if children != self._known_children or self._shape(module) != self._known_shape:
            return True
        functions = self._functions()
        if functions != self._known_functions:
            # TRL turns checkpointing off and on in each step, which renews a library function.
            new = compress(functions, map(is_not, functions, self._known_functions))
            if not all(map(is_stock, {id(function): function for function in new}.values())):
                return True
            self._known_functions = functions
        return False

    def layout(self, module: nn.Module) -> Layout:
        """Where the subtree's tensors are now."""
        if self._layout[0] != (moves := _moves):
            tables: Any = chain.from_iterable(map(tensor_tables_of, (module, *self._descendants)))
            tensors = chain.from_iterable(map(dict.values, tables))
            with without_modes():
                devices = map(getattr, tensors, repeat("device"), repeat(""))
                self._layout = moves, " ".join(map(str, devices))
        return self._layout[1]
