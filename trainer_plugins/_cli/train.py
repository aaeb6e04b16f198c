"""`trainer-plugins sft`, `dpo` and so on: TRL's own script and YAML, plus our key."""

import argparse
import os
from typing import Any

from .._base.ranks import local_rank
from .._base.yaml_files import ConfigError
from .._launch.processes import torchrun_flags
from .._launch.script import Script
from .._launch.trl_scripts import PROCESS_COUNT_KEYS
from .flags import add_simulate_argument, positive
from .run import run_with_plugin


def add_command(commands: Any, name: str) -> None:
    summary = f"run TRL's {name} script with the plugin"
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"All other arguments go to TRL; see `trl {name} --help`.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="X.yaml", help="TRL's keys, and device_placement")
    add_simulate_argument(parser)
    parser.add_argument(
        *(f"--{key}" for key in PROCESS_COUNT_KEYS),
        type=positive,
        metavar="N",
        help="processes to start (default: one for each accelerator)",
    )
    parser.set_defaults(command=_train, name=name, trl_arguments=[])


def _train(options: argparse.Namespace) -> int:
    script = Script.of_trl(options.name, options.trl_arguments, options.config)
    is_launched = local_rank() is not None or "ACCELERATE_MIXED_PRECISION" in os.environ
    if is_launched or (processes := _process_count(options, script)) == 1:
        return run_with_plugin(script, options.simulate)
    from torch.distributed.run import main as torchrun

    ours = ["--simulate"] * options.simulate + ["--config", options.config] * bool(options.config)
    launcher = torchrun_flags(processes)
    torchrun([*launcher, "-m", "trainer_plugins", options.name, *ours, *script.arguments])
    return 0


def _process_count(options: argparse.Namespace, script: Script) -> int:
    if options.nproc_per_node:
        return int(options.nproc_per_node)
    for key in script.config_file.others.keys() & PROCESS_COUNT_KEYS:
        try:
            return positive(str(script.config_file.others[key]))
        except argparse.ArgumentTypeError as error:
            raise ConfigError(f"{script.config_path}: {key} {error}") from None
    if options.simulate:
        return 1
    import torch

    return max(getattr(torch, "accelerator", torch.cuda).device_count(), 1)
