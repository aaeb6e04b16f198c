"""A function's syntax tree, if its file still holds the code that runs."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType

from . import Unconfined

Definition = ast.FunctionDef | ast.Lambda


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def definition_of(code: CodeType) -> Definition:
    nodes, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    found = [node for node in nodes if _start(node) == (code.co_name, code.co_firstlineno)]
    twins = (
        c for c in compiled if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno)
    )
    if len(found) != 1 or _outline(code) not in map(_outline, twins):
        raise Unconfined(f"the source of {code.co_name} is missing, or has changed")
    return found[0]


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[list[Definition], list[CodeType]]:
    try:
        with warnings.catch_warnings():  # Python has given them once
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # it is being edited, or is no Python, as a notebook's magic
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], [*codes_in(module)]


def _start(node: Definition) -> tuple[str, int]:
    lines = [part.lineno for part in (node, *getattr(node, "decorator_list", ()))]
    return getattr(node, "name", "<lambda>"), min(lines)


def _outline(code: CodeType) -> list[object]:
    """Not the instructions, which depend on what else was compiled with it, as in a notebook."""
    return [
        (part.co_names, part.co_varnames, [c for c in part.co_consts if type(c) is not CodeType])
        for part in codes_in(code)
    ]
