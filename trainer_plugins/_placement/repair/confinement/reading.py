"""Reads one function for anything that could bring in another device."""

import ast
import builtins
import collections
import dis
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from trainer_plugins._core.syntax import codes_in

from .. import rules
from . import Unconfined, library
from .source import definition_of

# These can take a device, so confined code may only call them where we see the arguments.
_MOVING_METHODS = {"to", "type"}
_MAKING_METHODS = {name for name in dir(torch.Tensor) if name.startswith("new")}
_LEAVING = {"cpu", "cuda", "xpu", "mps", "npu", "to_empty", "pin_memory", "storage"}
_LEAVING |= {"untyped_storage", *_MOVING_METHODS, *_MAKING_METHODS, *rules.HOST_ARGUMENTS}
_UNREAD = (ast.Import, ast.ImportFrom, ast.ClassDef, ast.Match, ast.Global, ast.Nonlocal)


class Slot(NamedTuple):
    """Where a value is kept: `holder[key]`."""

    holder: Any
    key: Any


class _Cells(dict[str, Any]):
    def __getitem__(self, name: str) -> object:
        return super().__getitem__(name).cell_contents


def names_a_place(attribute: str) -> bool:
    """Whether confined code may hand this attribute to `.to()`."""
    return attribute == "device" or attribute.endswith("dtype")


class Reading(ast.NodeVisitor):
    """Lists what a function reads beside its arguments.

    It raises `Unconfined` at any syntax that could move a tensor to another device, or make one
    there.
    """

    def __init__(self, function: FunctionType) -> None:
        self.attributes: set[str] = set()  # by name alone, of whichever object
        self.slots: list[Slot] = []  # its globals and closure, and the modules' members
        self.values: list[Any] = []  # of those slots, the ones that it can call or pass on
        code, node = function.__code__, definition_of(function.__code__)
        cells = _Cells(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._scopes = cells, function.__globals__, vars(builtins)
        instructions = (i for part in codes_in(code) for i in dis.get_instructions(part))
        self._outer = {*cells, *(i.argval for i in instructions if i.opname == "LOAD_GLOBAL")}
        self._assigned = _assigned_values(node)
        for statement in node.body if isinstance(node.body, list) else [node.body]:
            self.visit(statement)

    def generic_visit(self, node: ast.AST) -> None:
        if isinstance(node, _UNREAD):
            raise Unconfined(f"uses syntax that we do not follow: {type(node).__name__}")
        hints = getattr(node, "annotation", None), getattr(node, "returns", None)
        for child in ast.iter_child_nodes(node):
            if child not in hints:
                self.visit(child)

    def visit_Name(self, node: ast.Name) -> None:
        self.values += self._look_up(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if found := self._look_up(node):
            if not isinstance(node.ctx, ast.Load):
                raise Unconfined(f"assigns {node.attr} in a Python module")
            self.values += found
            return
        if not isinstance(node.ctx, ast.Load) and names_a_place(node.attr):
            raise Unconfined(f"assigns .{node.attr}")
        if node.attr != "type" or not self._is_a_place(node.value, "device"):
            self._notice_attribute(node.attr)
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        (function,), method = self._look_up(node.func) or [None], getattr(node.func, "attr", "")
        name = getattr(function, "__name__", method)
        if "device" in keywords and not self._is_a_place(keywords["device"], "device"):
            raise Unconfined(f"{name}() gets a device that is not a tensor's")
        is_a_maker = library.is_factory(function) or method in _MAKING_METHODS
        if None in keywords and (is_a_maker or method in _MOVING_METHODS):
            raise Unconfined(f"{name}() may get a device from **")
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if method in _MOVING_METHODS | _MAKING_METHODS and isinstance(node.func, ast.Attribute):
            # Even as `dtype=`, type() takes "torch.FloatTensor", which is on the host.
            places = {"to": node.args, "type": arguments}.get(method, ())
            if not all(map(self._is_a_place, places)):
                raise Unconfined(f".{method}() gets what is neither a tensor's device nor a dtype")
            self.attributes.add(method)  # the user's class may have one of that name
            arguments.append(node.func.value)
        elif function is isinstance:
            del arguments[1:]
        elif function is getattr and isinstance(attribute := [*node.args, None][1], ast.Constant):
            self._notice_attribute(str(attribute.value))
        elif not (is_a_maker and ("device" in keywords or library.follows_its_input(function))):
            arguments.append(node.func)
        for argument in arguments:
            self.visit(argument)

    def _notice_attribute(self, name: str) -> None:
        if name in _LEAVING or name.startswith("__"):
            raise Unconfined(f"uses .{name}")
        self.attributes.add(name)

    def _look_up(self, node: ast.AST) -> list[Any]:
        """The value of a name from outside, or of a path such as `torch.nn.functional.silu`."""
        if isinstance(node, ast.Name) and node.id in self._outer:
            slot = Slot(next((scope for scope in self._scopes if node.id in scope), {}), node.id)
        elif isinstance(node, ast.Attribute) and (owner := self._look_up(node.value)):
            if not isinstance(owner[0], ModuleType):
                return []
            slot = Slot(vars(owner[0]), node.attr)
        else:
            return []
        try:
            value = slot.holder[slot.key]
        except (KeyError, ValueError):
            raise Unconfined(f"{slot.key} has no value yet") from None
        if slot.key == "__class__":  # what super() uses
            return []
        self.slots.append(slot)
        return [value]

    def _is_a_place(self, node: ast.AST | None, only: str = "", depth: int = 0) -> bool:
        """Whether it is some tensor's device or, unless `only` says "device", a dtype."""
        if node is None or depth > 8:
            return False
        if found := self._look_up(node):
            return not only and isinstance(found[0], torch.dtype)
        if isinstance(node, ast.Attribute):
            return node.attr == only if only else names_a_place(node.attr)
        values = self._assigned.get(node.id) if isinstance(node, ast.Name) else None
        values = [node.body, node.orelse] if isinstance(node, ast.IfExp) else values
        return bool(values) and all(self._is_a_place(v, only, depth + 1) for v in values or ())


def _assigned_values(definition: ast.AST) -> dict[str, list[ast.AST | None]]:
    """All that each local name can be bound to. None stands for a value that is not written out."""
    written = dict(pair for node in ast.walk(definition) for pair in _pairs(node))
    values: dict[str, list[ast.AST | None]] = collections.defaultdict(list)
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            values[node.arg].append(None)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            values[node.id].append(written.get(node))
    return values


def _pairs(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            value = node.value
            yield target, value
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                parts = *target.elts, *value.elts
                if not any(isinstance(part, ast.Starred) for part in parts):
                    yield from zip(target.elts, value.elts, strict=False)
