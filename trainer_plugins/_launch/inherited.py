"""Reaches every Python process that any launcher starts, through PYTHONPATH."""

import os
import pickle
import traceback
from collections.abc import Callable
from pathlib import Path

from .._base.patching import Patches

_VARIABLE = "TRAINER_PLUGINS_JOB"
_SITE = str(Path(__file__).with_name("site"))


def bequeath(patches: Patches, job: Callable[[], None]) -> None:
    """Have each process that starts from now on call `job` first. It is pickled to get there."""
    patches.set_environment(_VARIABLE, pickle.dumps(job).hex())
    paths = filter(None, [_SITE, os.environ.get("PYTHONPATH")])
    patches.set_environment("PYTHONPATH", os.pathsep.join(paths))


def disinherit() -> None:
    """Leave this process's own children alone."""
    del os.environ[_VARIABLE]


def join() -> None:
    if job := os.environ.get(_VARIABLE):
        try:
            pickle.loads(bytes.fromhex(job))()
        except Exception:  # Python would print one line, and run the script without us
            traceback.print_exc()
            os._exit(1)
