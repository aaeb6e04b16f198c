import functools
import gc
import os
import re
import sys
import textwrap
from types import FunctionType

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

import pytest
import torch

from trainer_plugins.simulator._state import NAME, machine

pytest.register_assert_rewrite("kit")
# Asked now, since the simulator would later pass for one.
if hasattr(torch, "accelerator"):
    ACCELERATOR = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
else:  # torch is older than 2.6
    ACCELERATOR = "cuda" if torch.cuda.is_available() else None
NOT_ON_A_HOLLOW_NPU = {
    "what_needs_the_host|recurrent_module": "RNNs",
    "forgotten_teacher": "inference mode",
    r"-(bce|repeat_interleave)\]": "this operator's counts or gradients",
    r"calls_into_the_package|-attention\]": "attention, whose stand-in is no library's code",
}


def pytest_collection_modifyitems(items):
    # A process cannot go back to CUDA once the simulator has registered its backend.
    items.sort(key=lambda item: item.get_closest_marker("gpu") is None)


def pytest_collection_finish():
    gc.freeze()  # Trainer.train() collects garbage, and would walk all that has been imported


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if ACCELERATOR is None:
        pytest.skip("needs an accelerator")
    if item.get_closest_marker("cuda") and ACCELERATOR != "cuda":
        pytest.skip("needs a CUDA device")
    for pattern, what in NOT_ON_A_HOLLOW_NPU.items() if "HOLLOW_NPU" in os.environ else ():
        if re.search(pattern, item.name):
            pytest.skip(f"a hollow NPU has no values for {what}")


@pytest.fixture(params=["simulator", pytest.param("accelerator", marks=pytest.mark.gpu)])
def device(request):
    """An accelerator: the simulated one everywhere, and a real one where there is one."""
    if request.param == "accelerator":
        return torch.device(ACCELERATOR, 0)
    return request.getfixturevalue("simulated_device")


@pytest.fixture
def second_device(device):
    if getattr(torch, device.type).device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device(device.type, 1)


@pytest.fixture
def check(tmp_path):
    """Runs `check` on a script with this source. Gives the process and its findings."""
    import kit

    def run(source, *options):
        (tmp_path / "train.py").write_text(textwrap.dedent(source).lstrip())
        return kit.check(tmp_path, *options, "train.py", cwd=tmp_path)

    return run


# What the plugin and the simulator patch for the whole process, by module and class.
PATCHED = """
    torch torch:Tensor torch:autocast torch.autograd torch.overrides torch.cuda torch.distributed
    torch.serialization torch.nn:Module torch.nn:DataParallel torch.nn.functional threading:Thread
    torch.nn.parallel:DistributedDataParallel accelerate.data_loader accelerate.utils.operations
    accelerate.accelerator:Accelerator accelerate.optimizer:AcceleratedOptimizer safetensors
    transformers.trainer:Trainer transformers.training_args:TrainingArguments
    transformers.modeling_utils:PreTrainedModel transformers.trainer_callback:CallbackHandler
"""


def is_ours(value):
    value = getattr(value, "__func__", getattr(value, "fget", getattr(value, "func", value)))
    return isinstance(value, FunctionType) and "trainer_plugins" in value.__globals__["__name__"]


def process_wide_patches():
    found = {hook for hook in sys.meta_path if "trainer_plugins" in type(hook).__module__}
    found |= os.environ.keys() & {"ACCELERATE_TORCH_DEVICE", "WANDB_MODE"}
    for module, _, cls in (path.partition(":") for path in PATCHED.split()):
        if owner := sys.modules.get(module):
            attributes = vars(getattr(owner, cls) if cls else owner)
            kinds = FunctionType, classmethod, staticmethod, property, functools.partial
            found |= {
                (module, cls, name, value)
                for name, value in attributes.items()
                if type(value) in kinds and is_ours(value)
            }
    return found


@pytest.fixture(autouse=True)
def no_leaked_state():
    before, was_registered = process_wide_patches(), hasattr(torch, NAME)
    yield
    leaked = process_wide_patches() - before
    if not was_registered:  # the simulator's backend, which torch cannot unregister
        leaked = {patch for patch in leaked if "_engine_run_backward" not in str(patch)}
    assert not leaked
    assert not torch.overrides._get_current_function_mode_stack()
    assert not machine.devices
