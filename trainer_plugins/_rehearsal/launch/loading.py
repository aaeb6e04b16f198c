"""Loads the user's Python files in a job's process, rewritten or edited. The files stay as is."""

import __future__

import ast
import builtins
import functools
import importlib.machinery
import importlib.util
import io
import os
import sys
import tokenize
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trainer_plugins._core import stand_ins
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import package_of
from trainer_plugins._core.notes import note
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.rewritten import original_of, remember_original
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.upstream import DILLS_GLOBAL_NAMES, FINGERPRINT_PICKLER, NUMBAS_CODE

Drafts = Mapping[Path, Path]  # for a resolved source, the edited file that takes its place
Rewrite = Callable[[ast.Module, str], ast.Module]  # gets a syntax tree and its file's name
_rewrite: Rewrite | None = None
_pythons_compile: Any = compile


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
    patches.set(builtins, "compile", _compile)
    if drafts:
        patches.wrap(io, "open_code", read)
        patches.wrap(tokenize, "open", read)  # for linecache
    if sys.argv and os.path.isfile(script := sys.argv[0]) and not script.endswith(".pyc"):
        sys.path_hooks.append(functools.partial(_MainFinder, os.path.realpath(script)))
    readers = [
        StandIn(NUMBAS_CODE, lambda get_code, function: original_of(get_code(function)), True),
        StandIn(FINGERPRINT_PICKLER, _pickle_as_written, True),
        StandIn(DILLS_GLOBAL_NAMES, _read_as_written, True),
    ]
    stand_ins.install(patches, readers)


def _compile(
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`compile` itself, since a debugger, a profiler and runpy each compile the script they run."""
    caller = sys._getframe(1)
    if not dont_inherit:
        flags |= caller.f_code.co_flags & __future__.annotations.compiler_flag
    code = _pythons_compile(source, filename, mode, flags, True, *args, **kwargs)
    # What importlib compiles goes into the bytecode cache.
    is_cached = caller.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib"))
    is_text = isinstance(source, str | bytes) and mode == "exec" and isinstance(code, CodeType)
    if is_text and not is_cached and code.co_filename.endswith(".py"):
        return rewritten(code, source, flags)
    return code


def rewritten(original: CodeType, source: str | bytes, flags: int = 0) -> CodeType:
    """The code to run in place of what `source` has been compiled to."""
    if _rewrite is None or package_of(file := original.co_filename) is not None:
        return original
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The first compilation has shown them.
            tree = _rewrite(compile(source, file, "exec", flags | ast.PyCF_ONLY_AST, True), file)
            code: CodeType = compile(tree, file, "exec", flags, True)
    except (RecursionError, SyntaxError):  # Python limits how deep blocks and expressions nest.
        note(f"{file} is nested too deeply for us to follow its loops and branches")
        return original
    remember_original(code, original)
    return code


def _compile_file(path: str) -> CodeType:
    with io.open_code(os.path.abspath(path)) as file:
        source = file.read()
    return rewritten(_pythons_compile(source, path, "exec", 0, True), source)


def _pickle_as_written(
    save: Function, pickler: object, value: object, *args: Any, **kw: Any
) -> None:
    """`datasets` finds a cached `map()` by a hash of its function's code."""
    _read_as_written(functools.partial(save, pickler), value, *args, **kw)


def _read_as_written(read: Function, value: object, /, *args: Any, **kwargs: Any) -> object:
    """dill pickles each global that the code names, and rewritten code names our own state."""
    return read(original_of(value) if isinstance(value, CodeType) else value, *args, **kwargs)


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
