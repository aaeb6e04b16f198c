"""Builds parts of the command lines by which we start a script."""

import os
import sys
from pathlib import Path


def path_with_our_programs() -> str:
    """PATH, with this environment's programs last, in case it is not activated."""
    return os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])


def torchrun_flags(ranks: int | str) -> list[str]:
    return ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
