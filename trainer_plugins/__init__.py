"""Find and repair device mismatches in Hugging Face Trainer and TRL runs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import alignment, losses, simulator
    from ._callback import DevicePlacementCallback, attach
    from ._collator import DeviceCollator
    from ._config import DevicePlacementArguments, DevicePlacementConfig
    from ._placement import place
    from ._report import DeviceMismatchError

__version__ = "0.1.0"
__all__ = [
    "DeviceCollator",
    "DeviceMismatchError",
    "DevicePlacementArguments",
    "DevicePlacementCallback",
    "DevicePlacementConfig",
    "alignment",
    "attach",
    "losses",
    "place",
    "simulator",
]

# Loaded on first use, so that `--help` and the pytest plugin do not import torch.
_HOMES = {
    "DeviceCollator": "_collator",
    "DeviceMismatchError": "_report",
    "DevicePlacementArguments": "_config",
    "DevicePlacementCallback": "_callback",
    "DevicePlacementConfig": "_config",
    "attach": "_callback",
    "place": "_placement",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _import_module(f".{_HOMES.get(name, name)}", __name__)
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
