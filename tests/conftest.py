import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

import pytest
import torch

from trainer_plugins.simulator._state import machine

pytest.register_assert_rewrite("kit")


def pytest_collection_modifyitems(items):
    # A process cannot go back to CUDA once the simulator has registered its backend.
    items.sort(key=lambda item: item.get_closest_marker("gpu") is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """An accelerator: the simulated one everywhere, and a real one where there is one."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    return request.getfixturevalue("simulated_device")


@pytest.fixture
def second_device(device):
    if getattr(torch, device.type).device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device(device.type, 1)


@pytest.fixture(autouse=True)
def no_leaked_state():
    zero_grad = torch.nn.Module.zero_grad
    yield
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch.nn.Module.zero_grad is zero_grad
    assert not machine.devices
