"""Names a call's tensors by their values, where the line's syntax does not show the call."""

import ast
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .modules import tensors_of


def name_of(
    tensor: Tensor, nodes: Iterable[ast.AST], scope: Mapping[str, Any], or_holder: bool
) -> str | None:
    """The one expression in `nodes` that is `tensor`, else shares its memory, else its module."""
    values = {
        ast.unparse(part): _look_up(part, scope)
        for node in nodes
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)
    }
    for matches in (_is, _shares_memory_with, *[_holds] * or_holder):
        if found := [text for text, value in values.items() if matches(value, tensor)]:
            # `self.criterion` holds it more closely than `self` does.
            found = [text for text in found if not any(o.startswith(f"{text}.") for o in found)]
            return found[0] if len(found) == 1 else None
    return None


def _is(value: Any, tensor: Tensor) -> bool:
    return value is tensor


def _shares_memory_with(value: Any, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and _root(value) is _root(tensor)


def _holds(value: Any, tensor: Tensor) -> bool:
    return isinstance(value, nn.Module) and any(own is _root(tensor) for own in tensors_of(value))


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _look_up(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """The value of `a.b["c"]`, or None. It runs none of the user's code, not even a property."""
    match node:
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(value, name):
            owner = _look_up(value, scope)
            if isinstance(owner, nn.Module):
                for table in (owner._parameters, owner._buffers, owner._modules):
                    if name in table:
                        return table[name]
            return inspect.getattr_static(owner, name, None)
        case ast.Subscript(value, ast.Constant(key)):
            owner = _look_up(value, scope)
            if not isinstance(owner, dict):  # a BatchEncoding keeps its items there
                owner = inspect.getattr_static(owner, "data", None)
            return dict.get(owner, key) if isinstance(owner, dict) else None
    return None
