"""Manages the temporary folder through which a run's processes and the command talk."""

import contextlib
import hashlib
import os
import pickle
import socket
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from trainer_plugins._core.files import replacing
from trainer_plugins._core.ranks import MARK

from .failures import Cause, Failure, JobError

Message = TypeVar("Message")
_LAST_LINES = 20


class RunFolder:
    """Holds one launch's messages, and the files that its job has changed.

    A message is any object that pickles. Its type and its key name its file, and each is written
    atomically, so no process needs a lock.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._messages = path, path / "messages"
        self.files = path / "files"  # what the job has written, each under its absolute path
        self.view = path / "root"  # where overlay mounts show those among the real files
        self.deleted = path / "deleted"  # with no view: a mark for each file that the job deleted
        self.programs = path / "bin"  # first on the job's PATH
        self.output = path / "output"  # what the job has printed, if that is not shown

    @classmethod
    def create(cls, workspace: Path) -> "RunFolder":
        folder = cls(workspace / str(len(os.listdir(workspace))))  # short: sockets go below it
        for part in (folder._messages, folder.files, folder.programs):
            part.mkdir(parents=True)
        return folder

    def copy(self) -> "RunFolder":
        """A new folder with the job's changes so far. The job must be paused, or have ended."""
        other = RunFolder.create(self.path.parent)
        # A loader's workers go on making and removing shared memory in /dev.
        changes = [entry for entry in self.files.iterdir() if entry.name != "dev"]
        deleted = [self.deleted] if self.deleted.exists() else []
        for sources, target in ((changes, other.files), (deleted, other.path)):
            if sources:  # shutil would fill the holes of a large file, and drop an overlay's marks.
                command = ["cp", "-a", *map(str, sources), str(target)]
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    message = f"the job's files could not be copied: {done.stderr.strip()[:300]}"
                    raise JobError(Failure(Cause.ENVIRONMENT, message))
        return other

    def last_lines(self) -> str:
        if not self.output.exists():
            return ""
        with self.output.open("rb") as file:
            file.seek(max(self.output.stat().st_size - 2**16, 0))
            lines = file.read().decode(errors="replace").split("\n")
        shown = (line.rstrip().rpartition("\r")[2] for line in lines)  # a progress bar's last state
        return "\n".join([line for line in shown if line][-_LAST_LINES:])

    def stack(self, pid: int) -> Path:
        """Where faulthandler writes that process's stack."""
        return self.path / f"stack.{pid}"

    def _file(self, kind: type, key: object) -> Path:
        return self._messages / f"{kind.__name__}.{hashlib.sha256(ascii(key).encode()).hexdigest()}"

    def post(self, message: object, key: object = None) -> None:
        """Stores a message. It replaces an earlier one of its type and key."""
        with replacing(self._file(type(message), key)) as draft:
            draft.write_bytes(pickle.dumps(message))

    def post_once(self, message: object, key: object) -> None:
        """Stores a message, unless one of its type and key is there."""
        if not self._file(type(message), key).exists():
            self.post(message, key)

    def withdraw(self, kind: type, key: object) -> None:
        self._file(kind, key).unlink(missing_ok=True)

    def get(self, kind: type[Message], key: object = None) -> Message | None:
        return next(_loaded([self._file(kind, key)]), None)

    def read(self, kind: type[Message]) -> list[Message]:
        """All messages of a type, in no order."""
        return list(_loaded(self._messages.glob(f"{kind.__name__}.*")))

    def processes(self) -> Iterator[psutil.Process]:
        """Yields the processes with the run's mark in their environment, and their children."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):  # it has ended, or is another user's
                is_marked = process.environ().get(MARK) == str(self.path)
                if is_marked and process.status() != psutil.STATUS_ZOMBIE:
                    yield from (process, *process.children(recursive=True))

    def end_processes(self) -> None:
        while found := list(self.processes()):
            for process in found:
                with contextlib.suppress(psutil.Error):  # it has ended already
                    process.kill()

    def listens_at(self, address: str | tuple[str, int]) -> bool:
        """Whether one of the run's processes serves that Unix socket, or that host and port."""
        if not isinstance(address, str) and not is_this_machine(address[0]):
            return False
        for process in set(self.processes()):
            with contextlib.suppress(psutil.Error):  # it has ended
                for end in process.net_connections("unix" if isinstance(address, str) else "inet"):
                    if isinstance(address, str) and end.laddr == address.replace("\0", "@"):
                        return True
                    if not isinstance(address, str) and end.laddr and end.laddr[1] == address[1]:
                        return True
        return False


def is_this_machine(ip: str) -> bool:
    ip = ip.removeprefix("::ffff:")
    try:
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


def _loaded(paths: Iterable[Path]) -> Iterator[Any]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # it was never posted, or has been withdrawn
            yield pickle.loads(path.read_bytes())
