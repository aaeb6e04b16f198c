"""Hides the machine's own accelerators, which Trainer and accelerate would prefer to ours."""

import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from .patching import Patches

# Libraries import these whenever they are installed, and most then take torch's spare backend slot.
VENDOR_PACKAGES = (
    *("torch_npu", "torch_mlu", "torch_musa", "torch_sdaa", "torch_xla", "torch_neuronx"),
    *("torch_tpu", "habana_frameworks", "intel_extension_for_pytorch"),
)
_CACHED_ANSWER = re.compile(r"is_(torch_)?(mps|[xnht]pu|mlu|musa|sdaa|xla|neuron\w*)_available")


def hide_other_accelerators(patches: Patches) -> None:
    """Best called before torch is imported, since that loads the vendors' packages."""
    patches.set_environment("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    patches.add_finder(_NoVendorPackages())
    patches.wrap(importlib.util, "find_spec", _find_spec)
    patches.when_imported("torch", functools.partial(_hide_built_in_backends, patches))
    _forget_cached_answers()
    patches.on_undo(_forget_cached_answers)


class _NoVendorPackages:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in VENDOR_PACKAGES:
            raise ModuleNotFoundError(f"trainer-plugins hides {name} from this run", name=name)


def _find_spec(
    original: Callable[..., ModuleSpec | None], name: str, package: str | None = None
) -> ModuleSpec | None:
    return None if name.partition(".")[0] in VENDOR_PACKAGES else original(name, package)


def _hide_built_in_backends(patches: Patches, torch: ModuleType) -> None:
    for backend in (torch.backends.mps, torch.mps, torch.xpu):
        patches.set(backend, "is_available", functools.cache(lambda: False))  # Dynamo unwraps it
    for backend in (torch.mps, torch.xpu):
        patches.set(backend, "device_count", lambda: 0)


def _forget_cached_answers() -> None:
    for module in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for name, function in getattr(sys.modules.get(module), "__dict__", {}).items():
            if _CACHED_ANSWER.fullmatch(name) and hasattr(function, "cache_clear"):
                function.cache_clear()
