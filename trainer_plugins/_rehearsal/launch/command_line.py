"""Works out what `check` is asked to run: a script, a module, a notebook, or any command."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from trainer_plugins._core.options import DevicePlacementConfig
from trainer_plugins._core.yaml_files import ConfigError
from trainer_plugins._run import trl_scripts
from trainer_plugins._run.commands import path_with_our_programs
from trainer_plugins._run.script import Script, read_config

from ..folder import RunFolder
from . import child, slurm
from .notebook import Notebook
from .processes import on_ranks


@dataclasses.dataclass(frozen=True)
class CommandLine:
    """`start` is a program with its arguments, or a callable for a new Python process."""

    start: list[str] | Callable[[], None]
    config: DevicePlacementConfig | None
    is_python: bool = True  # and so one rank, which we can start several times

    @classmethod
    def of_module(cls, words: list[str], config_path: str | None) -> "CommandLine":
        return cls.find(sys.executable, ["-m", *words], config_path)

    @classmethod
    def find(cls, name: str, arguments: list[str], config_path: str | None) -> "CommandLine":
        path, file = Path(name), read_config(config_path)
        if file.others.keys() & {"compute_environment", "distributed_type"}:
            raise ConfigError(
                f"{config_path} is accelerate's config, and --config takes ours. Use: "
                f"trainer-plugins check accelerate launch --config_file {config_path} {name}"
            )
        if path.suffix == ".ipynb" and path.is_file():
            return cls(Notebook.read(path, arguments), file.config)
        if name in ("sbatch", "srun"):
            return cls(slurm.command_for(name, arguments), file.config, is_python=False)
        words = arguments if name in ("bash", "sh") else [name, *arguments]
        if words and slurm.is_a_batch_file(Path(words[0])):
            return cls(slurm.command_for("sbatch", words), file.config, is_python=False)
        if path.suffix == ".sh" and path.is_file():
            return cls(["bash", name, *arguments], file.config, is_python=False)
        if path.is_file() and not _is_a_program(path):
            return cls([sys.executable, str(path.absolute()), *arguments], file.config)
        folders = path_with_our_programs()
        is_program = path.is_file() or name == "deepspeed" or shutil.which(name, path=folders)
        if is_program and name not in trl_scripts.installed_scripts():
            program = str(path.absolute()) if path.is_file() else name
            is_launcher = any(a.startswith(("torch.distributed", "accelerate.")) for a in arguments)
            is_python = path.name.startswith("python") and not is_launcher
            return cls([program, *arguments], file.config, is_python)
        script = Script.find(name, arguments, config_path)
        return cls(script.run, script.config)

    def edited(self, contents: dict[Path, bytes]) -> "CommandLine":
        """A notebook has been read already, and so is read again from its new content."""
        old = self.start
        if not (isinstance(old, Notebook) and (content := contents.get(old.path.resolve()))):
            return self
        return dataclasses.replace(self, start=Notebook.read(old.path, old.arguments, content))

    def words(self, folder: RunFolder, ranks: int | None) -> list[str]:
        words = child.command_for(self.start, folder) if callable(self.start) else self.start
        return on_ranks(ranks or 1, words) if self.is_python else words


def _is_a_program(path: Path) -> bool:
    if path.suffix == ".py" or not os.access(path, os.X_OK):
        return False
    with path.open("rb") as file:
        head = file.read(64)
    return head.startswith(b"#!") or b"\0" in head
