"""Names a call's tensors by their values, where the line's syntax does not show the call."""

import ast
import inspect
from collections import ChainMap
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor, nn

from .._base.frames import locals_of
from .._findings.expression import Expression
from .._findings.site import Site
from .._torch_compat import base_of, children_of, tensor_tables_of
from .call import Slot
from .modules import tensors_of


def names(
    site: Site, node: ast.AST | None, tensors: dict[Slot, Tensor], holders_of: Container[Slot]
) -> dict[Slot, Expression]:
    """For tensors that reach the call through other code, as in `criterion(x, labels)`."""
    frame = site.frame()
    if frame is None or node is None:
        return {}
    scope = ChainMap(locals_of(frame), frame.f_globals)
    parts = {
        ast.unparse(part): part
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)
    }
    values = {text: _look_up(part, scope) for text, part in parts.items()}
    found = {slot: _name_of(t, values, slot in holders_of) for slot, t in tensors.items()}
    file = site.code.co_filename
    return {slot: Expression(file, parts[text]) for slot, text in found.items() if text}


def _name_of(tensor: Tensor, values: dict[str, Any], or_holder: bool) -> str | None:
    """The one expression that is `tensor`, else shares its memory, else is its module."""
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
    return tensor if base_of(tensor) is None else base_of(tensor)


def _look_up(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """The value of `a.b["c"]`, or None. It runs none of the user's code, not even a property."""
    match node:
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(value, name):
            owner = _look_up(value, scope)
            if isinstance(owner, nn.Module):
                for table in (*tensor_tables_of(owner), children_of(owner)):
                    if name in table:
                        return table[name]
            return inspect.getattr_static(owner, name, None)
        case ast.Subscript(value, ast.Constant(key)):
            owner = _look_up(value, scope)
            if not isinstance(owner, dict):  # a BatchEncoding keeps its items there
                owner = inspect.getattr_static(owner, "data", None)
            return dict.get(owner, key) if isinstance(owner, dict) else None
    return None
