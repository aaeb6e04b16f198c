"""`trainer-plugins check`: every device mismatch in a script, with no GPU."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._report import Report, counted
from .._yaml import ConfigError
from .processes import Failure, launch
from .script import Script, add_script_arguments, positive
from .survey import Survey

CLEAN, FOUND, UNCHECKED = range(3)


def add_command(commands: Any) -> None:
    summary = "find every device mismatch in a script, with no GPU"
    parser = commands.add_parser(
        "check",
        help=summary,
        description=summary,
        epilog="Exit status: 0 clean, 1 mismatches found, 2 could not check.",
    )
    add_rehearsal_arguments(parser, ranks=1)
    parser.add_argument(
        "--devices", type=positive, metavar="N", help="GPUs in sight (default: 2, or one a rank)"
    )
    parser.add_argument(
        "--shrink",
        action="store_true",
        help="build from_pretrained models tiny and random, and cap the batch size at 2",
    )
    parser.add_argument(
        "--keep-width", action="store_true", help="--shrink, but keep the hidden size"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    add_script_arguments(parser)
    parser.set_defaults(command=_check)


def add_rehearsal_arguments(parser: argparse.ArgumentParser, *, ranks: int) -> None:
    for flag, default, meaning in (
        ("--ranks", ranks, "processes to start"),
        ("--steps", 3, "steps of each train()"),
        ("--timeout", 900, "seconds after which a run is ended"),
    ):
        parser.add_argument(
            flag,
            type=positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )


def _check(options: argparse.Namespace) -> int:
    survey = Survey(
        Script.find(options.script, options.arguments, options.config),
        steps=options.steps,
        devices=options.devices or 2,
        shrink=options.shrink or options.keep_width,
        keep_width=options.keep_width,
    )
    with tempfile.TemporaryDirectory(prefix="trainer-plugins-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        failure = launch(survey, directory, options.ranks, options.timeout)
        report, has_used_device = Survey.results(directory, options.ranks)
    if failure is None and not (has_used_device or report.findings):
        failure = Failure(
            "nothing ran on the device, so nothing was checked. Does the script train, and "
            "without use_cpu=True?"
        )
    status = _present(report, failure)
    if options.json:
        try:
            report.save(options.json)
        except OSError as error:
            raise ConfigError(
                f"{options.json}: cannot write the report: {error.strerror}"
            ) from None
    return status


def _present(report: Report, failure: Failure | None) -> int:
    found = counted(len(report.findings), "device mismatch", "es")
    if failure:
        failure.print_details()
    if report.findings:
        print(f"\n{report}\n", flush=True)
    if failure is None:
        print(f"trainer-plugins: {found if report.findings else 'no device mismatches'} found")
        return FOUND if report.findings else CLEAN
    if failure.is_mismatch:
        print(f"trainer-plugins: {found} found; {failure.message}")
        return FOUND
    so_far = f" ({found} found before that)" if report.findings else ""
    print(f"trainer-plugins: could not check: {failure.message}{so_far}", file=sys.stderr)
    return UNCHECKED
