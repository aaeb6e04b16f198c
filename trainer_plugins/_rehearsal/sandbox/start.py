"""Starts a command under the best guard that this machine has."""

import contextlib
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from trainer_plugins._core.patching import Patches
from trainer_plugins._run import inherited
from trainer_plugins._run.commands import path_with_our_programs

from ..failures import Cause, Failure, JobError
from ..folder import RunFolder
from ..programs import add_programs
from . import elsewhere
from .diversion import shell
from .diversion.unguarded import is_python
from .inside import Containment
from .kernel import entry, fence
from .kernel.supervisor import Supervisor
from .login import refresh_hub_login
from .permissions import Guard, Permissions

_logger = logging.getLogger("trainer_plugins")
_LONGEST_TMPDIR = 70  # characters, which leave room for multiprocessing's socket


class Starter(contextlib.ExitStack):
    """Starts the job's first process, trying each guard from the best down.

    On entry, `process` has raised its guard and waits. `run` then turns it into the job.
    """

    def __init__(self, folder: RunFolder, permissions: Permissions, output: int | None) -> None:
        super().__init__()
        self._folder, self._permissions, self._output = folder, permissions, output

    def __enter__(self) -> "Starter":
        refresh_hub_login()
        # The files that an earlier launch has left can be read only under its own guard.
        guards = [earlier] if (earlier := self._folder.get(Guard)) else list(Guard)
        for guard in [None] if self._permissions.everything else guards:
            obstacle, listeners = self._raise(guard)
            if obstacle == entry.READY:
                break
            self.process.wait()
            shutil.rmtree(self._folder.files)  # a half-built view would pass for the job's writes
            self._folder.files.mkdir()
            _logger.debug("this machine cannot give the guard %s: %s", guard, obstacle)
        else:
            raise JobError(Failure(Cause.ENVIRONMENT, f"the job could not be started: {obstacle}"))
        self._guard, self._is_supervised = guard, bool(listeners)
        for listener in listeners:
            self.enter_context(Supervisor(listener, self._folder, self._permissions))
        return self

    def _raise(self, guard: Guard | None) -> tuple[str, list[int]]:
        """A failed attempt may have changed its process, so each has its own."""
        self._channel, theirs = socket.socketpair()
        self.enter_context(self._channel)
        arguments = [guard.name if guard else "", str(self._folder.path), str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", entry.__name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        answer, listeners, _, _ = socket.recv_fds(self._channel, 4096, 1)
        return answer.decode(), listeners

    def run(self, patches: Patches, command: list[str]) -> None:
        """The job gets this process's environment as it is now."""
        containment = Containment(self._folder, self._permissions, self._guard, self.process.pid)
        _prepare(patches, containment, is_supervised=self._is_supervised)
        if self._guard is Guard.NONE and not is_python(command[0]):
            message = (
                f"{command[0]} is not run, since this machine has neither user namespaces nor "
                "Landlock to guard your files. Check the Python script, or use --allow-writes"
            )
            raise JobError(Failure(Cause.DEPARTURE, message))
        self._channel.sendall(json.dumps([command, dict(os.environ)]).encode())
        self._channel.close()


def contain_this_process(patches: Patches, folder: RunFolder, *, also_writable: Path) -> None:
    """For a notebook's kernel. It has threads already, and so cannot enter a view."""
    refresh_hub_login()
    try:
        fence.landlock_this_thread(folder.path.parent, also_writable)
        containment = Containment(folder, Permissions(), Guard.FENCE)
    except OSError as obstacle:
        _logger.debug("this machine cannot give the guard %s: %s", Guard.FENCE, obstacle)
        containment = Containment(folder, Permissions(), Guard.NONE)
    _prepare(patches, containment, is_supervised=False)
    patches.set_environment("PATH", f"{folder.programs}{os.pathsep}{os.environ['PATH']}")
    containment.install(patches)


def _prepare(patches: Patches, containment: Containment, *, is_supervised: bool) -> None:
    """Set the environment and the programs that the processes of a contained job need."""
    folder, guard = containment.folder, containment.guard
    inherited.pass_on(patches, containment)
    if guard is None:
        return
    folder.post(guard)
    folder.post(containment.permissions)
    if guard is not Guard.VIEW:
        add_programs(folder, shell.PROGRAMS, shell.__name__)
        # Python sees the real folder through this one, and other programs may write here.
        scratch = f"{folder.files}{os.path.realpath(os.environ.get('TMPDIR') or '/tmp')}"
        scratch = scratch if len(scratch) <= _LONGEST_TMPDIR else f"{folder.files}/tmp"
        os.makedirs(scratch, exist_ok=True)
        patches.set_environment("TMPDIR", scratch)
        patches.set_environment("PYTHONDONTWRITEBYTECODE", "1")
        patches.set_environment("GIT_OPTIONAL_LOCKS", "0")  # or `git status` writes its index
    path = path_with_our_programs().replace(str(folder.programs), os.devnull)
    names = elsewhere.names_to_stand_in_for(path, is_supervised=is_supervised)
    add_programs(folder, names - {*os.listdir(folder.programs)}, elsewhere.__name__)
