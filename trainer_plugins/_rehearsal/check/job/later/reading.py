"""Tells how far a user's loop reads, and whether its code is ready for the end of a loader."""

import ast
import inspect
import itertools
import math
import sys
import traceback
from collections.abc import Iterable, Mapping, Sized
from types import FrameType
from typing import Any

from trainer_plugins._core.frames import PLUMBING, frames, package_of
from trainer_plugins._core.syntax import called, nodes_around, nodes_starting_on

TRAINERS = ("transformers", "trl")
_PASSING_ON = ("enumerate", "tqdm", "iter", "track", "zip", "islice", "reversed")
_SETTING = ast.stmt | ast.withitem
_PURE = ("len", "int", "min", "max", "range")


def is_in_a_trainer(stack: Iterable[tuple[FrameType, int]] | None = None) -> bool:
    """Whether a trainer's `train()` is on a traceback, or else on the caller's own stack."""
    stack = traceback.walk_stack(sys._getframe()) if stack is None else stack
    files = (frame.f_code.co_filename for frame, _ in stack if frame.f_code.co_name == "train")
    return any(package_of(file) in TRAINERS for file in files)


def is_in_a_model(stack: Iterable[FrameType]) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith("torch.nn.") for frame in stack)


def has_exit(nodes: Iterable[ast.AST]) -> bool:
    return any(
        isinstance(node, ast.Break | ast.Return) or called(getattr(node, "value", node)) == "exit"
        for node in nodes
    )


def sequence_in(iterable: object) -> Sized | None:
    """Returns the list, tuple or `range` that a `for` reads, also through one of tqdm's bars."""
    bar = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    source = vars(iterable).get("iterable") if bar and isinstance(iterable, bar) else iterable
    if type(source) is range:
        return source[: sys.maxsize]  # A longer one has no `len()`.
    return source if type(source) is list or type(source) is tuple else None


def iterators_before(file: str, line: int) -> dict[str, str]:
    """The source of each iterator that is made just for the `for` there, by the name that it gets.

    That is `pairs = zip(a, b)` in the loop's own block, with no other use before the loop.
    """
    iterators: dict[str, str] = {}
    for loop in (node for node in nodes_starting_on(file, line) if isinstance(node, ast.For)):
        block = (x for x in ast.iter_child_nodes(vars(loop)["parent"]) if isinstance(x, _SETTING))
        for statement in itertools.takewhile(lambda x: x is not loop, block):  # noqa: B023
            for used in (node.id for node in ast.walk(statement) if isinstance(node, ast.Name)):
                iterators.pop(used, None)
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.withitem(value, ast.Name(name)):
                    if called(value) in _PASSING_ON:
                        iterators[name] = ast.unparse(value)
    return iterators


def length_in(source: str, names: dict[str, Any], iterators: Mapping[str, str] = {}) -> float:
    """Returns the length of what a `for` reads, or infinity if computing it may have an effect."""
    if source in iterators and (length := length_in(iterators[source], names)) < math.inf:
        return length
    node = ast.parse(source := f"({source})", mode="eval").body
    if isinstance(node, ast.Call) and node.args and ast.Starred not in map(type, node.args):
        name, arguments = called(node), [*map(ast.unparse, node.args)]
        if name == "trange":
            return length_in(f"range({', '.join(arguments)})", names)
        if name in _PASSING_ON:
            limit = [f"range({', '.join(arguments[1:])})"] if name == "islice" else []
            parts = arguments if name == "zip" else [arguments[0], *limit]
            return min(length_in(part, names, iterators) for part in parts)
    if any(called(part) not in (None, *_PURE) for part in ast.walk(node)):
        return math.inf
    try:
        return len(eval(source, names))
    except Exception:  # A stream has no length, and a name may have been set anew since.
        return math.inf


def is_ready_for_the_end() -> bool | None:
    """Whether the reader of a batch is ready for StopIteration. None if it is a trainer."""
    for frame in frames():
        package = package_of(frame.f_code.co_filename)
        if package is None:
            if _calls_a_bare_next(frame):
                return False
            if not _ends_with_its_loader(frame):
                return True
        elif package in TRAINERS:
            return None
        elif package not in (*PLUMBING, "tqdm", "rich"):
            # A library's function may pass the end on to its caller, but a generator cannot.
            return not (frame.f_code.co_flags & inspect.CO_GENERATOR and _calls_a_bare_next(frame))
    return None


def _ends_with_its_loader(frame: FrameType) -> bool:
    """Whether it is a generator that passes the end on to its reader, and starts no new epoch."""
    if not frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    loops = [node for node in nodes_around(frame) if isinstance(node, ast.For | ast.While)]
    return len(loops) < 2 and not any(isinstance(loop, ast.While) for loop in loops)


def _calls_a_bare_next(frame: FrameType) -> bool:
    """Whether its line has a `next()` with no default, and no handler for StopIteration."""
    around = nodes_around(frame)
    caught = [h.type for node in around if isinstance(node, ast.Try) for h in node.handlers]
    if any(kind is None or "StopIteration" in ast.unparse(kind) for kind in caught):
        return False
    return any(called(node) in ("next", "__next__") and len(node.args) < 2 for node in around)
