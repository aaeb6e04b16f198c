"""Finds and runs the script of a command: the user's, or one of TRL's."""

import argparse
import dataclasses
import difflib
import runpy
import sys
from pathlib import Path

from trainer_plugins._core.options import ConfigFile, DevicePlacementConfig
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.yaml_files import ConfigError

from . import trl_scripts


@dataclasses.dataclass(frozen=True)
class Script:
    """A Python file with its arguments, and the options under which it runs."""

    path: Path
    arguments: list[str]
    is_trl: bool
    config_path: str | None
    config_file: ConfigFile

    @classmethod
    def find(cls, name: str, arguments: list[str], config_path: str | None) -> "Script":
        """A file if there is one of that name, else TRL's script."""
        if Path(name).is_file():
            file = read_config(config_path)
            return cls(Path(name).absolute(), arguments, False, config_path, file)
        if not name.isidentifier():
            raise ConfigError(f"{name}: no such file")
        return cls.of_trl(name, arguments, config_path)

    @classmethod
    def of_trl(cls, name: str, arguments: list[str], config_path: str | None) -> "Script":
        scripts = trl_scripts.installed_scripts()
        if not scripts:
            raise ConfigError(
                f"{name}: no such file, and TRL's scripts are not installed: pip install trl"
            )
        if name not in scripts:
            like = difflib.get_close_matches(name.lower(), scripts, n=1)
            hint = f"did you mean {like[0]!r}?" if like else "if it is a program, install it"
            raise ConfigError(f"{name}: no such file or TRL script; {hint}")
        parser = argparse.ArgumentParser(prog=name, add_help=False, allow_abbrev=False)
        parser.add_argument("--config", default=config_path)
        options, arguments = parser.parse_known_args(arguments)
        return cls(scripts[name], arguments, True, options.config, read_config(options.config))

    @property
    def config(self) -> DevicePlacementConfig | None:
        return self.config_file.config

    def run(self) -> None:
        """Run it in this process, as `python script.py` would."""
        with Patches() as patches:
            arguments = self.arguments
            if self.is_trl:
                source, settings = str(self.config_path), self.config_file.others
                arguments = trl_scripts.arguments_for(patches, source, settings) + arguments
            else:
                sys.path.insert(0, str(self.path.parent))
            sys.argv = [str(self.path), *arguments]
            runpy.run_path(str(self.path), run_name="__main__")


def read_config(config_path: str | None) -> ConfigFile:
    defaults = ConfigFile(False, DevicePlacementConfig(), {})
    return ConfigFile.read(config_path) if config_path else defaults
