"""Starts a process that outlives the command, even after SIGKILL, to end its job and clean up."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..folder import RunFolder
from ..sandbox.downloads import keep_downloads

_LONGEST_PARENT = 32  # characters: a job's Unix sockets lie below it, and their paths end at 104


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder for the runs of one command. It takes all that they write."""
    parent = os.environ.get("TMPDIR", "")
    if not 0 < len(parent) <= _LONGEST_PARENT or not os.access(parent, os.W_OK):
        # Unlike /tmp, /var/tmp is always on a disk.
        parent = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    directory = Path(tempfile.mkdtemp(prefix="trainer-plugins-", dir=parent)).resolve()
    command = [sys.executable, "-m", __spec__.name, str(directory)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ):
        yield directory


def _remove(directory: Path) -> None:
    for parent, folders, _ in os.walk(directory):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                os.chmod(path, 0o700)  # an overlay's work folder has no permissions at all
    shutil.rmtree(directory)


if __name__ == "__main__":
    sys.stdin.read()  # ends when the command closes the pipe, or dies
    for folder in map(RunFolder, Path(sys.argv[1]).iterdir()):
        folder.end_processes()
        keep_downloads(folder)
    _remove(Path(sys.argv[1]))
