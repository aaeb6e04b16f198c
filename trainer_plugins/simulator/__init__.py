"""A simulated accelerator: it computes on host memory and refuses what CUDA refuses."""

from ._session import simulate
from ._state import SimulatorError, counts

__all__ = ["SimulatorError", "counts", "simulate"]
