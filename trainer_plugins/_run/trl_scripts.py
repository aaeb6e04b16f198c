"""Finds TRL's own training scripts, and gives them a YAML file without our keys."""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import yaml

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.options import KEY, SANITY_KEY, unknown_names
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.yaml_files import ConfigError

PROCESS_COUNT_KEYS = ("nproc_per_node", "num_processes")


def installed_scripts() -> dict[str, Path]:
    """Found on disk, since importing TRL takes seconds."""
    spec = importlib.util.find_spec("trl")
    roots = map(Path, spec.submodule_search_locations or ()) if spec else ()
    return {
        path.stem: path
        for root in roots
        for folder in (root / "commands" / "scripts", root / "scripts")
        for path in sorted(folder.glob("*.py"))
        if "trainer.train(" in path.read_text(encoding="utf-8")
    }


def apply_environment(patches: Patches, source: str, settings: dict[object, object]) -> None:
    """TRL applies `env:` while parsing, which is in time only for a process that it then starts."""
    variables = settings.get("env", {})
    if not isinstance(variables, dict):
        raise ConfigError(f"{source}: env must be a mapping of variables, got {variables!r}")
    for name, value in variables.items():
        patches.set_environment(str(name), str(value))


def arguments_for(
    patches: Patches, source: str, settings: dict[object, object], *, is_launcher: bool = False
) -> list[str]:
    """The `--config` arguments that give `settings` to TRL, which must know every key."""
    if not is_launcher:
        settings = {key: value for key, value in settings.items() if key not in PROCESS_COUNT_KEYS}
    if not settings:
        return []
    settings = {str(key): value for key, value in settings.items()}  # YAML reads `on:` as True
    apply_environment(patches, source, settings)
    directory = tempfile.TemporaryDirectory(prefix="trainer-plugins-")
    patches.on_undo(directory.cleanup)
    copy = Path(directory.name, "config.yaml")
    copy.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")

    # TRL's scripts ignore an unknown key in silence, and its command hands it to the launcher.
    def check_keys(parser: Any) -> None:
        known = _keys_of(parser)
        if "output_dir" in known:  # else it is the parser above the one for the script
            known |= {"env", KEY, SANITY_KEY, *PROCESS_COUNT_KEYS}
            if is_launcher and settings.keys() - known:
                known |= _launcher_keys()
            if problem := unknown_names("key", settings, known):
                raise ConfigError(f"{source}: {problem}")

    def parse(original: Function, parser: object, *args: object, **kwargs: object) -> Any:
        if type(parser).__name__ == "TrlParser":
            check_keys(parser)
        return original(parser, *args, **kwargs)

    patches.wrap(argparse.ArgumentParser, "parse_known_args", parse)
    return ["--config", str(copy)]


def _keys_of(parser: argparse.ArgumentParser) -> set[str]:
    return {action.dest for action in parser._actions}


def _launcher_keys() -> set[str]:
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    keys = {"accelerate_config", *_keys_of(launch_command_parser()), *_keys_of(get_args_parser())}
    return keys | {key.replace("_", "-") for key in keys}
