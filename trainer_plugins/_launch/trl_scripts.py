"""TRL's own training scripts: where they are, and how to give them a YAML file with our key."""

import argparse
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from .._base.options import KEY, nearest
from .._base.patching import Patches
from .._base.yaml_files import ConfigError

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


def arguments_for(patches: Patches, source: str, settings: dict[Any, Any]) -> list[str]:
    """The `--config` arguments that give `settings` to a script, which must know every key."""
    settings = {key: value for key, value in settings.items() if key not in PROCESS_COUNT_KEYS}
    if not settings:
        return []
    directory = tempfile.TemporaryDirectory(prefix="trainer-plugins-")
    patches.on_undo(directory.cleanup)
    copy = Path(directory.name, "config.yaml")
    copy.write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")

    # Run directly, TRL's scripts ignore an unknown key in silence.
    def parse(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        if type(parser).__name__ == "TrlParser":
            known = {action.dest for action in parser._actions} | {"env", KEY, *PROCESS_COUNT_KEYS}
            for key in settings:
                if key not in known:
                    raise ConfigError(
                        f"{source}: unknown key {key!r}; did you mean {nearest(key, known)!r}?"
                    )
        return original(parser, *args, **kwargs)

    patches.wrap(argparse.ArgumentParser, "parse_known_args", parse)
    return ["--config", str(copy)]
