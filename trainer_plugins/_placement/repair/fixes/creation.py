"""Finds where the user's code makes a tensor or module, so that it is moved once and there."""

import ast
import itertools
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_plugins._core.frames import frames, owner_of

from . import flow
from .flow import is_binding, scope_of
from .other_paths import gives_the_device
from .values import Scope

_MAX_TRIED = 16  # expressions for the device


class Creation(NamedTuple):
    """The one assignment of a name or attribute, and code that gives the device at that point."""

    assignment: ast.Assign
    device: str | None  # None for a module's attribute, which becomes a buffer
    is_used_elsewhere: bool


def creation_of(scope: Scope, node: object, device: torch.device) -> Creation | None:
    match node:
        case ast.Name():
            return _of_a_variable(scope, node, device)
        case ast.Attribute(ast.Name("self")):
            return _of_an_attribute(scope, node, device)
    return None


def _only_assignment(mentions: list[Any]) -> ast.Assign | None:
    bindings = [node.parent for node in mentions if is_binding(node)]
    is_plain = len(bindings) == 1 and isinstance(bindings[0], ast.Assign)
    return bindings[0] if is_plain and len(bindings[0].targets) == 1 else None


def _is_used_elsewhere(mentions: list[Any], use: ast.expr) -> bool:
    return any(not is_binding(node) and node.lineno != use.lineno for node in mentions)


def _of_a_variable(scope: Scope, use: ast.Name, device: torch.device) -> Creation | None:
    body = flow.home_of(use.id, use)
    mentions = flow.mentions(body, use.id) if body else []
    if (assignment := _only_assignment(mentions)) is None or scope_of(assignment) is not body:
        return None
    codes = scope.device_expressions(device, [use.parent])  # type: ignore[attr-defined]
    for code in itertools.islice(codes, _MAX_TRIED):
        name = next(n.id for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Name))
        bindings = [node for node in flow.mentions(body, name) if is_binding(node)]
        # A module may be moved later, so its device now says nothing of its device then.
        is_steady = not isinstance(scope.value(ast.Name(name)), nn.Module) and "(" not in code
        is_earlier = all(n.lineno < assignment.lineno and scope_of(n) is body for n in bindings)
        is_the_same = flow.home_of(name, use) is flow.home_of(name, assignment)
        is_known = is_steady and is_earlier and is_the_same
        if is_known and gives_the_device(scope, code, assignment.value):
            return Creation(assignment, code, _is_used_elsewhere(mentions, use))
    return None


def _of_an_attribute(scope: Scope, use: ast.Attribute, device: torch.device) -> Creation | None:
    mentions = flow.mentions(flow.file_of(use), f".{use.attr}")
    assignment, owner = _only_assignment(mentions), scope.value(use.value)
    if assignment is None or ast.unparse(assignment.targets[0]) != ast.unparse(use):
        return None
    method = scope_of(assignment)
    calls = (n for n in ast.walk(method) if isinstance(n, ast.Attribute) and n.attr == "__init__")
    follows_super = any(call.lineno < assignment.lineno for call in calls)
    if getattr(method, "name", "") != "__init__" or not follows_super:
        return None
    is_used_elsewhere = _is_used_elsewhere(mentions, use)
    if isinstance(owner, nn.Module):
        is_buffer = _can_be_a_buffer(owner, use.attr, device)
        return Creation(assignment, None, is_used_elsewhere) if is_buffer else None
    if "self.args.device" in scope.device_expressions(device, []):  # a Trainer, after its __init__
        return Creation(assignment, "self.args.device", is_used_elsewhere)
    return None


def _can_be_a_buffer(module: nn.Module, name: str, device: torch.device) -> bool:
    tensor = vars(module).get(name)
    if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
        return False
    running = [m for frame in frames() if isinstance(m := owner_of(frame), nn.Module)]
    holders = [m for m in running if any(part is module for part in m.modules())]
    weights = [parameter for holder in holders for parameter in holder.parameters()]
    # from_pretrained() would leave a buffer unfilled that is not in the checkpoint.
    if any(vars(holder).get("name_or_path") for holder in holders):
        return False
    # What moves the weights will move it, and what has cast them would cast it.
    is_cast = tensor.is_floating_point() and any(w.dtype != tensor.dtype for w in weights)
    return not is_cast and any(weight.device == device for weight in weights)
