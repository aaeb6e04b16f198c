"""Finds what the names in the user's code hold right now, without running any of that code."""

import ast
import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.frames import locals_of
from trainer_plugins._core.torch_compat import base_of, children_of, tensor_tables_of

_DEVICE_OWNERS = ("Accelerator", "TrainingArguments", "PartialState")


class Scope:
    """Looks up the values of expressions in one running frame of the user's."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.file = frame, frame.f_code.co_filename
        self.locals = locals_of(frame)
        self._names = ChainMap(self.locals, frame.f_globals)
        self.better_places: list[Edit] = []  # the edits that we can only advise

    def value(self, node: ast.AST) -> Any:
        """The value of `a.b["c"]`, or None. Not even a property is run."""
        match node:
            case ast.Name(name):
                return self._names.get(name)
            case ast.Constant(constant):
                return constant
            case ast.Attribute(value, name):
                owner = self.value(value)
                if isinstance(owner, nn.Module):
                    for table in (*tensor_tables_of(owner), children_of(owner)):
                        if name in table:
                            return table[name]
                return None if owner is None else inspect.getattr_static(owner, name, None)
            case ast.Subscript(value, index):
                return _item(self.value(value), self.value(index))
        return None

    def device_expressions(self, device: torch.device, near: Iterable[ast.AST]) -> Iterator[str]:
        """Code that gives `device` here, the best first: from `near`, then from any variable."""
        parts = [part for node in near for part in _in_reading_order(node)]
        yield from (f"{ast.unparse(p)}.device" for p in parts if _is_on(self.value(p), device))
        held = [(name, value) for name, value in self._names.items() if name.isidentifier()]
        held += [
            (f"{owner}.{name}", self.value(ast.Attribute(ast.Name(owner), name)))
            for owner in ("self", "trainer")
            for name in ("accelerator", "args", "device")
        ]
        yield from (code for name, value in held if (code := _as_device(name, value, device)))
        modules = [(ast.unparse(p), m) for p in parts if isinstance(m := self.value(p), nn.Module)]
        yield from (code for name, module in modules if (code := _of_module(name, module, device)))
        yield from (f"{n}.device" for n, value in held if _is_on(value, device) and n[0] != "_")
        modules = [(name, value) for name, value in held if isinstance(value, nn.Module)]
        yield from (code for name, module in modules if (code := _of_module(name, module, device)))


def _item(owner: Any, key: Any) -> object:
    if type(owner) in (list, tuple) and type(key) is int:
        return owner[key] if -len(owner) <= key < len(owner) else None
    return dict.get(entries_of(owner), key) if type(key) in (str, int) else None


def entries_of(owner: object) -> dict[object, object]:
    if not isinstance(owner, dict) and not isinstance(owner, Tensor):
        owner = inspect.getattr_static(owner, "data", None)  # where a BatchEncoding keeps them
    return owner if isinstance(owner, dict) else {}


def _in_reading_order(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_reading_order(child)


def _is_on(value: object, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.device == device


def _as_device(name: str, value: Any, device: torch.device) -> str | None:
    if device.type == "cpu" or type(value) is Tensor:
        return None
    if any(cls.__name__ in _DEVICE_OWNERS for cls in type(value).__mro__):
        name, value = f"{name}.device", value.device
    is_named = isinstance(value, torch.device) or (type(value) is str and "device" in name.lower())
    kind = str(value).partition(":")[0] if is_named else ""
    if kind not in (device.type, "cuda"):  # the simulator goes by both names
        return None
    return name if torch.empty(0, device=value).device == device else None


def _of_module(name: str, module: nn.Module, device: torch.device) -> str | None:
    if _is_on(tensor_tables_of(module)[0].get("weight"), device):
        return f"{name}.weight.device"
    is_there = _is_on(next(module.parameters(), None), device)
    return f"next({name}.parameters()).device" if is_there else None


def root_of(tensor: Tensor) -> Tensor:
    return tensor if base_of(tensor) is None else base_of(tensor)
