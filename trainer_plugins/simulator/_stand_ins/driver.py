"""Notices that a job has gone past torch to the GPU's driver, which knows of no simulated GPU."""

import re
from traceback import StackSummary
from types import ModuleType
from typing import Any

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import STOCK, calling_package, package_of
from trainer_plugins._core.stand_ins import StandIn

from .. import _made_up as made_up
from .._state import SimulatorError

_PROGRAM = re.compile(r"\b(nvidia-smi|nvcc)\b")
_CLIENTS = {  # by a part of their files' paths
    "/pynvml": "NVML",
    "/numba/cuda/": "numba.cuda",
    "/torch/utils/cpp_extension.py": "a compiled extension",
}
# These run on the CPU too, so only an error in a call that names the GPU is ours.
_WITH_A_GPU_MODE = frozenset(
    ("faiss", "cv2", "onnxruntime", "xgboost", "lightgbm", "catboost", "tensorflow", "jax")
)
_NAMES_THE_GPU = re.compile("cuda|gpu", re.IGNORECASE)


def _having_used(tool: str) -> str:
    return f"used {tool}, which knows of no simulated GPU. Check the script without that call"


def _start_a_program(
    original: Function, process: Any, args: Any, *rest: Any, **options: Any
) -> Any:
    """A job may fail in any way when it reads the program's empty answer."""
    if match := _PROGRAM.search(str(args)):
        made_up.give(made_up.Answer(_having_used(match[0]), (Exception,)))
    return original(process, args, *rest, **options)


def _read_a_profile(original: Function, *args: object, **kwargs: object) -> object:
    made_up.give(made_up.PROFILE)
    return original(*args, **kwargs)


def _offer_the_memory(original: Function, tensor: Any) -> object:
    """A library that got no answer would take the tensor for a host array, and be refused that."""
    library = calling_package(("torch", *made_up.PASSING_ON))
    if library in _WITH_A_GPU_MODE and not tensor.is_cpu:
        raise SimulatorError(f"the script has {_having_used(f'{library} on a CUDA tensor')}.")
    return original(tensor)


def step_behind(error: BaseException, frames: StackSummary) -> str | None:
    """What the job had done that a real GPU would have answered otherwise, as an `Answer` says."""
    files = [frame.filename for frame in frames]
    libraries = " ".join(filter(package_of, files))
    if client := next((name for part, name in _CLIENTS.items() if part in libraries), None):
        return _having_used(client)
    raisers = [package for package in map(package_of, files) if package not in made_up.PASSING_ON]
    # A compiled library leaves no frame. Its error has its class, or names it as lacking a name.
    owner = getattr(error, "obj", None)
    module = owner.__name__ if isinstance(owner, ModuleType) else type(error).__module__
    lines = [frame.line for frame in frames if not package_of(frame.filename)]
    for library in _WITH_A_GPU_MODE.intersection([*raisers[-1:], module.partition(".")[0]]):
        if _NAMES_THE_GPU.search(f"{error} {lines[-1:]}"):
            return _having_used(f"{library}'s own GPU code")
    answer = made_up.behind(error) if STOCK.isdisjoint(raisers[-1:]) else None
    return answer.after if answer else None


STAND_INS = (
    StandIn("subprocess:Popen.__init__", _start_a_program),
    StandIn("torch:Tensor.__cuda_array_interface__", _offer_the_memory),
    StandIn("torch.profiler:profile.events", _read_a_profile),
    StandIn("torch.profiler:profile.key_averages", _read_a_profile),
)
