"""Has the kernel deny every write outside some folders: Landlock on Linux, Seatbelt on macOS."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

_SEATBELT = """
    (version 1) (allow default) (deny file-write*)
    (allow file-write* (subpath (param "WORKSPACE")) (subpath "/dev"))
"""


def raise_around(workspace: Path) -> list[str]:
    """Returns the words that must go before the job's command. Raises OSError if there is none."""
    if sys.platform != "darwin":
        landlock_this_thread(workspace)
        return []
    launcher = ["/usr/bin/sandbox-exec", "-D", f"WORKSPACE={workspace}", "-p", _SEATBELT]
    trial = subprocess.run([*launcher, "/usr/bin/true"], capture_output=True, text=True)
    if trial.returncode:
        raise OSError(trial.stderr)
    return launcher


def landlock_this_thread(*writable: Path) -> None:
    """It holds for what the thread starts, too, and for good."""
    if sys.platform != "linux":
        raise OSError("only Linux has Landlock")
    from landlock import FSAccess, Ruleset, landlock_abi_version

    ctypes.set_errno(0)  # the library reads it after calls that succeed, too
    if landlock_abi_version() < 2:
        raise OSError("before Linux 5.19, Landlock denies every move between two folders")
    reads = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV
    rules = Ruleset(FSAccess.all() & ~reads)
    rules.allow(*writable, *filter(os.path.isdir, ["/dev/shm"]))
    streams = filter(os.path.isfile, ("/dev/stdout", "/dev/stderr"))  # if they go to a file
    rules.allow("/dev", "/proc", *streams, rules=FSAccess.all_file() & ~reads)
    rules.apply()
