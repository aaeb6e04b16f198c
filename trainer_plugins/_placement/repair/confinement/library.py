"""Decides which library functions and classes confined code may use."""

import builtins
import dataclasses
import inspect
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import is_stock, is_stock_class
from trainer_plugins._core.torch_compat import schemas_of

from .. import rules

_BUILTINS = """
    abs all any bool dict divmod enumerate float hasattr int isinstance iter len list map max min
    next pow print range reversed round slice sorted str sum super tuple zip
"""
_HARMLESS = (
    *(vars(builtins)[name] for name in _BUILTINS.split()),
    *(torch.no_grad, torch.enable_grad, torch.autocast, torch.finfo, torch.iinfo, torch.Size),
    *(torch.is_tensor, torch.is_grad_enabled, checkpoint),
)
_MODULES = ("math", "torch.functional", "torch.nn.functional", "torch.nn.modules.loss")
# What Python and `dataclass` add to a class by themselves
GENERATED = {"__init__", "__repr__", "__eq__", "__dict__", "__weakref__", "__replace__"}
GENERATED |= {"__annotate_func__", "__doc__"}
_FROM_DATA = ("tensor", "as_tensor", "asarray")


def keeps_the_device(function: Function) -> bool:
    """Whether each tensor that it returns is on the device of a tensor that it got."""
    if any(function is harmless for harmless in _HARMLESS):
        return True
    if isinstance(function, type) and (issubclass(function, Exception) or _only_holds(function)):
        return True
    # An instance and its methods share their class's `__module__`, and may hold tensors.
    holds_nothing = isinstance(function, type | FunctionType | BuiltinFunctionType)
    if holds_nothing and function.__module__ in _MODULES and is_stock(function):
        return True
    return follows_its_input(function) and not is_factory(function)


def follows_its_input(function: Function) -> bool:
    """Whether it is an operator that keeps the device, unless it is given a `device=`."""
    schemas = _schemas(_real(function))
    return bool(schemas) and all(map(_has_a_tensor_input, schemas))


def is_factory(function: Any) -> bool:
    """Whether it makes a tensor on the device that its `device=` names."""
    function = _real(function)
    names = (argument.name for schema in _schemas(function) for argument in schema.arguments)
    return "device" in names or any(function is getattr(torch, name) for name in _FROM_DATA)


def static_methods(classes: Iterable[type]) -> set[str]:
    """Returns the names of the static methods that these classes inherit from libraries.

    Such a method has no module whose device it could use. nn.Transformer's mask is an example.
    """
    bases = filter(is_stock_class, {base for cls in classes for base in cls.__mro__[:-1]})
    members = (member for base in bases for member in vars(base).items())
    return {name for name, member in members if isinstance(member, staticmethod | classmethod)}


def _real(function: Function) -> Any:
    """Returns torch's own function, since the simulator wraps the factories."""
    return inspect.unwrap(function) if is_stock(function) else function


def _only_holds(cls: type) -> bool:
    """A model's output class: a library's, or a dataclass to which the user has added no code."""
    own = (vars(base).items() for base in cls.__mro__ if not is_stock_class(base))
    has_code = any(
        hasattr(member, "__get__") and name not in GENERATED
        for items in own
        for name, member in items
    )
    return (
        dataclasses.is_dataclass(cls)
        and not has_code
        and all(map(_starts_empty, dataclasses.fields(cls)))
        and (issubclass(cls, dict) or not is_stock_class(cls))
    )


def _starts_empty(field: dataclasses.Field[object]) -> bool:
    defaults = field.default, field.default_factory
    return all(default is None or default is dataclasses.MISSING for default in defaults)


def _schemas(function: Function) -> list[Any]:
    name = getattr(function, "__name__", "_")
    is_torchs = inspect.isbuiltin(function) and str(function.__module__).startswith("torch")
    if not is_torchs or name.startswith("_") or name in (*rules.HOST_ARGUMENTS, *_FROM_DATA):
        return []
    return schemas_of(name)


def _has_a_tensor_input(schema: Any) -> bool:
    returns_one = any("Tensor" in str(result.type) for result in schema.returns)
    inputs = (str(argument.type) for argument in schema.arguments if not argument.is_out)
    return not returns_one or any(kind in ("Tensor", "List[Tensor]") for kind in inputs)
