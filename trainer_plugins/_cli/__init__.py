"""The `trainer-plugins` command. Nothing here imports torch before a script runs."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .._base.yaml_files import ConfigError
from .._launch.trl_scripts import installed_scripts
from . import align, check, run, train

_TRL_COMMANDS = ("sft", "dpo", "grpo")  # listed even without TRL, to say how to get them


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainer-plugins",
        description="Find and repair device mismatches in Hugging Face Trainer and TRL runs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    # DeepSpeed's launcher adds this. It also sets LOCAL_RANK, which is what we read.
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (check, run, align):
        module.add_command(commands)
    for name in dict.fromkeys((*_TRL_COMMANDS, *installed_scripts())):
        train.add_command(commands, name)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if hasattr(options, "trl_arguments"):
        options.trl_arguments = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(options.command(options))
    except ConfigError as error:
        print(f"trainer-plugins: {error}", file=sys.stderr)
        return 2
