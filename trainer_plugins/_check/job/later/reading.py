"""How a user's code reads a loader: how far, and whether it is ready for the last batch."""

import ast
import dis
import math
from types import FrameType

import executing

from ...._base.frames import PLUMBING, frames, package_of
from .counters import counters_of
from .loop_source import Running, around, called

TRAINERS = ("transformers", "trl")


def reach_of(loops: list[Running], begun_in: list[ast.AST], count: int) -> float:
    """The batches that the loops read from one pass, of which `count` have been."""
    reach = 1.0 if loops else math.inf
    for loop in loops:
        is_older = loop.node not in begun_in or loop.reads_an_older_generator()
        if loop is not loops[0] and not is_older and count <= reach:
            break  # each lap of this loop may begin another pass
        per_lap, own = reach, loop.own_counter()
        reach *= loop.length()
        for name, now in counters_of(loop).items():
            is_own = own is not None and name == ast.unparse(own)
            if is_own or now > 0:
                left = loop.exit_at(name, now) - now - 1
                reach = min(reach, count + left * (per_lap if is_own else count / now))
    return reach


def is_iterating(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("FOR_ITER", "SEND")


def is_ready_for_the_end() -> bool | None:
    """Whether the reader of a batch is ready for StopIteration. None if it is a trainer."""
    for frame in frames():
        package = package_of(frame.f_code.co_filename)
        if package is None:
            return is_iterating(frame) or _handles_the_end(frame)
        if package not in (*PLUMBING, "tqdm", "rich"):
            return None if package in TRAINERS else True
    return None


def _handles_the_end(frame: FrameType) -> bool:
    """Whether the `next()` that a frame is at has a default, or a handler for StopIteration."""
    for node in around(frame):
        if isinstance(node, ast.Try) and any(
            handler.type is None or "StopIteration" in ast.unparse(handler.type)
            for handler in node.handlers
        ):
            return True
    call = executing.Source.executing(frame).node
    return isinstance(call, ast.Call) and (called(call) != "next" or len(call.args) > 1)
