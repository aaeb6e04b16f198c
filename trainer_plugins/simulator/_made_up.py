"""Remembers what we have made up for a job about its GPU, since an error may follow from that."""

import threading
from typing import NamedTuple

from trainer_plugins._core.frames import STOCK, calling_package, is_raised_by_user

from ._state import counts, machine

PASSING_ON = ("python", "trainer_plugins")


class Answer(NamedTuple):
    """`errors` are those that its value can cause, besides the job's own `raise` or `assert`."""

    after: str  # ends the sentence "The script raised an error after it had ..."
    errors: tuple[type[Exception], ...] = ()


CARD = Answer(
    "asked which GPU it has. Name the real one with `check --gpu`", (LookupError, StopIteration)
)
COUNT = Answer("counted the GPUs. Give their real number with `check --devices N`")
MEMORY = Answer("read the GPU's memory, which only `check --gpu` counts", (ArithmeticError,))
PROFILE = Answer(
    "read a profile, which has no times of the GPU. Check the script without profiling",
    (ArithmeticError, IndexError, StopIteration),
)


def give(answer: Answer) -> None:
    """The stock libraries ask too, and cope with any answer."""
    if calling_package(PASSING_ON) not in STOCK:
        machine.made_up = machine.made_up | {answer: _now()}


def behind(error: BaseException) -> Answer | None:
    """An answer may explain an error until the job has gone on to its next kernel."""
    is_the_jobs_own = is_raised_by_user(error)
    recent = (answer for answer, moment in machine.made_up.items() if moment == _now())
    causes = (answer for answer in recent if is_the_jobs_own or isinstance(error, answer.errors))
    return next(causes, None) if counts.kernels else None


def _now() -> tuple[int, int]:
    return threading.get_ident(), counts.kernels
