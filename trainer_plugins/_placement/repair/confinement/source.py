"""Finds a function's syntax tree, provided that its file still holds the code that runs."""

import ast
import functools
import warnings
from types import CodeType
from typing import Any

from trainer_plugins._core.syntax import codes_in, tree_of

from . import Unconfined

Definition = ast.FunctionDef | ast.Lambda


def definition_of(code: CodeType) -> Definition:
    nodes, compiled = _compiled(tree_of(code.co_filename))
    start = code.co_name, code.co_firstlineno
    found = [node for node in nodes if _start(node) == start]
    twins = (each for each in compiled if (each.co_name, each.co_firstlineno) == start)
    if len(found) != 1 or _outline(code) not in map(_outline, twins):
        raise Unconfined(f"the source of {code.co_name} is missing, or has changed")
    return found[0]


@functools.lru_cache(maxsize=16)
def _compiled(tree: Any) -> tuple[list[Definition], list[CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has shown them once already.
            module = compile(tree or "", "", "exec", dont_inherit=True)
    except SyntaxError:  # A notebook's cell may have an `await` outside any function.
        return [], []
    nodes = ast.walk(tree) if tree else ()
    return [node for node in nodes if isinstance(node, Definition)], [*codes_in(module)]


def _start(node: Definition) -> tuple[str, int]:
    lines = [part.lineno for part in (node, *getattr(node, "decorator_list", ()))]
    return getattr(node, "name", "<lambda>"), min(lines)


def _outline(code: CodeType) -> list[object]:
    """Returns a function's names and constants, which unlike its bytecode a notebook keeps."""
    return [
        (part.co_names, part.co_varnames, [c for c in part.co_consts if type(c) is not CodeType])
        for part in codes_in(code)
    ]
