"""Builds a recipe's environment on top of one that has torch already, which saves gigabytes."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .table import TORCHVISION

ROOT = Path(__file__).parents[2]
HOLLOW = ROOT / "tools/hollow/run"
_PACKAGES = "import sysconfig; print(sysconfig.get_path('purelib'))"
_TORCH = "from importlib import metadata; print(metadata.version('torch'))"


def _ask(python, question):
    return subprocess.check_output([*python, "-c", question], text=True).strip()


class Environment:
    """pip sees the packages of the environment below, and installs only those that differ."""

    def __init__(self, name, requirements):
        below = [HOLLOW, "python"] if TORCHVISION in requirements else [sys.executable]
        base, torch = _ask(below, _PACKAGES), _ask(below, _TORCH)
        digest = hashlib.sha256(repr([base, torch, requirements]).encode()).hexdigest()[:8]
        self.folder = ROOT / ".nox" / f"recipe-{name}-{digest}"
        python = self.folder / "bin/python"
        self._base_programs = Path(base).parents[2] / "bin"
        if not (self.folder / "complete").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder], check=True)
            link = Path(_ask([python], _PACKAGES), "below.pth")
            link.write_text(f"import site; site.addsitedir({base!r})\n")
            install = [python, "-m", "pip", "install", "--quiet", f"torch=={torch}", *requirements]
            subprocess.run(install, check=True)
            (self.folder / "complete").touch()
        self.python, self.packages = python, _ask([python], _PACKAGES)

    def command(self, words):
        """With the program's Python file in its place, so that any interpreter can run it."""
        path = os.pathsep.join(map(str, [self.folder / "bin", self._base_programs]))
        return (
            words[1:] if words[0] == "python" else [shutil.which(words[0], path=path), *words[1:]]
        )

    def variables(self):
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return os.environ | {"PATH": path, "DO_NOT_TRACK": "1"}
