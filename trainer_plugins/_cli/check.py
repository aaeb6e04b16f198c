"""`trainer-plugins check`: every device mismatch in a script, with no GPU."""

import argparse
import sys
from pathlib import Path
from typing import Any

from .._base.yaml_files import ConfigError
from .._check.job import CheckJob
from .._check.verdict import Verdict, check
from .._findings.finding import counted
from .._launch.script import Script
from .flags import add_script_arguments, add_short_run_arguments, positive


def add_command(commands: Any) -> None:
    summary = "find every device mismatch in a script, with no GPU"
    parser = commands.add_parser(
        "check",
        help=summary,
        description=summary,
        epilog="Exit status: 0 clean, 1 mismatches found, 2 could not check.",
    )
    add_short_run_arguments(parser, ranks=1)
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


def _check(options: argparse.Namespace) -> int:
    job = CheckJob(
        Script.find(options.script, options.arguments, options.config),
        steps=options.steps,
        devices=options.devices or 2,
        shrink=options.shrink or options.keep_width,
        keep_width=options.keep_width,
    )
    verdict = check(job, ranks=options.ranks, timeout=options.timeout)
    _present(verdict)
    if options.json:
        try:
            verdict.report.save(options.json)
        except OSError as error:
            raise ConfigError(
                f"{options.json}: cannot write the report: {error.strerror}"
            ) from None
    return verdict.status


def _present(verdict: Verdict) -> None:
    report, failure = verdict
    found = counted(len(report.findings), "device mismatch", "es")
    if failure:
        failure.print_details()
    if report.findings:
        print(f"\n{report}\n", flush=True)
    if failure is None:
        print(f"trainer-plugins: {found if report.findings else 'no device mismatches'} found")
    elif failure.is_mismatch:
        print(f"trainer-plugins: {found} found; {failure.message}")
    else:
        so_far = f" ({found} found before that)" if report.findings else ""
        print(f"trainer-plugins: could not check: {failure.message}{so_far}", file=sys.stderr)
