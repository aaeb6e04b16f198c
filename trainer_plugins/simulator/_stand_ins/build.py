"""Answers a job's questions about torch's build as a CUDA build does.

A job may choose its precision or its kernels by these answers, and then has to take the branch that
it takes on a GPU. torch itself still gets the truth, or it would call a library that is not there.
"""

import functools
import sys
from types import FrameType, ModuleType

import torch

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames, package_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import StandIn

# These are the answers of torch 2.14 for CUDA 13.0.
_CUDA = "13.0"
_ANSWERS = {
    "torch.backends.cuda:is_built": True,
    # torch 2.13 puts a proxy in the place of this module, which it keeps as `m`.
    "torch.backends.cudnn:m.is_available": True,
    "torch.backends.cudnn:m.version": 92400,
    "torch.cuda.nccl:version": (2, 30, 7),
    "torch.cuda:get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
}


def _answer(answer: object, original: Function) -> object:
    caller = next(f for f in frames() if package_of(f.f_code.co_filename) != "trainer_plugins")
    return original() if _must_know(caller) else answer


def _must_know(caller: FrameType) -> bool:
    """DDP only compares versions, before it allows a hook that sends bfloat16."""
    module = caller.f_globals.get("__name__", "")
    return module.partition(".")[0] == "torch" and module != "torch.nn.parallel.distributed"


class _Version(ModuleType):
    """Becomes the class of `torch.version`, whose `cuda` then depends on who reads it."""

    @property
    def cuda(self) -> str | None:
        return vars(self)["cuda"] or (None if _must_know(sys._getframe(1)) else _CUDA)


def show_a_cuda_version(patches: Patches) -> None:
    patches.set(torch.version, "__class__", _Version)


STAND_INS = [StandIn(name, functools.partial(_answer, value)) for name, value in _ANSWERS.items()]
