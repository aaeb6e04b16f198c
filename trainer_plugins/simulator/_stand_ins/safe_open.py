"""Lets safetensors load onto the simulated device."""

from types import ModuleType
from typing import Any

import torch

from trainer_plugins._core.patching import Patches

from .._disguise import translate


class _SafeOpen:
    """Reads on the host and uploads: safetensors accepts only device names that it knows."""

    def __init__(self, file: Any, device: object) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_SafeOpen":
        self._file.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._file[index].to(self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self._device) for name, tensor in self._file.get_tensors().items()}

    def get_slice(self, name: str) -> "_SafeOpen":
        return _SafeOpen(self._file.get_slice(name), self._device)


def stand_in_for_safe_open(patches: Patches, module: ModuleType) -> None:
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if device is None or str(device) == "cpu":
            return stock(filename, framework, "cpu", **kwargs)
        return _SafeOpen(stock(filename, framework, "cpu", **kwargs), translate(device))

    stock = module.safe_open
    patches.set_in_all_modules("safe_open", stock, safe_open)
