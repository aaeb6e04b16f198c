"""Implements `trainer-plugins run`, which runs an unedited script with the plugin on."""

import argparse

from trainer_plugins._core.patching import Patches
from trainer_plugins._run.protected import protect, simulator_limit
from trainer_plugins._run.script import Script

from .flags import add_script_arguments, add_simulate_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_simulate_argument(parser)
    add_script_arguments(parser)
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    script = Script.find(options.script, options.arguments, options.config)
    return run_with_plugin(script, options.simulate)


def run_with_plugin(script: Script, simulate: bool) -> int:
    try:
        with Patches() as patches:
            protect(patches, script.config_file, simulate=simulate)
            script.run()
    except Exception as error:
        if simulate and (status := simulator_limit(error)):
            return status
        raise
    return 0
