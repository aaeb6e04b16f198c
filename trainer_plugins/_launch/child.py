"""Runs a pickled callable as a script: TRL's script, a notebook, or a rank of `align`."""

import sys
from collections.abc import Callable
from pathlib import Path

from .processes import load, save


def command_for(job: Callable[[], None], directory: Path) -> list[str]:
    save(directory / "job", job)
    return [sys.executable, "-m", __spec__.name, str(directory / "job")]


if __name__ == "__main__":
    load(Path(sys.argv[1]))()
