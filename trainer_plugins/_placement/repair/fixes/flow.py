"""Finds which bindings of a name can reach a place in the user's file, on any path."""

import ast
import bisect
import functools
from collections import defaultdict
from typing import Any

from trainer_plugins._core.syntax import ancestors

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Module)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)


def file_of(node: object) -> Any:
    return [node, *ancestors(node)][-1]


def scope_of(node: object) -> Any:
    return next(parent for parent in ancestors(node) if isinstance(parent, _SCOPES))


def mentions(body: ast.AST, name: str) -> list[Any]:
    """Returns the nodes in `body` that name a variable, or an attribute if `name` is like ".x"."""
    return _index(body).get(name, [])


@functools.lru_cache(maxsize=64)
def _index(body: ast.AST) -> dict[str, list[Any]]:
    found = defaultdict[str, list[Any]](list)
    for node in ast.walk(body):
        match node:
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                found[name].append(node)
            case ast.alias(name, alias):
                found[alias or name.partition(".")[0]].append(node)
            case ast.Attribute(attr=name):
                found[f".{name}"].append(node)
            case ast.Global(names) | ast.Nonlocal(names):
                for name in names:
                    found[f"shared {name}"].append(node)
    return found


def is_binding(node: Any) -> bool:
    is_update = isinstance(getattr(node, "parent", None), ast.AugAssign)  # in place, for a tensor
    return not isinstance(getattr(node, "ctx", None), ast.Load) and not is_update


@functools.lru_cache(maxsize=1024)
def _bindings_in(body: ast.AST, name: str) -> list[Any]:
    sharing = {scope_of(node) for node in mentions(body, f"shared {name}")}
    owners = set() if body in sharing and not isinstance(body, ast.Module) else {body, *sharing}
    found = (n for n in mentions(body, name) if is_binding(n) and scope_of(n) in owners)
    return sorted(found, key=_start)


def home_of(name: str, at: ast.AST) -> Any:
    """The scope whose variable it is, or None if the file does not bind it."""
    scopes = [scope for scope in ancestors(at) if isinstance(scope, _SCOPES)]
    visible = (s for s in scopes if s is scopes[0] or not isinstance(s, ast.ClassDef))
    return next((scope for scope in visible if _bindings_in(scope, name)), None)


def is_bound(name: str, at: ast.AST) -> bool:
    """Whether the name has a value at `at` on every path."""
    bindings = _bindings_in(home, name) if (home := home_of(name, at)) else []
    is_deleted = any(isinstance(getattr(node, "ctx", None), ast.Del) for node in bindings)
    return bool(bindings) and not is_deleted and _last_settling(home, name, at) is not None


@functools.lru_cache(maxsize=4096)
def reaching(name: str, at: Any) -> list[Any]:
    """Returns the bindings whose value the name may have at `at`."""
    bindings = _bindings_in(home, name) if (home := home_of(name, at)) else []
    if home is not scope_of(at) or mentions(home, f"shared {name}"):
        return bindings
    last = _last_settling(home, name, at) or home
    loops = {n for n in ancestors(at) if isinstance(n, ast.For | ast.While)} - {*ancestors(last)}
    own = next(node for node in (at, *ancestors(at)) if isinstance(node, ast.stmt))
    return [
        node
        for node in bindings[bisect.bisect_left(bindings, _start(last), key=_start) :]
        if _start(node) < _start(own)
        or not isinstance(node.parent, _ASSIGNMENTS)
        or (loops and not loops.isdisjoint(ancestors(node)))
    ]


def _start(node: Any) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _last_settling(home: ast.AST, name: str, at: ast.AST) -> Any:
    """The nearest statement or header that binds the name on every way to `at`, if any."""
    path, bindings = [at, *ancestors(at)], _bindings_in(home, name)
    below, sure = dict(zip(path[1:], path, strict=False)), _owners_in(home, name)
    split = bisect.bisect(bindings, _start(at), key=_start)
    for owner in filter(None, map(_owner_of, (*bindings[:split][::-1], *bindings[split:]))):
        is_a_header = isinstance(owner, ast.arguments | ast.comprehension | ast.withitem)
        if is_a_header and owner.parent in below:
            return owner.parent
        if isinstance(owner, ast.For) and below.get(owner) in owner.body:
            return owner
        statement = next(s for s in (owner, *ancestors(owner)) if s.parent in below)
        if _comes_first(statement, below, at) and _binds(statement, sure):
            return statement
    return None


@functools.lru_cache(maxsize=1024)
def _owners_in(body: ast.AST, name: str) -> set[Any]:
    return set(map(_owner_of, _bindings_in(body, name)))


def _owner_of(binding: Any) -> Any:
    """Returns the statement or header that binds. None for an expression, which may be skipped."""
    if isinstance(binding, ast.stmt):
        return binding
    owner = next(n for n in ancestors(binding) if not isinstance(n, ast.Tuple | ast.List))
    return None if isinstance(owner, ast.expr) else owner


def _comes_first(statement: Any, below: dict[Any, Any], at: ast.AST) -> bool:
    """A function runs later than it is defined, so for it the order does not count."""
    ours = below[statement.parent]
    blocks = (getattr(statement.parent, name, ()) for name in ("body", "orelse", "finalbody"))
    is_beside = any(isinstance(b, list) and statement in b and ours in b for b in blocks)
    is_later = scope_of(statement) is not scope_of(at)
    return is_beside and statement is not ours and (is_later or _start(statement) < _start(ours))


def _binds(statement: ast.AST, sure: set[Any]) -> bool:
    def any_in(block: list[Any]) -> bool:
        return any(_binds(part, sure) or isinstance(part, ast.Raise) for part in block)

    match statement:
        case ast.If(body=body, orelse=orelse):
            return any_in(body) and any_in(orelse)
        case ast.With(items, body):
            return any_in([*items, *body])
    return statement in sure and not isinstance(statement, ast.For)
