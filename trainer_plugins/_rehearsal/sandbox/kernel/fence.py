"""Has the kernel deny every write outside some folders: Landlock on Linux, Seatbelt on macOS."""

import contextlib
import os
import struct
import subprocess
import sys
from pathlib import Path

from .libc import NO_NEW_PRIVILEGES, call

# Landlock's system calls, flags and rights, as landlock(7) has them.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_THE_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDERS = sum(1 << bit for bit in range(4, 14))  # to remove, make or move any entry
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
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_THE_VERSION)
    if version < 2:
        raise OSError("before Linux 5.19, Landlock denies every move between two folders")
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_all = on_files | _CHANGE_FOLDERS
    rights = dict.fromkeys([*map(str, writable), *filter(os.path.isdir, ["/dev/shm"])], on_all)
    streams = filter(os.path.isfile, ("/dev/stdout", "/dev/stderr"))  # if they go to a file
    rights |= dict.fromkeys(["/dev", "/proc", *streams], on_files)
    with contextlib.ExitStack() as stack:
        ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", on_all), 8, 0)
        stack.callback(os.close, ruleset)
        for path, allowed in rights.items():
            stack.callback(os.close, descriptor := os.open(path, os.O_PATH))
            rule = struct.pack("=Qi", allowed, descriptor)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        call("syscall", _RESTRICT_SELF, ruleset, 0)
