"""`trainer-plugins check`: what would crash a job on a GPU, with no GPU."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from typing import Any

from .._base.cards import Card, find_card
from .._base.yaml_files import ConfigError
from .._check import fixing
from .._check.job import Settings
from .._check.runs import check
from .._check.verdict import Verdict
from .._findings.finding import NOT_MISMATCHES, counted
from .._findings.report import Report
from .._launch.command_line import CommandLine
from .._launch.processes import Failure, output_to_stderr
from . import github
from .flags import add_script_arguments, add_short_run_arguments, positive

_OURS = (
    "--gpu",
    "--shrink",
    "--keep-width",
    "--ranks",
    "--devices",
    "--steps",
    "--allow-writes",
    "--json",
    "--timeout",
    "--fix",
    "--diff",
)


def add_command(commands: Any) -> None:
    summary = "find what would crash a job on a GPU, with no GPU"
    parser = commands.add_parser(
        "check",
        help=summary,
        description=summary,
        epilog="Exit status: 0 clean, 1 faults found, 2 could not check.",
    )
    add_short_run_arguments(parser, ranks=None)
    parser.set_defaults(steps=None)
    parser.add_argument(
        "--devices",
        type=positive,
        metavar="N",
        help="GPUs in sight (default: 2). Without --ranks, Trainer then uses nn.DataParallel",
    )
    parser.add_argument(
        "--shrink",
        action="store_true",
        help="build from_pretrained models narrow and random, and cap batches and generation",
    )
    parser.add_argument(
        "--keep-width", action="store_true", help="--shrink, but keep the hidden size"
    )
    parser.add_argument(
        "--gpu",
        type=_card,
        metavar="NAME_OR_SIZE",
        help="also tell whether the job fits on it at full size: a100-80gb, h100, t4, 24GiB, ...",
    )
    editing = parser.add_mutually_exclusive_group()
    editing.add_argument(
        "--fix", action="store_true", help="apply the edits, and prove them in another run"
    )
    editing.add_argument("--diff", action="store_true", help="print the edits as a patch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.add_argument(
        "--format", choices=["text", "github"], default="text", help="github prints annotations"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    what = "a Python file, a notebook, one of TRL's scripts, or any command, such as torchrun"
    add_script_arguments(parser, nargs="?", help=what)
    parser.set_defaults(command=_check)


def _card(text: str) -> Card:
    try:
        return find_card(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _check(options: argparse.Namespace) -> int:
    try:
        command = _command_line(options)
    except ConfigError as error:  # so that an older report does not pass for this run's
        _save(Verdict(Report(), Failure(str(error))), options.json)
        raise
    settings = Settings(
        # Under --gpu the full-size run has a third step.
        steps=options.steps or (2 if options.gpu else Settings.steps),
        ranks=options.ranks,
        devices=options.devices,
        shrink=options.shrink or options.keep_width,
        keep_width=options.keep_width,
        allow_writes=options.allow_writes,
        config=command.config,
        card=options.gpu,
    )
    for flag in {word.partition("=")[0] for word in options.module or options.arguments} & set(
        _OURS
    ):
        hint = (
            f"{flag} goes to the script. If it is meant for check, put it before the script's name"
        )
        print(f"trainer-plugins: note: {hint}", file=sys.stderr)

    def run() -> Verdict:  # under --fix a notebook is read anew, since it is edited
        current = _command_line(options) if options.fix else command
        return check(current, settings, timeout=options.timeout)

    with output_to_stderr() if options.diff else contextlib.nullcontext():
        since, verdict = time.time(), fixing.fix(run, _say) if options.fix else run()
        if options.format == "github":
            github.present(verdict, _conclusion(verdict))
        else:
            _present(verdict)
    if options.diff:
        sys.stdout.buffer.write(fixing.plan_change(verdict.report.findings, since, _warn).patch())
    _save(verdict, options.json)
    return verdict.status


def _say(text: str) -> None:
    print(f"trainer-plugins: {text}", flush=True)


def _warn(text: str) -> None:
    print(f"trainer-plugins: {text}", file=sys.stderr, flush=True)


def _command_line(options: argparse.Namespace) -> CommandLine:
    if options.module:
        return CommandLine.of_module([*options.module, *options.arguments], options.config)
    if options.script is None:
        raise ConfigError("check needs a script, a notebook, -m and a module, or a command")
    return CommandLine.find(options.script, options.arguments, options.config)


def _save(verdict: Verdict, path: Path | None) -> None:
    try:
        if path is not None:
            verdict.save(path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot write the report: {error.strerror}") from None


def _conclusion(verdict: Verdict) -> str:
    findings, failure = verdict.report.findings, verdict.failure
    found = counted(len(findings), "device mismatch", "es")
    if any(finding.kind in NOT_MISMATCHES for finding in findings):
        found = counted(len(findings), "fault")
    if failure is None:
        clean = "no device mismatches found, and no other fault"
        fits = "; it fits" if verdict.memory and verdict.memory.fits else ""
        return (f"{found} found" if findings else clean) + fits
    if failure.is_finding:
        return f"{found} found; {failure.message}"
    return f"could not check: {failure.message}" + f" ({found} found before that)" * bool(findings)


def _present(verdict: Verdict) -> None:
    failure = verdict.failure
    if failure:
        failure.print_details()
    for note in verdict.late_notes:
        print(f"trainer-plugins: note: {note}", file=sys.stderr, flush=True)
    if verdict.memory:
        print(f"\n{verdict.memory}", end="\n" if verdict.report.findings else "\n\n")
    if verdict.report.findings:
        print(f"\n{verdict.report}\n")
    print(f"trainer-plugins: covered {verdict.describe_coverage()}", flush=True)
    stream = sys.stderr if failure and not failure.is_finding else sys.stdout
    print(f"trainer-plugins: {_conclusion(verdict)}", file=stream, flush=True)
