"""How much of a job has run."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from .processes import load, save


@dataclasses.dataclass
class Coverage:
    """One process's part, or the whole job's."""

    steps: int = 0
    planned_steps: int = 0  # 0 if the script does not say
    ranks: int = 1
    used_device: bool = False
    shrunk: bool = False
    evaluated: bool = False
    resumed: bool = False
    cut: bool = False  # a loop ended early, and the script went on
    stopped: bool = False  # an endless loop was ended, and the script with it


class CoverageLog:
    """Stores this process's coverage at each change, since it may be killed."""

    def __init__(self, directory: Path) -> None:
        self._directory, self.now = directory, Coverage()

    def update(self, **changes: Any) -> None:
        self.now = dataclasses.replace(self.now, **changes)
        save(self._directory / f"coverage.{os.getpid()}", self.now)


def stored_coverage(directory: Path) -> Coverage:
    parts = [Coverage(), *map(load, directory.glob("coverage.*"))]
    return Coverage(*map(max, zip(*map(dataclasses.astuple, parts), strict=True)))
