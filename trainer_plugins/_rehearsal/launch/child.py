"""Runs a pickled callable as a script: TRL's script, a notebook, or a rank of `align`."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

from ..folder import RunFolder


def command_for(job: Callable[[], None], folder: RunFolder) -> list[str]:
    folder.post(functools.partial(job))
    return [sys.executable, "-m", __spec__.name, str(folder.path)]


if __name__ == "__main__":
    (task,) = RunFolder(Path(sys.argv[1])).read(functools.partial)
    task()
