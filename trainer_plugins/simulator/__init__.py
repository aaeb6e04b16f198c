"""A simulated accelerator: it computes on host memory and refuses what CUDA refuses."""

import torch as _torch  # noqa: F401 (first: under `check`, that imports the modules below)

from ._session import simulate
from ._state import SimulatorError, counts

__all__ = ["SimulatorError", "counts", "simulate"]
