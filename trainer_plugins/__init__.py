"""Find and repair device mismatches in Hugging Face Trainer and TRL runs."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ._base import pickles as _pickles

if TYPE_CHECKING:
    from IPython import InteractiveShell

    from . import alignment, losses, simulator
    from ._arguments import DevicePlacementArguments
    from ._base.options import DevicePlacementConfig
    from ._batch.placement import place
    from ._callback import Attachment, DevicePlacementCallback, attach
    from ._collator import DeviceCollator
    from ._findings.errors import DeviceMismatchError
    from ._findings.finding import Finding
    from ._findings.report import Report
    from ._sanity import SanityCheckCallback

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
_MODULES = _pickles.HOMES | {"attach": "_callback", "place": "_batch.placement"}
_sys.modules.update({f"{__name__}.{n}": _sys.modules[__name__] for n in _pickles.FORMER_MODULES})


def __getattr__(name: str) -> object:
    if name not in __all__ and name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _MODULES.get(name, "").startswith(("_base", "_findings")):
        # Under `check`, importing torch imports our modules, which must not be half loaded by then.
        _import_module("torch")
    module = _import_module(f".{_MODULES.get(name, name)}", __name__)
    globals()[name] = value = getattr(module, name) if name in _MODULES else module
    return value


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """`%load_ext trainer_plugins` checks each cell as it runs."""
    _import_module("._check.jupyter", __name__).load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    _import_module("._check.jupyter", __name__).unload()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
