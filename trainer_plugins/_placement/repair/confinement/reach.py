"""Follows all that the user's code in some modules can run and read, and notices changes to it."""

import argparse
import enum
import functools
import inspect
import logging
from collections.abc import Iterable
from itertools import chain, starmap
from operator import attrgetter, getitem, is_
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import STOCK, is_stock, is_stock_class, package_of
from trainer_plugins._core.syntax import codes_in
from trainer_plugins._core.torch_compat import children_of, forward_hooks_of, tensor_tables_of

from . import Unconfined, library
from .reading import Reading, Slot, names_a_place

TABLES = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # never called
_PLAIN = (type(None), bool, int, float, str, slice, enum.Enum, torch.dtype, torch.device)
_RECORDS = (SimpleNamespace, argparse.Namespace, logging.Logger)
# A class may have these, which no forward pass runs.
_IDLE = {*library.GENERATED, "__post_init__", "__hash__", "__setstate__", "__getstate__"}
_MAX_SLOTS = 20_000  # past which following them would cost more than watching
_device_of = attrgetter("device")
_parts_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")  # a reload replaces them


def _only_wraps(function: Function) -> bool:
    """A library's decorator, such as no_grad(), or accelerate's for mixed precision. No cache."""
    if not hasattr(function, "__wrapped__"):
        return False
    if inspect.isfunction(function):
        return package_of(function.__code__.co_filename) in STOCK
    return type(function).__module__.startswith("accelerate.")


class Reach:
    """Collects all code and data that the user's code in `modules` can reach.

    It raises `Unconfined` if any of that could bring in another device. `functions` are the user's
    hooks and the like. An attribute is followed by its name alone, on every object in reach, so no
    alias escapes. Later, `has_changed` tells cheaply whether the proof still holds.
    """

    def __init__(self, modules: list[nn.Module], functions: Iterable[object]) -> None:
        self.codes: set[CodeType] = set()
        self._modules, self._seen = set(map(id, modules)), dict[int, Any]()
        self._names, self._holders = {"forward"}, list[Any]()
        self._slots: dict[tuple[int, Any], Slot] = {}
        self._growing: list[Any] = []  # whatever could gain a member that we would have to follow
        self._functions: list[Any] = []
        for module in modules:
            self._holders.append(vars(module))
            if type(module) in TABLES:  # a fingerprint watches any other for new attributes
                self._growing.append(vars(module))
            if not is_stock_class(type(module)):
                self._holders += tensor_tables_of(module)
                self._admit_class(type(module))
        for function in functions:
            self._admit(function)
        self._follow_attributes()
        if static := self._names & library.static_methods(set(map(type, modules))):
            raise Unconfined(f"calls {min(static)}")
        self._remember()

    def _follow_attributes(self) -> None:
        size = None
        while size != (size := (len(self._names), len(self._holders))):
            for holder in list(self._holders):
                for name in holder.keys() & self._names:
                    if name != "forward" or not is_stock(holder[name]):
                        self._follow(Slot(holder, name))

    def _follow(self, slot: Slot) -> None:
        if (key := (id(slot.holder), slot.key)) in self._slots:
            return
        self._slots[key], value = slot, getitem(*slot)
        if len(self._slots) > _MAX_SLOTS:
            raise Unconfined("it reads too much")
        is_place = isinstance(slot.key, str) and names_a_place(slot.key)
        if is_place and slot.key != "device" and not isinstance(value, torch.dtype | None):
            raise Unconfined(f"{slot.key} is no dtype")
        if slot.key == "device" and not isinstance(value, torch.device):
            raise Unconfined("an attribute `device` is no torch.device")
        self._admit(value)

    def _admit(self, value: object) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._holders.append(vars(value))
            self._growing.append(vars(value))
        elif isinstance(value, tuple | list) and is_stock_class(type(value)):
            self._growing.append(value)
            for index in range(len(value)):
                self._follow(Slot(value, index))
        elif isinstance(value, property | staticmethod):
            self._admit(value.fget if isinstance(value, property) else value.__func__)
            self._admit(getattr(value, "fset", None))
        elif isinstance(value, functools.partial) and "device" not in value.keywords:
            self._admit((value.func, *value.args, *value.keywords.values()))
        elif inspect.ismethod(value) and id(value.__self__) in self._modules:
            self._admit(value.__func__)
        elif isinstance(value, nn.Module) and library.keeps_the_device(type(value)):
            self._admit_loss(value)
        elif not callable(value):
            self._admit_record(value)
        elif not library.keeps_the_device(value):
            self._admit_function(value)

    def _admit_loss(self, loss: nn.Module) -> None:
        """Follows a loss module of torch's outside the subtree, and the tensors that it holds."""
        if children_of(loss) or any(forward_hooks_of(loss)):
            raise Unconfined(f"calls a {type(loss).__name__} with a hook or a child")
        tables = vars(loss), *tensor_tables_of(loss)
        self._growing += *tables, children_of(loss), *forward_hooks_of(loss)
        for table in tables:
            for name, value in list(table.items()):
                if not name.startswith("_"):
                    self._follow(Slot(table, name))
                elif isinstance(value, dict):  # a table, which could be replaced
                    self._slots[id(table), name] = Slot(table, name)

    def _admit_function(self, function: Any) -> None:
        if _only_wraps(function):
            self._admit(function.__wrapped__)
            return
        if not inspect.isfunction(function):
            raise Unconfined(f"calls {type(function).__name__} {getattr(function, '__name__', '')}")
        reading = Reading(function)
        self._functions.append(function)
        self.codes.update(codes_in(function.__code__))
        self._names |= reading.attributes
        self._slots |= {(id(slot.holder), slot.key): slot for slot in reading.slots}
        self._admit(function.__defaults__)
        self._admit(tuple((function.__kwdefaults__ or {}).values()))
        for value in reading.values:
            self._admit(value)

    def _admit_record(self, value: object) -> None:
        """Follows an object that holds settings. A library's other objects may make tensors."""
        bases = type(value).__mro__[:-1]
        is_record = isinstance(value, _RECORDS) or hasattr(type(value), "model_type")
        if not hasattr(value, "__dict__") or not (is_record or not any(map(is_stock_class, bases))):
            raise Unconfined(f"reads a {type(value).__name__}")
        self._holders.append(vars(value))
        self._growing.append(vars(value))
        self._admit_class(type(value))

    def _admit_class(self, cls: type) -> None:
        stock = [base for base in cls.__mro__ if is_stock_class(base)]
        for base in cls.__mro__:
            if base in stock or id(base) in self._seen:
                continue
            self._seen[id(base)], members = base, vars(base)
            self._holders.append(members)
            self._growing.append(members)
            for name, member in members.items():
                if not hasattr(member, "__get__") or name in _IDLE:
                    continue
                if name.startswith("__"):
                    raise Unconfined(f"defines {base.__name__}.{name}")
                if any(name in vars(other) for other in stock if other is not nn.Module):
                    self._follow(Slot(members, name))  # the library's code may call it

    def _remember(self) -> None:
        """A number may change freely, and a tensor may be replaced: neither is kept alive."""
        self._all = list(self._slots.values())
        values = list(starmap(getitem, self._all))
        pairs = list(zip(self._all, values, strict=True))
        self._tensors = [slot for slot, value in pairs if isinstance(value, Tensor)]
        self._places = [slot for slot, value in pairs if isinstance(value, torch.device)]
        self._objects = [slot for slot, value in pairs if not isinstance(value, (*_PLAIN, Tensor))]
        self._known_objects = list(self._current_objects())
        self._known = self._state()
        del self._seen, self._slots, self._holders

    def _current_objects(self) -> Iterable[object]:
        return chain(starmap(getitem, self._objects), *map(_parts_of, self._functions))

    def _state(self) -> tuple[list[object], ...]:
        return list(map(type, starmap(getitem, self._all))), list(map(len, self._growing))

    def has_changed(self) -> bool:
        try:
            objects = self._current_objects()
            return self._state() != self._known or not all(map(is_, objects, self._known_objects))
        except (LookupError, ValueError):  # something has been deleted
            return True

    def devices(self) -> str:
        """Returns the devices of the tensors that the code can read. Call it with the mode off."""
        tensors = starmap(getitem, self._tensors)
        devices = {*map(_device_of, tensors), *starmap(getitem, self._places)}
        return " ".join(sorted(map(str, devices)))
