"""Has a job's Python processes run edited sources, while the files stay as they are."""

import importlib.machinery
import io
import os
import sys
import tokenize
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from .._base.foreign import Function
from .._base.patching import Patches

Drafts = Mapping[Path, Path]  # for a resolved source, the file that takes its place


def install(patches: Patches, drafts: Drafts) -> None:
    """Call it before the script starts."""

    def read(original: Function, path: Any) -> object:
        return original(str(drafts.get(Path(path).resolve(), path)))

    def get_code(original: Function, loader: Any, name: str) -> object:
        if (draft := drafts.get(Path(loader.path).resolve())) is None:
            return original(loader, name)
        return loader.source_to_code(draft.read_bytes(), loader.path)

    if sys.argv and Path(sys.argv[0]).resolve() in drafts:  # which Python would read by itself
        options = sys.orig_argv[: -len(sys.argv)]
        start = f"from {__name__} import run_script; run_script()"
        os.execv(sys.executable, [*options, "-c", start, *sys.argv])
    patches.wrap(io, "open_code", read)  # for runpy
    patches.wrap(tokenize, "open", read)  # for linecache
    patches.wrap(importlib.machinery.SourceFileLoader, "get_code", get_code)


def run_script() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))
