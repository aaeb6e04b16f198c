"""`trainer-plugins run`: an unedited script, with the plugin on every trainer."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from .._patching import Patches
from .._trainers.everywhere import attach_to_every_trainer
from .script import Script, add_script_arguments


def add_command(commands: Any) -> None:
    summary = "run an unedited script with the plugin on every trainer"
    parser = commands.add_parser("run", help=summary, description=summary)
    add_simulate_argument(parser)
    add_script_arguments(parser)
    parser.set_defaults(command=_run)


def add_simulate_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--simulate", action="store_true", help="run on the simulated accelerator")


def _run(options: argparse.Namespace) -> int:
    return run_with_plugin(
        Script.find(options.script, options.arguments, options.config), options.simulate
    )


def run_with_plugin(script: Script, simulate: bool) -> int:
    try:
        with simulated_cuda(2) if simulate else contextlib.nullcontext(), Patches() as patches:
            if script.config is not None:
                attach_to_every_trainer(patches, script.config)
            script.run()
    except Exception as error:
        if not simulate:
            raise
        from ..simulator._unsupported import as_simulator_error

        if (cause := as_simulator_error(error)) is None:
            raise
        print(f"trainer-plugins: {cause}", file=sys.stderr)
        return 2
    return 0


@contextlib.contextmanager
def simulated_cuda(devices: int) -> Iterator[Any]:
    from .._repair.explain import device_names
    from ..simulator import simulate

    with simulate(devices=devices, as_cuda=True) as device:
        device_names[device.type] = "cuda"
        yield device
