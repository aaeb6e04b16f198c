"""pytest loads this in every project that has the package installed, so it imports nothing else."""

from collections.abc import Iterator
from typing import Any

import pytest


@pytest.fixture
def simulated_device() -> Iterator[Any]:
    """A `torch.device` that refuses what CUDA refuses. Trainers built in the test use it."""
    from .simulator import simulate

    with simulate() as device:
        yield device
