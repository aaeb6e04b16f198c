"""The `trainer-plugins` command. It imports a subcommand once that is chosen, and never torch."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from trainer_plugins import __version__
from trainer_plugins._core.yaml_files import ConfigError
from trainer_plugins._run.trl_scripts import installed_scripts

_OWN_COMMANDS = {
    "check": "find what would crash a job on a GPU, with no GPU",
    "run": "run an unedited script with the plugin on",
    "align": "compare a script's loss and gradients on several processes with those on one",
}
_TRL_COMMANDS = ("sft", "dpo", "grpo")  # listed even without TRL, to say how to get them


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainer-plugins",
        description="Find and repair device mismatches in Hugging Face Trainer and TRL runs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    # DeepSpeed's launcher adds this. It also sets LOCAL_RANK, which is what we read.
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    scripts = dict.fromkeys((*_TRL_COMMANDS, *installed_scripts()))
    summaries = _OWN_COMMANDS | {n: f"run TRL's {n} script with the plugin" for n in scripts}
    chosen = next((word for word in arguments if word in summaries), None)
    for name, summary in summaries.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = name if name in _OWN_COMMANDS else "train"
            importlib.import_module(f".{module}", __name__).add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser(arguments)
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
