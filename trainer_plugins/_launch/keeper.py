"""A process that outlives the command, even after SIGKILL, to end its job and clean up."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from .containment.overlay import remove_leftovers

MARK = "TRAINER_PLUGINS_RUN"  # in the environment of each process of a job: its folder


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder, through which a job's processes talk to the command."""
    directory = Path(tempfile.mkdtemp(prefix="trainer-plugins-")).resolve()
    command = [sys.executable, "-m", __spec__.name, str(directory)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes):  # type: ignore[call-overload]
        yield directory


def end_processes(directory: Path) -> None:
    """Kill what carries the mark, with its children, whatever session it has moved to."""
    while found := list(_marked(directory)):
        for process in found:
            with contextlib.suppress(psutil.Error):  # it has ended already
                process.kill()


def _marked(directory: Path) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
            is_marked = Path(process.environ().get(MARK, "")).is_relative_to(directory)
            if is_marked and process.status() != psutil.STATUS_ZOMBIE:
                yield from (process, *process.children(recursive=True))


if __name__ == "__main__":
    sys.stdin.read()  # ends when the command closes the pipe, or dies
    folder = Path(sys.argv[1])
    end_processes(folder)
    for run in folder.iterdir():
        remove_leftovers(run)
    shutil.rmtree(folder, ignore_errors=True)
