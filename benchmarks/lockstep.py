"""Compares two contenders that run at the same time, on one core, by the CPU time of each.

A shared machine's speed changes by a third from one step to the next. Taking turns cannot show 1%
there. Two processes on one core take turns every few milliseconds, so both meet the same noise.
"""

import contextlib
import io
import math
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

import transformers

from .timing import duration, ratio, with_room

WARM_UP = 3  # steps
_barrier = None


def _join(barrier, core):
    global _barrier
    _barrier = barrier
    os.sched_setaffinity(0, {core})
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()


def _play(scenario, roles):
    """For each role, the seconds of each steady step."""

    def tick():
        steps[-1].append(time.process_time() - started[-1])
        _barrier.wait()
        started.append(time.process_time())

    steps, started = [], [0.0]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run = scenario(tick)
            for with_plugin in roles:
                steps.append([])
                with_room(lambda: run(with_plugin))  # noqa: B023
    except BaseException:
        _barrier.abort()  # or the other process would wait for ever
        raise
    return [seconds[WARM_UP:] for seconds in steps]


def compare(scenario, rounds):
    """`scenario(tick)` gives a function of `with_plugin`, which calls `tick()` after each step.

    In each round both processes play both roles, since one of them may be faster by luck.
    """
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(2), max(os.sched_getaffinity(0))
    with ProcessPoolExecutor(2, context, _join, shared) as pool:
        roles = [True, False] * rounds, [False, True] * rounds
        first, second = pool.map(_play, [scenario] * 2, roles)
    leads = [
        statistics.median(a / b for a, b in zip(*pair, strict=True))
        for pair in zip(first, second, strict=True)
    ]
    ours, theirs = ([*map(math.sqrt, leads[start::2])] for start in (0, 1))
    return f"{ratio(ours, theirs)} of {duration(chain(*first[1::2]))}"
