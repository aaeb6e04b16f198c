"""Defines the flags that any command may have."""

import argparse
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, got {text!r}")
    return int(text)


def add_script_arguments(parser: argparse.ArgumentParser, **script: Any) -> None:
    parser.add_argument("--config", metavar="X.yaml", help="a file with the device_placement key")
    script.setdefault("help", "a Python file, or the name of one of TRL's scripts")
    parser.add_argument("script", **script)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def add_simulate_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--simulate", action="store_true", help="run on the simulated accelerator")
