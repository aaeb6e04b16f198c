"""Notices that a job has gone past torch to NVIDIA's own tools, which know of no simulated GPU."""

import re
import threading
from typing import Any

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import STOCK, calling_package, package_of
from trainer_plugins._core.stand_ins import StandIn

from .._state import counts, machine

_PROGRAM = re.compile(r"\b(nvidia-smi|nvcc)\b")
_PASSING_ON = ("python", "trainer_plugins")
_CLIENTS = {  # by a part of their files' paths
    "/pynvml": "NVML",
    "/numba/cuda/": "numba.cuda",
    "/torch/utils/cpp_extension.py": "a compiled extension",
}


def _start_a_program(
    original: Function, process: Any, args: Any, *rest: Any, **options: Any
) -> Any:
    """The stock libraries ask too, and cope with any answer."""
    if (match := _PROGRAM.search(str(args))) and calling_package(_PASSING_ON) not in STOCK:
        machine.asked_a_program = match[0], _now()
    return original(process, args, *rest, **options)


def _now() -> tuple[int, int]:
    return threading.get_ident(), counts.kernels


def tool_behind_an_error(files: list[str]) -> str | None:
    """`files` are those of the error's traceback.

    A job may fail only when it reads a program's empty answer. So any error outside the stock
    libraries counts, until the job has gone on to its next kernel.
    """
    libraries = " ".join(filter(package_of, files))
    if client := next((name for part, name in _CLIENTS.items() if part in libraries), None):
        return client
    program, moment = machine.asked_a_program
    raisers = [package for package in map(package_of, files) if package not in _PASSING_ON]
    is_reading = moment == _now() and counts.kernels and STOCK.isdisjoint(raisers[-1:])
    return program if is_reading else None


STAND_INS = (StandIn("subprocess:Popen.__init__", _start_a_program),)
