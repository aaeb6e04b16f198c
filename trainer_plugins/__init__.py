"""Find and repair device mismatches in Hugging Face Trainer and TRL runs."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ._core import pickles as _pickles

if TYPE_CHECKING:
    from IPython import InteractiveShell

    from . import alignment, losses, simulator
    from ._core.findings.errors import DeviceMismatchError
    from ._core.findings.finding import Finding
    from ._core.findings.report import Report
    from ._core.options import DevicePlacementConfig
    from ._placement.arguments import DevicePlacementArguments
    from ._placement.batch.placement import place
    from ._placement.callback import Attachment, DevicePlacementCallback, attach
    from ._placement.collator import DeviceCollator
    from ._sanity.callback import SanityCheckCallback

__version__ = "0.1.0"
__all__ = [
    "Attachment",
    "DeviceCollator",
    "DeviceMismatchError",
    "DevicePlacementArguments",
    "DevicePlacementCallback",
    "DevicePlacementConfig",
    "Finding",
    "Report",
    "SanityCheckCallback",
    "alignment",
    "attach",
    "losses",
    "place",
    "simulator",
]

# Loaded on first use, so that `--help` and the pytest plugin do not import torch.
_MODULES = _pickles.HOMES | {"attach": "_placement.callback", "place": "_placement.batch.placement"}
_sys.modules.update({f"{__name__}.{n}": _sys.modules[__name__] for n in _pickles.FORMER_MODULES})


def __getattr__(name: str) -> object:
    if name not in __all__ and name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _MODULES.get(name, "").startswith("_core"):
        # Under `check`, importing torch imports our modules, which must not be half loaded by then.
        _import_module("torch")
    module = _import_module(f".{_MODULES.get(name, name)}", __name__)
    globals()[name] = value = getattr(module, name) if name in _MODULES else module
    return value


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """`%load_ext trainer_plugins` checks each cell as it runs."""
    _import_module("._rehearsal.check.jupyter", __name__).load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    _import_module("._rehearsal.check.jupyter", __name__).unload()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
