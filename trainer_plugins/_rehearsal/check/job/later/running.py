"""Holds the loops that a thread is running."""

import threading
from typing import TYPE_CHECKING

from .prediction import Position

if TYPE_CHECKING:
    from .loop import Loop


class RunningLoops(threading.local):
    """Each thread has its own. The hooks in the user's code do nothing unless it `listens`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.loops: list[Loop] = []  # outermost first
        self.nest: list[Loop] = []  # those of them that train
        self.listens = False
        self.progress = 0  # its calls of a trained module, backward passes, steps and loader reads
        self.counted_by_the_items: set[object] | None = None  # while a loop reads on

    @property
    def position(self) -> Position:
        return {loop.site: loop.iteration for loop in self.nest}
