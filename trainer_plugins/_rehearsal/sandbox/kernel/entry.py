"""Runs as the first process of a job: it raises a guard, then becomes the job's command."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

from ...folder import RunFolder
from ..permissions import Guard
from . import fence, seccomp, view

READY = "ready"


def main(guard: Guard | None, folder: RunFolder, channel: socket.socket) -> None:
    launcher: list[str] = []
    try:
        if guard is Guard.VIEW:
            view.enter(folder)
        elif guard is Guard.FENCE:
            launcher = fence.raise_around(folder.path.parent)
    except OSError as error:
        channel.sendall(repr(error).encode())
        return
    listeners = seccomp.install(on_writes=guard is not Guard.VIEW) if guard else []
    if listeners:
        socket.send_fds(channel, [READY.encode()], listeners)
    else:
        channel.sendall(READY.encode())
    with channel, channel.makefile("rb") as stream:
        if not (plan := stream.read()):  # the command has given up
            return
    command, environment = json.loads(plan)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe((launcher or command)[0], [*launcher, *command], environment)
    except OSError as error:
        sys.exit(f"trainer-plugins: {command[0]}: {error.strerror}")


if __name__ == "__main__":
    name, path, descriptor = sys.argv[1:]
    channel = socket.socket(fileno=int(descriptor))
    main(Guard[name] if name else None, RunFolder(Path(path)), channel)
