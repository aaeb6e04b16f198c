"""`trainer-plugins align`: does the script compute on N processes what it computes on one?"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._report import counted
from .check import add_rehearsal_arguments
from .comparison import ParallelRun, SingleRun
from .processes import Failure, launch, load
from .script import Script, add_script_arguments

ALIGNED, DIFFERENT, UNCOMPARED = range(3)


def add_command(commands: Any) -> None:
    summary = "compare a script's loss and gradients on several processes with those on one"
    parser = commands.add_parser(
        "align",
        help=summary,
        description=summary,
        epilog="Exit status: 0 aligned, 1 not aligned, 2 could not compare.",
    )
    add_rehearsal_arguments(parser, ranks=2)
    parser.add_argument(
        "--rtol", type=float, default=1e-3, help="relative tolerance (default: 1e-3)"
    )
    parser.add_argument(
        "--atol", type=float, default=1e-4, help="absolute tolerance (default: 1e-4)"
    )
    add_script_arguments(parser)
    parser.set_defaults(command=_align)


def _align(options: argparse.Namespace) -> int:
    script = Script.find(options.script, options.arguments, options.config)
    if options.ranks < 2:
        return _could_not_compare(Failure("--ranks must be 2 or more"))
    import torch

    on_cpu = torch.cuda.device_count() < options.ranks
    with tempfile.TemporaryDirectory(prefix="trainer-plugins-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        parallel = ParallelRun(script, options.steps, options.ranks, on_cpu, directory)
        single = SingleRun(**vars(parallel), rtol=options.rtol, atol=options.atol)
        for run, ranks in ((parallel, options.ranks), (single, 1)):
            where = f"{counted(ranks, 'process', 'es')} on {'the CPU' if on_cpu else 'GPUs'}"
            print(f"trainer-plugins: running as {where}", file=sys.stderr, flush=True)
            if failure := launch(run, directory / f"ranks-{ranks}", ranks, options.timeout):
                return _could_not_compare(failure)
        steps = load(directory / "verdicts")

    print()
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


def _could_not_compare(failure: Failure) -> int:
    failure.print_details()
    print(f"trainer-plugins: could not compare: {failure.message}", file=sys.stderr)
    return UNCOMPARED
