"""The child process of `processes.launch`: one rank, or torch's launcher for several."""

import faulthandler
import logging
import os
import signal
import sys
from pathlib import Path

from .._base.ranks import rank as own_rank
from .._base.yaml_files import ConfigError
from .processes import Failure, JobError, load, save, script_traceback, torchrun_flags


def _failure(error: BaseException) -> Failure | None:
    if isinstance(error, JobError):
        return error.failure
    if isinstance(error, ConfigError):
        return Failure(str(error))
    if isinstance(error, SystemExit):
        return Failure(f"the script called exit({error.code!r})") if error.code else None
    return Failure(f"the script raised {type(error).__name__}", script_traceback(error))


def _run_rank(directory: Path, rank: int) -> int:
    stack = os.open(directory / f"stack.{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    save(directory / f"pid.{rank}", os.getpid())
    try:
        load(directory / "job")(directory, rank)
    except BaseException as error:
        if failure := _failure(error):
            save(directory / f"failure.{rank}", failure)
            return 1
    return 0


def _run_launcher(directory: Path, ranks: int) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import get_args_parser, run

    logging.disable()  # the parent says what went wrong, once
    launcher = [*torchrun_flags(ranks), f"--log-dir={directory / 'launcher'}"]
    try:
        run(get_args_parser().parse_args([*launcher, "-m", __spec__.name, str(directory)]))
    except ChildFailedError as error:
        save(directory / "statuses", {rank: f.exitcode for rank, f in error.failures.items()})
        return 1
    return 0


def main(directory: str, ranks: str | None = None) -> int:
    if ranks is None:  # started by the launcher
        return _run_rank(Path(directory), own_rank())
    if int(ranks) == 1:
        return _run_rank(Path(directory), 0)
    return _run_launcher(Path(directory), int(ranks))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
