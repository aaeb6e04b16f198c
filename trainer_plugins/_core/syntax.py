"""Reads the syntax trees of the user's files. Each node has its `parent`.

The plugin proves code safe and writes its edits from these trees, and `check` reads loops in them.
"""

import ast
import collections
import functools
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import executing

from .rewritten import frame_as_written


def tree_of(file: str) -> ast.AST | None:
    """Returns None if the file is missing or is no valid Python, as while it is being edited."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has shown them when it compiled the file.
        return executing.Source.for_filename(file).tree


def node_running_in(frame: FrameType) -> ast.AST | None:
    """Returns None if the frame's source is gone or has changed."""
    return executing.Source.executing(frame_as_written(frame)).node


def nodes_around(frame: FrameType, line: int | None = None) -> list[Any]:
    """Returns every node that spans that line of the frame's file, or else its current one."""
    tree = tree_of(frame.f_code.co_filename)
    placed: Any = (node for node in ast.walk(tree) if hasattr(node, "lineno")) if tree else ()
    return [node for node in placed if (line or frame.f_lineno) in lines_of(node)]


def nodes_starting_on(file: str, line: int) -> list[Any]:
    return _by_first_line(tree).get(line, []) if (tree := tree_of(file)) else []


@functools.lru_cache(maxsize=32)
def _by_first_line(tree: ast.AST) -> dict[int, list[Any]]:
    nodes = collections.defaultdict(list)
    for node in ast.walk(tree):
        nodes[getattr(node, "lineno", 0)].append(node)
    return nodes


def lines_of(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def ancestors(node: object) -> Iterator[Any]:
    while (node := getattr(node, "parent", None)) is not None:
        yield node


def called(node: ast.AST | None) -> str | None:
    """Returns "tqdm" for the node `tqdm.auto.tqdm(x)`, and None for a node that is no call."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
