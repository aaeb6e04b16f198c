"""Lists the stand-ins for other libraries' GPU code, in the order in which they see a call."""

import functools

import torch

from trainer_plugins._core.patching import Patches

from . import (
    attention,
    build,
    cudnn,
    devices,
    driver,
    flex,
    kernels,
    quantisation,
    sharding,
    unsupported,
)
from .packages import hide_gpu_packages
from .safe_open import stand_in_for_safe_open

ALWAYS = (*attention.STAND_INS, *devices.STAND_INS)
_AS_ON_CUDA = (*build.STAND_INS, *cudnn.STAND_INS, *driver.STAND_INS, *flex.STAND_INS)
UNDER_DISGUISE = (*ALWAYS, *_AS_ON_CUDA, *unsupported.STAND_INS)
# These change a job's numbers and its saved weights, so only `check` has them.
_BEFORE_THE_REST = (*sharding.STAND_INS, *kernels.STAND_INS)
FOR_CHECK = (*_BEFORE_THE_REST, *ALWAYS, *quantisation.STAND_INS, *_AS_ON_CUDA)


def prepare_libraries(patches: Patches, device: torch.device) -> None:
    """The changes that are not a wrapped function."""
    patches.set_environment("ACCELERATE_TORCH_DEVICE", str(device))
    patches.set_environment("USE_HUB_KERNELS", "0")  # they reject a device type they do not know
    if device.type == "cuda":
        hide_gpu_packages(patches)
        build.show_a_cuda_version(patches)
    devices.forget_accelerate_state()
    patches.on_undo(devices.forget_accelerate_state)
    patches.when_imported("safetensors", functools.partial(stand_in_for_safe_open, patches))
