"""Small packages that take the place of those that need a GPU, installed or not.

Each is one flat module here, which all its listed submodules show.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from ...._base.foreign import Function
from ...._base.frames import STOCK, frames, package_of
from ...._base.patching import Patches
from ...._base.stand_ins import STOOD_IN_PACKAGES as _PACKAGES

# The libraries that we plug into would take other paths if they found these.
_HIDDEN = ("deepspeed", "flash_attn", "liger_kernel", "vllm", "triton")


class NotStoodIn(AttributeError):
    """The real package may have the name."""


def hide_gpu_packages(patches: Patches) -> None:
    patches.wrap(importlib.util, "find_spec", _find_spec)


def stand_in_for_packages(patches: Patches) -> None:
    patches.add_finder(_Finder())
    patches.wrap(importlib.metadata, "version", _version)


def _find_spec(original: Function, name: str, *args: object, **kwargs: object) -> object:
    if name in _HIDDEN:
        callers = (package_of(frame.f_code.co_filename) for frame in frames())
        if next(caller for caller in callers if caller != "trainer_plugins") in STOCK:
            return None
    return original(name, *args, **kwargs)


def _version(original: Callable[[str], str], distribution_name: str) -> str:
    package = _PACKAGES.get(distribution_name.replace("-", "_"))
    return package[0] if package else original(distribution_name)


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, submodule = name.partition(".")
        if package not in _PACKAGES or (submodule and submodule not in _PACKAGES[package][1]):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        version = _PACKAGES[module.__name__.partition(".")[0]][0]
        vars(module).update(
            __version__=version, __getattr__=functools.partial(_look_up, module.__name__)
        )


def _look_up(module: str, name: str) -> object:
    package, _, submodule = f"{module}.{name}".partition(".")
    if submodule in _PACKAGES[package][1]:
        return importlib.import_module(f"{module}.{name}")
    if not name.startswith("_"):
        with contextlib.suppress(AttributeError):
            return getattr(importlib.import_module(f"{__name__}.{package}"), name)
    raise NotStoodIn(f"the stand-in for {package} has no {name}")
