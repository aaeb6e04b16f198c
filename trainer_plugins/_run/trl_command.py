"""Runs TRL's own command, which decides how to launch, with the plugin on in the script."""

import atexit
import dataclasses
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from trainer_plugins._core.files import replacing
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.options import ConfigFile
from trainer_plugins._core.patching import Patches

from . import inherited, trl_scripts
from .commands import path_with_our_programs
from .protected import protect, simulator_limit
from .script import Script


def takes_flag(flag: str) -> bool:
    """Whether this TRL's command passes a launcher's flag on. Older ones pass on none."""
    root = Path(str(metadata.distribution("trl").locate_file("trl")))
    marker = "accelerate_config" if flag == "num_processes" else flag
    sources = (*root.glob("cli.py"), *root.glob("cli/**/*.py"))
    return any(marker in source.read_text(encoding="utf-8") for source in sources)


def run_trl(script: Script, simulate: bool) -> int:
    (command,) = metadata.distribution("trl").entry_points.select(name="trl")
    with Patches() as patches:
        settings, source = script.config_file.others, str(script.config_path)
        arguments = trl_scripts.arguments_for(patches, source, settings, is_launcher=True)
        copies = {Path(path): Path(path).read_bytes() for path in arguments[1:]}
        inherited.pass_on(patches, _InScript(script.path, script.config_file, simulate, copies))
        # Old versions look for `accelerate` there.
        patches.set_environment("PATH", path_with_our_programs())
        patches.set(sys, "argv", ["trl", script.path.stem, *arguments, *script.arguments])
        try:
            return int(command.load()() or 0)
        except subprocess.CalledProcessError as error:  # the script has said why
            return error.returncode if error.returncode > 0 else 128 - error.returncode


@dataclasses.dataclass
class _InScript:
    """Turns the plugin on in the process that runs `path`, and in no launcher or worker."""

    path: Path
    file: ConfigFile
    simulate: bool
    files: dict[Path, bytes]  # for a launcher that starts ranks on other machines

    def __call__(self) -> None:
        if Path(sys.argv[0]).resolve() != self.path.resolve():
            return
        inherited.stop_passing_on()
        for path, content in self.files.items():
            if not path.exists():
                path.parent.mkdir(mode=0o700, exist_ok=True)
                with replacing(path) as draft:
                    draft.write_bytes(content)
        patches = Patches()
        atexit.register(patches.undo)
        protect(patches, self.file, simulate=self.simulate)
        if self.simulate:
            patches.wrap(sys, "excepthook", _say_what_cannot_be_simulated)


def _say_what_cannot_be_simulated(
    original: Function, kind: object, error: Any, traceback: object
) -> None:
    if status := simulator_limit(error):
        os._exit(status)
    original(kind, error, traceback)
