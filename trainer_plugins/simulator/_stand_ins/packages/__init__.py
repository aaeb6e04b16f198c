"""Puts small packages in the place of those that need a GPU, whether installed or not.

Each has one flat namespace here, which all its submodules show. One that is not listed comes from
the real package, if that is installed. Any name imports, and only its use is refused.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import STOCK, calling_package
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import STOOD_IN_PACKAGES as _PACKAGES

from ..._state import machine


class NotStoodIn(AttributeError):
    """The real package may have the name."""


def hide_gpu_packages(patches: Patches) -> None:
    """From libraries that look for one, and would take another path if they found it."""
    patches.wrap(importlib.util, "find_spec", _find_spec)


def stand_in_for_packages(patches: Patches) -> None:
    patches.add_finder(_Finder())
    sys.meta_path.append(versions := _Versions())
    patches.on_undo(sys.meta_path.remove, versions)
    # Some models take flash attention unasked, with kernels that the stand-in lacks.
    patches.set(machine, "offered_packages", _PACKAGES.keys() - {"flash_attn"})


def is_installed(package: str) -> bool:
    return bool(_real_folders(package))


def announce(package: str, how: str) -> None:
    """Say that the job uses a package, and `how` that runs here."""
    known = _PACKAGES[package]
    missing = None if is_installed(package) else package.replace("_", "-")
    detail(f"{known.name} {how}", stand_in=known.name, missing=missing)


class _Lacking(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _not_stood_in(cls.__module__, f"{cls.__name__}.{name}")


@functools.cache
def _not_stood_in(package: str, name: str) -> type:
    """A library may import it, and subclass it, before it knows whether the job needs it."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise NotStoodIn(f"the stand-in for {package} has no {name}")

    return _Lacking(name, (), {"__new__": refuse, "__module__": package})


def offer_flash_attention() -> None:
    """transformers' models take it unasked if they find it, so they do only once the job has."""
    if machine.offered_packages:
        machine.offered_packages.add("flash_attn")


def _find_spec(original: Function, name: str, *args: object, **kwargs: object) -> object:
    if (name in _PACKAGES or name == "triton") and name not in machine.offered_packages:
        caller = calling_package()
        # Under `check`, and for Triton, only the stock libraries are misled. Else any library is.
        is_for_stock_alone = name == "triton" or machine.offered_packages
        if caller in STOCK or (caller and not is_for_stock_alone):
            return None
    return original(name, *args, **kwargs)


@functools.cache
def _real_folders(package: str) -> list[str]:
    spec = PathFinder.find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def _is_listed(module: str) -> bool:
    package, _, submodule = module.partition(".")
    return package in _PACKAGES and bool(
        not submodule or re.fullmatch(_PACKAGES[package].submodules, submodule, re.VERBOSE)
    )


class _Finder:
    """Imports a stood-in package or submodule as an empty module that looks its names up here."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if not _is_listed(name) and (package not in _PACKAGES or is_installed(package)):
            return None
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.submodule_search_locations = [os.path.join(f, *parts) for f in _real_folders(package)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        version = importlib.metadata.version(module.__name__.partition(".")[0])
        look_up = functools.partial(_look_up, module.__name__)
        vars(module).update(__version__=version, __getattr__=look_up)


def _look_up(module: str, name: str) -> object:
    package = module.partition(".")[0]
    if _is_listed(f"{module}.{name}"):
        return importlib.import_module(f"{module}.{name}")
    if not name.startswith("__"):
        with contextlib.suppress(AttributeError):
            return getattr(importlib.import_module(f"{__name__}.{package}"), name)
    # Python then imports a submodule of that name from the real package.
    if name.startswith("_") or PathFinder.find_spec(name, sys.modules[module].__path__):
        raise NotStoodIn(f"the stand-in for {package} has no {name}")
    return _not_stood_in(package, name)


class _Distribution(importlib.metadata.Distribution):
    """Gives `importlib.metadata` the version of a stood-in package that is not installed."""

    def __init__(self, package: str) -> None:
        name, version = package.replace("_", "-"), _PACKAGES[package].version
        self._files = {"METADATA": f"Name: {name}\nVersion: {version}\n", "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: "str | os.PathLike[str]") -> Path:
        return Path(path)


class _Versions:
    """Asked last, so that an installed package keeps its own version."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context
    ) -> Iterator[_Distribution]:
        if context.path == sys.path:
            for package in _PACKAGES:
                if (context.name or package).lower().replace("-", "_") == package:
                    yield _Distribution(package)
