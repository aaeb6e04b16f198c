"""Implements `trainer-plugins sft`, `dpo` and so on: TRL's own script, with the plugin on."""

import argparse
import dataclasses
import os

from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import local_rank
from trainer_plugins._core.yaml_files import ConfigError
from trainer_plugins._run.commands import torchrun_flags
from trainer_plugins._run.script import Script
from trainer_plugins._run.trl_command import run_trl, takes_flag
from trainer_plugins._run.trl_scripts import PROCESS_COUNT_KEYS, apply_environment

from .flags import add_simulate_argument, positive
from .run import run_with_plugin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    name = parser.prog.split()[-1]
    parser.epilog = f"All other arguments go to TRL, the launcher's too; see `trl {name} --help`."
    parser.allow_abbrev = False
    parser.add_argument("--config", metavar="X.yaml", help="TRL's keys, and device_placement")
    add_simulate_argument(parser)
    parser.set_defaults(command=_train, name=name, trl_arguments=[])


def _train(options: argparse.Namespace) -> int:
    script = Script.of_trl(options.name, options.trl_arguments, options.config)
    key, count, arguments = _process_count(script)
    is_launched = local_rank() is not None or "ACCELERATE_MIXED_PRECISION" in os.environ
    # TRL's launcher would count no simulated device, and an older one takes no count.
    is_ours_to_launch = key is not None and (options.simulate or not takes_flag(key))
    if not (is_launched or is_ours_to_launch):
        return run_trl(script, options.simulate)
    if is_launched or count == "1" or (options.simulate and not count.isdecimal()):
        return run_with_plugin(dataclasses.replace(script, arguments=arguments), options.simulate)
    from torch.distributed.run import main as torchrun

    ours = ["--simulate"] if options.simulate else []
    if options.config:
        ours += ["--config", options.config]
    with Patches() as patches:
        apply_environment(patches, options.config, script.config_file.others)
        torchrun([*torchrun_flags(count), "-m", "trainer_plugins", options.name, *ours, *arguments])
    return 0


def _process_count(script: Script) -> tuple[str | None, str, list[str]]:
    """The flag or key that sets the number of processes, its value, and the other arguments."""
    parser = argparse.ArgumentParser(prog=script.path.stem, add_help=False, allow_abbrev=False)
    for key in PROCESS_COUNT_KEYS:
        parser.add_argument(f"--{key}", f"--{key.replace('_', '-')}")
    flags, arguments = parser.parse_known_args(script.arguments)
    sources = {"--": vars(flags), f"{script.config_path}: ": script.config_file.others}
    for source, values in sources.items():
        for key in (key for key in PROCESS_COUNT_KEYS if values.get(key) is not None):
            count = str(values[key])
            if not (count.isalpha() and key == "nproc_per_node"):  # such as auto, or gpu
                try:
                    positive(count)
                except argparse.ArgumentTypeError as error:
                    raise ConfigError(f"{source}{key} {error}") from None
            return key, count, arguments
    return None, "", arguments
