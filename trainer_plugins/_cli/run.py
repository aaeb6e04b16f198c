"""`trainer-plugins run`: an unedited script, with the plugin on every trainer."""

import argparse
import sys
from typing import Any

from .._base.patching import Patches
from .._launch.protected import protect
from .._launch.script import Script
from .flags import add_script_arguments, add_simulate_argument


def add_command(commands: Any) -> None:
    summary = "run an unedited script with the plugin on every trainer"
    parser = commands.add_parser("run", help=summary, description=summary)
    add_simulate_argument(parser)
    add_script_arguments(parser)
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    return run_with_plugin(
        Script.find(options.script, options.arguments, options.config), options.simulate
    )


def run_with_plugin(script: Script, simulate: bool) -> int:
    try:
        with Patches() as patches:
            protect(patches, script.config, simulate=simulate)
            script.run()
    except Exception as error:
        if not simulate:
            raise
        from ..simulator._stand_ins.unsupported import as_simulator_error

        if (cause := as_simulator_error(error)) is None:
            raise
        print(f"trainer-plugins: {cause}", file=sys.stderr)
        return 2
    return 0
