"""Which modules can run unwatched: library code alone, seen to run clean on such inputs."""

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._frames import is_stock, is_stock_class
from .modules import tensors_of

Signature = tuple[bool, frozenset[tuple[Any, torch.device]]]
Verdicts = dict[Signature, bool]

_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)
_verdicts: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Verdicts]] = (
    weakref.WeakKeyDictionary()
)
generation = 0  # how often all verdicts were dropped


def verdicts_for(module: nn.Module) -> Verdicts:
    """What is known of `module`, as long as it has the same parts on the same devices."""
    layout = [*map(id, module.modules()), *(tensor.device for tensor in tensors_of(module))]
    if module not in _verdicts or _verdicts[module][0] != layout:
        _verdicts[module] = layout, {}
    return _verdicts[module][1]


def forget_all() -> None:
    global generation
    generation += 1
    for _, verdicts in list(_verdicts.values()):
        verdicts.clear()


def signature(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    """The devices of a call's tensors, by argument."""
    found, pending = set(), [*enumerate(args), *kwargs.items()]
    for key, value in itertools.islice(pending, 10_000):  # grows as it goes; bounded for cycles
        if isinstance(value, torch.Tensor):
            found.add((key, value.device))
        elif isinstance(value, tuple | list):
            pending.extend(zip(itertools.repeat(key), value))
        elif isinstance(value, Mapping):
            pending.extend(zip(itertools.repeat(key), value.values()))
    return module.training, frozenset(found)


def is_stock_itself(module: nn.Module) -> bool:
    """Whether no user code runs in `module`, leaving its children aside."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, *_GLOBAL_HOOKS)
    attributes = [v for v in vars(module).values() if callable(v) and not isinstance(v, type)]
    functions = (type(module).forward, *attributes, *(h for table in hooks for h in table.values()))
    return is_stock_class(type(module)) and all(map(is_stock, functions))


class Fingerprint:
    """Notices a hook, child or attribute added to a subtree, without a call for each module."""

    def __init__(self, module: nn.Module) -> None:
        parts = list(module.modules())
        self._attributes = list(map(vars, parts))
        self._children = [part._modules for part in parts if part._modules]
        self._structure = list(map(len, self._attributes)), list(map(dict.copy, self._children))
        hooks = (
            table for part in parts for table in (part._forward_hooks, part._forward_pre_hooks)
        )
        self._hooks = [*_GLOBAL_HOOKS, *hooks]
        self._hook_counts, self._next_hook_id = list(map(len, self._hooks)), RemovableHandle.next_id

    def has_changed(self) -> bool:
        if self._next_hook_id != RemovableHandle.next_id:  # a hook was registered, somewhere
            if list(map(len, self._hooks)) != self._hook_counts:
                return True
            self._next_hook_id = RemovableHandle.next_id
        return (list(map(len, self._attributes)), self._children) != self._structure
