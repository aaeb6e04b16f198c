"""Tells whether an edit is also right on the paths that did not run, by reading the user's file."""

import ast
import enum
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from torch import nn

from trainer_plugins._core.syntax import ancestors

from . import flow
from .values import Scope

_LITERALS = (ast.Constant, ast.List, ast.Tuple, ast.ListComp, ast.Dict, ast.JoinedStr, ast.Lambda)
_NOT_TENSORS = re.compile(r"float|int|len|round|list|(np|numpy|math)\..*|.*\.(item|tolist|numpy)")
_TAKES_TWO = re.compile("(?i)loss|entropy|crit|gather|matmul")
_DEEPEST = 24  # steps from an expression to where its value comes from


class Other(enum.Flag):
    """What a value may be in place of a tensor or module."""

    NOTHING = 0
    NONE = enum.auto()
    ANY = enum.auto()  # a number, a list, an array or a function


def can_be_moved(scope: Scope, node: Any) -> bool:
    """Whether it has a `.to()` whenever the line, as it is, would run."""
    return not _Sources(scope).of(node) & _accepted_at(node)


def gives_the_device(scope: Scope, code: str, at: Any) -> bool:
    """Whether `code` can be evaluated beside the expression `at`, also with no GPU."""
    expression: Any = ast.parse(code, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, at).parent = at  # type: ignore[attr-defined]
    name = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)][-1]
    if name not in _always_read(_statement_of(at)):
        # A model must not depend on the script that happens to run it.
        is_global = isinstance(flow.home_of(name, at), ast.Module)
        is_in_a_model = isinstance(scope.locals.get("self"), nn.Module)
        if not flow.is_bound(name, at) or (is_global and is_in_a_model):
            return False
    if isinstance(expression, ast.Name):
        return not _is_for_a_gpu_alone(name, at)
    return not _Sources(scope).of(expression.value)


def _statement_of(node: ast.AST) -> Any:
    return next(parent for parent in ancestors(node) if isinstance(parent, ast.stmt))


def _always_read(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    if not isinstance(node, ast.IfExp | ast.BoolOp):
        for child in ast.iter_child_nodes(node):
            yield from () if isinstance(child, ast.stmt) else _always_read(child)


def _is_for_a_gpu_alone(name: str, at: ast.AST) -> bool:
    """Whether the name is like `gpu = torch.device("cuda")`, and is only used under a condition."""
    values = [ast.unparse(node.parent) for node in flow.reaching(name, at)]
    is_fixed = all(re.search(r"cuda|npu|\(\d\)", v) and " if " not in v for v in values)
    uses = (n for n in flow.mentions(flow.file_of(at), name) if not flow.is_binding(n))
    ours = set(ancestors(at))
    branches = ({p for p in ancestors(n) if isinstance(p, ast.If | ast.IfExp)} for n in uses)
    return is_fixed and not any(conditions <= ours for conditions in branches)


def _accepted_at(node: Any) -> Other:
    """Returns what the unedited line would accept at that node, beside a tensor."""
    match node.parent:
        case ast.Attribute() | ast.BinOp(op=ast.MatMult()) | ast.List() | ast.Tuple():
            return Other.NOTHING
        case ast.BinOp() | ast.AugAssign() | ast.UnaryOp() | ast.Compare():
            return Other.ANY
        case ast.Call(function, arguments) if node in arguments:
            needed = 2 if _TAKES_TWO.search(ast.unparse(function)) else 1
            return Other.ANY if node in arguments[:needed] else Other.ANY | Other.NONE
    return Other.ANY | Other.NONE


class _Sources:
    """Follows a value back through assignments, defaults, callers and returns."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._seen, self._depth = scope, dict[ast.AST, Other](), 0

    def of(self, node: Any) -> Other:
        if node not in self._seen and self._depth < _DEEPEST:
            self._seen[node], self._depth = Other.NOTHING, self._depth + 1
            self._seen[node] = (found := self._of(node)) and found & ~_ruled_out(node)
            self._depth -= 1
        return self._seen.get(node, Other.NOTHING)

    def _of_all(self, nodes: Iterable[Any]) -> Other:
        found = Other.NOTHING
        for node in nodes:
            found |= self.of(node)
        return found

    def _of(self, node: Any) -> Other:
        match node:
            case ast.Constant(None):
                return Other.NONE
            case ast.IfExp(_, body, orelse):
                return self._of_all((body, orelse))
            case ast.BoolOp(_, values):
                return self._of_all(values[:-1]) & Other.ANY | self.of(values[-1])
            case ast.UnaryOp(_, value) | ast.NamedExpr(_, value):
                return self.of(value)
            case ast.BinOp(left, _, right):
                return self.of(left) & Other.ANY and self.of(right) & Other.ANY
            case ast.Name(name):
                return self._of_all(v for b in flow.reaching(name, node) for v in _values_of(b))
            case ast.Attribute(ast.Name("self")):
                return self._of_all(_stored_in(node))
            case ast.Attribute():
                return self._as_it_is(node) | self._of_all(_stored_in(node))
            case ast.Subscript(container, key):
                return self._as_it_is(node) | self._of_all(_items_of(container, key, set()))
            case ast.Call():
                return self._of_a_call(node)
        return Other.ANY if isinstance(node, _LITERALS) else Other.NOTHING

    def _as_it_is(self, node: ast.expr) -> Other:
        value = self._scope.value(node)
        is_plain = isinstance(value, int | float | list | numpy.ndarray)
        is_function = inspect.isfunction(value) or inspect.isbuiltin(value)
        return Other.ANY if is_plain or is_function else Other.NOTHING

    def _of_a_call(self, node: ast.Call) -> Other:
        called = ast.unparse(node.func)
        name = called.rpartition(".")[2]
        if _NOT_TENSORS.fullmatch(called):
            return Other.ANY
        if name in ("get", "pop", "getattr"):
            defaults = node.args[2 if name == "getattr" else 1 :]
            return Other.NONE if name == "get" and not defaults else self._of_all(defaults)
        known = flow.mentions(flow.file_of(node), name) if called in (name, f"self.{name}") else ()
        functions = [function for function in known if isinstance(function, ast.FunctionDef)]
        returns = [r for f in functions for r in ast.walk(f) if isinstance(r, ast.Return)]
        return self._of_all(r.value or ast.Constant(None) for r in returns)


def _stored_in(attribute: ast.Attribute) -> Iterator[ast.AST]:
    """What the file gives any attribute of that name, also in the body of a class."""
    file, name = flow.file_of(attribute), attribute.attr
    fields = (n for n in flow.mentions(file, name) if isinstance(flow.scope_of(n), ast.ClassDef))
    for store in filter(flow.is_binding, (*flow.mentions(file, f".{name}"), *fields)):
        yield from _values_of(store)


def _items_of(container: Any, key: ast.expr | None, seen: set[ast.AST]) -> Iterator[ast.AST]:
    """Yields the items that the file spells out for a container. With no `key`, a loop's items."""
    if container in seen or len(seen) > _DEEPEST:
        return
    seen.add(container)
    sources: Iterable[ast.AST] = ()
    match container, key:
        case _, ast.Slice():
            pass
        case ast.List(items) | ast.Tuple(items), ast.Constant(int(index)):
            yield from items[index:][:1]
        case ast.List(items) | ast.Tuple(items), _:
            yield from items
        case ast.Dict(keys, items), ast.Constant(name):
            pairs = zip(keys, items, strict=True)
            yield from (item for key, item in pairs if getattr(key, "value", key) == name)
        case ast.Dict(_, items), ast.expr():
            yield from items
        case ast.IfExp(_, body, orelse), _:
            sources = body, orelse
        case ast.Attribute(), _:
            sources = _stored_in(container)
        case ast.Name(name), _:
            sources = (v for b in flow.reaching(name, container) for v in _values_of(b, seen))
    for source in sources:
        yield from _items_of(source, key, seen)


def _values_of(binding: Any, seen: Iterable[ast.AST] = ()) -> Iterator[ast.AST]:
    match getattr(binding, "parent", None):
        case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
            yield from filter(None, [value])
        case ast.For(iter=container) | ast.comprehension(iter=container):
            yield from _items_of(container, None, set(seen))
        case ast.Tuple(targets, parent=ast.Assign(value=ast.Tuple(items))):  # type: ignore[misc]
            yield from items[targets.index(binding) :][:1]
        case ast.arguments():
            yield from _passed_for(binding)


def _passed_for(parameter: Any) -> Iterator[ast.AST]:
    """Yields a parameter's default, what its annotation allows, and what the file's calls pass."""
    signature, function = parameter.parent, parameter.parent.parent
    ordered = [*signature.posonlyargs, *signature.args]
    defaults = dict(zip(ordered[::-1], signature.defaults[::-1], strict=False))
    defaults |= dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
    yield from filter(None, [defaults.get(parameter)])
    hint = ast.unparse(parameter.annotation) if parameter.annotation else ""
    if re.search(r"Optional|None", hint):
        yield ast.Constant(None)
    if re.search(r"\b(float|int|ndarray)\b", hint):
        yield ast.Constant(0)
    is_method = isinstance(function.parent, ast.ClassDef)
    name = getattr(function, "name", "")
    name = function.parent.name if is_method and name == "__init__" else name
    file = flow.file_of(function)
    as_a_method = flow.mentions(file, f".{name}") if is_method else ()
    for callee in (*flow.mentions(file, name), *as_a_method):
        if isinstance(call := callee.parent, ast.Call) and call.func is callee:
            given = dict(zip(ordered[is_method:], call.args, strict=False))
            yield from filter(None, [given.get(parameter)])
            yield from (k.value for k in call.keywords if k.arg == parameter.arg)


def _ruled_out(node: Any) -> Other:
    """Returns what the conditions around a node exclude, also an earlier `if x is None: return`."""
    if not isinstance(node, ast.Name | ast.Attribute):
        return Other.NOTHING
    text, found, child = ast.unparse(node), Other.NOTHING, node
    for parent in ancestors(node):
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            is_body = child is parent.body or (isinstance(parent, ast.If) and child in parent.body)
            found |= _shown_by(parent.test, is_body, text)
        for earlier in _before(child, getattr(parent, "body", None)):
            if isinstance(earlier, ast.If) and _ends_otherwise(earlier.body[-1], text):
                found |= _shown_by(earlier.test, False, text)
        child = parent
    return found


def _before(node: ast.AST, block: object) -> list[ast.stmt]:
    return block[: block.index(node)] if isinstance(block, list) and node in block else []


def _ends_otherwise(last: ast.stmt, text: str) -> bool:
    is_assigned = isinstance(last, ast.Assign) and ast.unparse(last.targets[0]) == text
    return is_assigned or isinstance(last, ast.Return | ast.Raise | ast.Continue)


def _shown_by(test: ast.expr, is_true: bool, text: str) -> Other:
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            return _shown_by(inner, not is_true, text)
        case ast.BoolOp(operator, parts) if isinstance(operator, ast.And) == is_true:
            return max((_shown_by(part, is_true, text) for part in parts), key=lambda o: o.value)
    words = ast.unparse(test)
    if is_true and words in (f"torch.is_tensor({text})", f"isinstance({text}, torch.Tensor)"):
        return Other.NONE | Other.ANY
    is_not_none = words == (f"{text} is not None" if is_true else f"{text} is None")
    return Other.NONE if is_not_none else Other.NOTHING
