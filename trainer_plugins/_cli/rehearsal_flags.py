"""Defines the flags that `check` and `align` share."""

import argparse
from collections.abc import Callable

from trainer_plugins._core.cards import parse_size
from trainer_plugins._rehearsal.sandbox.permissions import Host, Permissions

from .flags import positive


def add_short_run_arguments(parser: argparse.ArgumentParser, *, ranks: int | None) -> None:
    parser.add_argument(
        "--allow-writes", action="store_true", help="let the job change files and send anything"
    )
    parser.add_argument(
        "--allow-host",
        type=argument_type(Host.parse),
        action="append",
        default=[],
        metavar="HOST",
        help="let requests to that host through; may be repeated",
    )
    parser.add_argument(
        "--max-memory",
        type=argument_type(parse_size),
        metavar="SIZE",
        help="of this machine's memory, at which the job is ended (default: 80%% of what is free)",
    )
    for flag, default, meaning in (
        ("--ranks", ranks, "processes to start"),
        ("--steps", 3, "steps of each training loop"),
        ("--timeout", 900, "seconds after which a run is ended"),
    ):
        parser.add_argument(
            flag,
            type=positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default or 'as launched'})",
        )


def argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse would replace the message of a plain ValueError with its own."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def permissions_of(options: argparse.Namespace) -> Permissions:
    return Permissions(options.allow_writes, tuple(options.allow_host), options.max_memory)
