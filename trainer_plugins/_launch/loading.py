"""Loads the user's Python files in a job's process, rewritten or edited. The files stay as is."""

import ast
import functools
import importlib.machinery
import importlib.util
import io
import os
import runpy
import sys
import tokenize
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .._base import stand_ins
from .._base.foreign import Function
from .._base.frames import package_of
from .._base.notes import note
from .._base.patching import Patches
from .._base.rewritten import original_of, remember_original
from .._base.stand_ins import StandIn
from .._base.upstream import FINGERPRINT_PICKLER, NUMBAS_CODE

Drafts = Mapping[Path, Path]  # for a resolved source, the edited file that takes its place
Rewrite = Callable[[ast.Module, str], ast.Module]  # gets a syntax tree and its file's name
_rewrite: Rewrite | None = None


def install(patches: Patches, rewrite: Rewrite, drafts: Drafts) -> None:
    """Call it before the script starts."""

    def read(original: Function, path: Any) -> object:
        return original(str(drafts.get(Path(path).resolve(), path)))

    def get_code(original: Function, loader: Any, name: str) -> object:
        """The user's files never use the bytecode cache, which must not get rewritten code."""
        if package_of(loader.path) is None or (drafts and Path(loader.path).resolve() in drafts):
            return _compile_file(loader.path)
        return original(loader, name)

    patches.set(sys.modules[__name__], "_rewrite", rewrite)
    patches.wrap(importlib.machinery.SourceFileLoader, "get_code", get_code)
    patches.set(runpy, "compile", compile_source)  # It runs the script in a spawned process.
    if drafts:
        patches.wrap(io, "open_code", read)
        patches.wrap(tokenize, "open", read)  # for linecache
    if sys.argv and os.path.isfile(script := sys.argv[0]) and not script.endswith(".pyc"):
        sys.path_hooks.append(functools.partial(_MainFinder, os.path.realpath(script)))
    readers = [
        StandIn(NUMBAS_CODE, lambda get_code, function: original_of(get_code(function)), True),
        StandIn(FINGERPRINT_PICKLER, _pickle_as_written, True),
    ]
    stand_ins.install(patches, readers)


def compile_source(source: str | bytes, file: str, mode: str = "exec", flags: int = 0) -> CodeType:
    """As `compile`, with the user's code rewritten."""
    original: CodeType = compile(source, file, mode, flags, dont_inherit=True)
    if _rewrite is None or package_of(file) is not None:
        return original
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The first compilation has shown them.
            tree = compile(source, file, mode, flags | ast.PyCF_ONLY_AST, dont_inherit=True)
            code: CodeType = compile(_rewrite(tree, file), file, mode, flags, dont_inherit=True)
    except (RecursionError, SyntaxError):  # Python limits how deep blocks and expressions nest.
        note(f"{file} is nested too deeply for us to follow its loops and branches")
        return original
    remember_original(code, original)
    return code


def _compile_file(path: str) -> CodeType:
    with io.open_code(os.path.abspath(path)) as file:
        return compile_source(file.read(), path)


def _pickle_as_written(
    save: Function, pickler: object, value: object, *args: Any, **kw: Any
) -> None:
    """`datasets` finds a cached `map()` by a hash of its function's code."""
    with Patches() as patches:
        if isinstance(value, FunctionType):
            patches.set(value, "__code__", original_of(value.__code__))
        save(pickler, value, *args, **kw)


class _MainFinder:
    """Python compiles its script by itself, unless a path hook takes the script for a package.

    This hook does so. The package's `__main__` module is one line, which calls `run_main`.
    """

    def __init__(self, script: str, path: str) -> None:
        if "__main__" not in sys.modules or os.path.realpath(path) != script:
            raise ImportError(f"{path} is not the script")
        self._path = path

    def find_spec(self, name: str, target: object = None) -> importlib.machinery.ModuleSpec | None:
        is_main = name == "__main__"
        return importlib.util.spec_from_loader(name, self) if is_main else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run_main()", __file__, "exec")

    def run_main(self) -> None:
        """Runs the script with the module and the search path that Python would have given it."""
        del sys.path[0]
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        main: ModuleType = sys.modules["__main__"]
        loader = importlib.machinery.SourceFileLoader("__main__", self._path)
        vars(main).update(__file__=self._path, __loader__=loader, __spec__=None, __package__=None)
        exec(_compile_file(self._path), vars(main))
