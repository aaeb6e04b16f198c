"""Reaches every Python process that any launcher starts, through PYTHONPATH."""

import os
import pickle
import subprocess
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_plugins._core.patching import Patches

_JOBS = "TRAINER_PLUGINS_JOBS"
_SITE = str(Path(__file__).with_name("site"))


def pass_on(patches: Patches, job: Callable[[], None]) -> None:
    """Have each process that starts from now on call `job` first. It is pickled to get there."""
    patches.set_environment(_JOBS, f"{os.environ.get(_JOBS, '')} {pickle.dumps(job).hex()}")
    paths = filter(None, [_SITE, os.environ.get("PYTHONPATH")])
    patches.set_environment("PYTHONPATH", os.pathsep.join(paths))
    patches.set_environment("TRAINER_PLUGINS_SITE", _SITE)  # for trainer_plugins.pth


def stop_passing_on() -> None:
    """Keep the newest job from this process's own children."""
    os.environ[_JOBS] = os.environ[_JOBS].rpartition(" ")[0]


def keep_in_any_environment(patches: Patches) -> None:
    """Reach a child too that the script starts with an environment of its own making."""
    ours = {name: os.environ[name] for name in os.environ if name.startswith("TRAINER_PLUGINS_")}

    def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if kwargs.get("env") is not None:
            kwargs["env"] = {"PYTHONPATH": _SITE, **ours, **kwargs["env"]}
        original(*args, **kwargs)

    patches.wrap(subprocess.Popen, "__init__", start)


def join() -> None:
    try:
        for job in os.environ.get(_JOBS, "").split():
            pickle.loads(bytes.fromhex(job))()
    except Exception:  # Python would print one line, and run the script without us
        traceback.print_exc()
        os._exit(1)
