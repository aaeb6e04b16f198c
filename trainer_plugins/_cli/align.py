"""Reads the flags of `align`, and prints how N processes compare with one."""

import argparse
import sys

from trainer_plugins._core.findings.finding import counted
from trainer_plugins._core.notes import tell
from trainer_plugins._rehearsal.align.comparison import compare
from trainer_plugins._rehearsal.failures import JobError
from trainer_plugins._run.script import Script

from .flags import add_script_arguments
from .rehearsal_flags import add_short_run_arguments, permissions_of

ALIGNED, DIFFERENT, UNCOMPARED = range(3)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 aligned, 1 not aligned, 2 could not compare."
    add_short_run_arguments(parser, ranks=2)
    for flag, kind, default in (("--rtol", "relative", "1e-3"), ("--atol", "absolute", "1e-4")):
        meaning = f"{kind} tolerance (default: {default})"
        parser.add_argument(flag, type=float, default=default, help=meaning)
    add_script_arguments(parser)
    parser.set_defaults(command=_align)


def _align(options: argparse.Namespace) -> int:
    script = Script.find(options.script, options.arguments, options.config)
    try:
        steps, findings = compare(
            script,
            ranks=options.ranks,
            steps=options.steps,
            rtol=options.rtol,
            atol=options.atol,
            timeout=options.timeout,
            permissions=permissions_of(options),
        )
    except JobError as error:
        if error.failure.details:
            print(f"\n{error.failure.details.rstrip()}", file=sys.stderr)
        tell(f"could not compare: {error.failure.message}")
        return UNCOMPARED

    print()
    if findings:
        print(*findings, "trainer-plugins: not aligned", sep="\n\n")
        return DIFFERENT
    for number, (losses, problems) in enumerate(steps, start=1):
        print(f"step {number}: {losses}: {'DIFFERENT' if problems else 'aligned'}")
        print("".join(f"  {problem}\n" for problem in problems), end="")
    if any(problems for _, problems in steps):
        print(
            "trainer-plugins: not aligned. A common cause is a mean over each rank's own tokens: "
            "divide by the count of all ranks (num_items_in_batch) instead."
        )
        return DIFFERENT
    print(f"trainer-plugins: aligned over {counted(len(steps), 'step')}")
    return ALIGNED
