"""Reads the flags of `check`, starts it, and prints its verdict."""

import argparse
import contextlib
import functools
import logging
import math
import sys
import time
from pathlib import Path

from trainer_plugins._core.cards import find_card
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.notes import tell
from trainer_plugins._core.yaml_files import ConfigError
from trainer_plugins._rehearsal.check.command import fixing, wording
from trainer_plugins._rehearsal.check.command.runs import Check
from trainer_plugins._rehearsal.check.command.screen import Screen
from trainer_plugins._rehearsal.check.command.verdict import Status, Verdict
from trainer_plugins._rehearsal.check.messages import STEPS_FOR_MEMORY, Settings
from trainer_plugins._rehearsal.failures import Cause, Failure
from trainer_plugins._rehearsal.launch.command_line import CommandLine
from trainer_plugins._rehearsal.launch.processes import Output

from . import github
from .flags import add_script_arguments, positive
from .rehearsal_flags import add_short_run_arguments, argument_type, permissions_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 clean, 1 faults found, 2 could not check."
    add_short_run_arguments(parser, ranks=None)
    parser.set_defaults(steps=None)
    parser.add_argument(
        "--devices",
        type=positive,
        metavar="N",
        help="GPUs in sight (default: 2). Without --ranks, Trainer then uses nn.DataParallel",
    )
    parser.add_argument(
        "--rows",
        type=_rows,
        metavar="N|all",
        help="how many rows of each data set to go through (default: as many as 20 s allow)",
    )
    parser.add_argument(
        "--settle",
        type=positive,
        default=Settings.settle_seconds,
        metavar="SECONDS",
        help="CPU time for reruns that show whether an error is the job's (default: %(default)s)",
    )
    parser.add_argument(
        "--shrink",
        action="store_true",
        help="build transformers' models narrow and random, and cap batches and generation",
    )
    parser.add_argument(
        "--keep-width", action="store_true", help="--shrink, but keep the hidden size"
    )
    parser.add_argument(
        "--gpu",
        type=argument_type(find_card),
        metavar="NAME_OR_SIZE",
        help="also tell whether the job fits on it at full size: a100-80gb, h100, t4, 24GiB, ...",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="launch the job again on the files of its first checkpoint, as after a pre-emption",
    )
    editing = parser.add_mutually_exclusive_group()
    editing.add_argument(
        "--fix", action="store_true", help="apply the edits that another run proves"
    )
    editing.add_argument("--diff", action="store_true", help="print the edits as a patch")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.add_argument(
        "--format", choices=["text", "github"], default="text", help="github prints annotations"
    )
    parser.add_argument(
        "-v", dest="verbose", action="store_true", help="show the job's own output, and every note"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    what = "a Python file, a notebook, one of TRL's scripts, or any command, such as torchrun"
    add_script_arguments(parser, nargs="?", help=what)
    parser.set_defaults(command=functools.partial(_check, parser))


def _rows(text: str) -> float:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a count of rows nor 'all'")
    return math.inf if text == "all" else int(text)


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    if options.resume and options.allow_writes:
        parser.error("--resume cannot take the files back to a checkpoint under --allow-writes")
    try:
        command = _command_line(options)
    except ConfigError as error:  # so that an older report does not pass for this run's
        _save(Verdict(Report(), Failure(Cause.ENVIRONMENT, str(error))), options.json)
        raise
    settings = Settings(
        steps=options.steps or (STEPS_FOR_MEMORY if options.gpu else Settings.steps),
        ranks=options.ranks,
        devices=options.devices,
        shrink=options.shrink or options.keep_width,
        keep_width=options.keep_width,
        config=command.config,
        card=options.gpu,
        rows=options.rows,
        settle_seconds=options.settle,
        resumes=options.resume,
        takes_cheap_steps=not (options.steps or options.gpu),
    )
    if options.verbose:
        logging.getLogger("trainer_plugins").setLevel(logging.DEBUG)
        logging.basicConfig(format="trainer-plugins: %(message)s")
    screen = Screen(_output(options))
    for hint in _misplaced_flags(parser, options.module or options.arguments):
        tell(f"note: {hint}")

    check = Check(command, settings, permissions_of(options), options.timeout, screen)
    with contextlib.redirect_stdout(sys.stderr if options.diff else sys.stdout):
        since = time.time()
        verdict = fixing.fix(check.run_edited, _say) if options.fix else check.run()
        present = github.present if options.format == "github" else _present
        present(verdict, wording.notes(verdict, with_details=options.verbose))
    if options.diff:
        sys.stdout.buffer.write(fixing.plan_change(verdict.report.findings, since, tell).patch())
    _save(verdict, options.json)
    return verdict.status


def _output(options: argparse.Namespace) -> Output:
    is_on_a_terminal = sys.stderr.isatty() and (options.diff or sys.stdout.isatty())
    if is_on_a_terminal and not options.verbose:
        return Output.HIDDEN
    return Output.ON_STDERR if options.diff else Output.PASSED_ON


def _misplaced_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    ours = {flag for action in parser._actions for flag in action.option_strings if len(flag) > 2}
    ours -= {"--help", "--config", "--resume"}  # which many scripts have too
    return [
        f"{flag} goes to the script. If it is meant for check, put it before the script's name"
        for flag in sorted(ours & {word.partition("=")[0] for word in arguments})
    ]


def _say(text: str) -> None:
    print(f"trainer-plugins: {text}", flush=True)


def _command_line(options: argparse.Namespace) -> CommandLine:
    if options.module:
        return CommandLine.of_module([*options.module, *options.arguments], options.config)
    if options.script is None:
        raise ConfigError("check needs a script, a notebook, -m and a module, or a command")
    return CommandLine.find(options.script, options.arguments, options.config)


def _save(verdict: Verdict, path: Path | None) -> None:
    try:
        if path is not None:
            wording.save(verdict, path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot write the report: {error.strerror}") from None


def _present(verdict: Verdict, notes: list[str]) -> None:
    """The job's last words, the findings, the notes and the verdict, in that order."""
    if verdict.failure and verdict.last_lines and not verdict.is_interrupted:
        tell(f"the job's last lines (-v shows all):\n{verdict.last_lines}")
    if verdict.failure and verdict.failure.details:
        print(f"\n{verdict.failure.details.rstrip()}", file=sys.stderr, flush=True)
    parts = [verdict.memory, verdict.report if verdict.report.findings else None]
    if text := "\n\n".join(str(part) for part in parts if part):
        print(f"\n{text}\n", flush=True)
    for note in notes:
        tell(f"note: {note}")
    _say(f"covered {wording.coverage(verdict)}")
    (tell if verdict.status is Status.UNCHECKED else _say)(wording.conclusion(verdict))
