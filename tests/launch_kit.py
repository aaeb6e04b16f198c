"""Jobs under each guard that this machine has, and servers on loopback for them to talk to."""

import contextlib
import functools
import http.server
import json
import os
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest

import kit

# What each kind of machine forbids, and the guard that a job then gets.
MACHINES = {
    "this one": ("", "view"),
    "unprivileged": ("mount", "view"),
    "docker": ("unshare", "fence"),
    "unsupervised": ("unshare seccomp", "fence"),
    "unguarded": ("unshare landlock seccomp", "none"),
}
VIEWS, SUPERVISED = list(MACHINES)[:2], list(MACHINES)[:3]
ON_THE_DEVICE = "import torch\ntorch.ones(1).cuda() * 2\n"


def _check(machine, folder, *arguments, **environment):
    with tempfile.TemporaryDirectory() as outside:
        command = "-m", "trainer_plugins", "check", "--json", f"{outside}/report", *arguments
        restricted = kit.TESTS / "launch/machine.py", MACHINES[machine][0]
        done = kit.python(*restricted, *command, cwd=folder, **environment)
        assert os.listdir(outside), done.stderr
        done.report = json.loads(Path(outside, "report").read_text())
    return done


@functools.cache
def _guard_on(machine):
    with tempfile.TemporaryDirectory() as folder:
        return _check(machine, folder, "python", "-c", "").report["coverage"]["guard"]


def check_on(machine, folder, source, *options, name="job.py", **environment):
    """The finished `check` of a job with that source, with its `report`."""
    if sys.platform != "linux" or _guard_on(machine) != MACHINES[machine][1]:
        pytest.skip(f"this kernel lacks the guard of the machine {machine!r}")
    (folder / name).write_text(textwrap.dedent(source))
    return _check(machine, folder, *options, name, **environment)


def tree(folder):
    """Each entry's content, mode and time, leaving the job's own file aside."""
    paths = (path for path in folder.rglob("*") if path.stem != "job")
    return {
        str(p.relative_to(folder)): (p.is_file() and p.read_bytes(), p.lstat()[0], p.lstat()[8])
        for p in paths
    }


@contextlib.contextmanager
def server(answer=lambda method, path: (b"hello", {}), tls=None):
    """Yields its URL, and the list of the methods that it has received."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def serve(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            received.append(self.command)
            body, headers = answer(self.command, self.path)
            self.send_response(headers.pop("Status", 404 if body is None else 200))
            for name, value in {"Content-Length": len(body or b""), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body or b"")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{listener.server_port}", received
        finally:
            listener.shutdown()
