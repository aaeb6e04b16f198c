"""Sends the libraries that open files from native code through the overlay."""

import functools
import os
from collections.abc import Callable
from typing import Any

from ..._base.patching import Patches
from .files import is_path, locate, resolved, stock_functions
from .overlay import Overlay

_WEIGHTS, _SECOND = "weights", "second"
_KEYWORDS = ("f", "filename", "path", "where", "source", "sink", "dest", "database", "output_file")
# Each function, the position of its path, and its mode as for open().
_FUNCTIONS = {
    "torch.serialization:save": (1, _WEIGHTS),
    "torch.serialization:load": (0, "r"),
    "torch.jit._serialization:save": (1, _WEIGHTS),
    "torch.jit._serialization:load": (0, "r"),
    "torch.jit._script:RecursiveScriptModule.save": (1, _WEIGHTS),
    "safetensors:serialize_file": (1, _WEIGHTS),
    "safetensors:safe_open": (0, "r"),
    "tokenizers:Tokenizer.save": (1, "w"),
    "tokenizers:Tokenizer.from_file": (0, "r"),
    "sentencepiece:SentencePieceProcessor.LoadFromFile": (1, "r"),
    "sqlite3:connect": (0, "+"),
    "pyarrow:output_stream": (0, "w"),
    "pyarrow:input_stream": (0, "r"),
    "pyarrow:create_memory_map": (0, "w"),
    "pyarrow.ipc:RecordBatchFileWriter.__init__": (1, "w"),
    "pyarrow.ipc:RecordBatchStreamWriter.__init__": (1, "w"),
    "pyarrow.ipc:RecordBatchFileReader.__init__": (1, "r"),
    "pyarrow.ipc:RecordBatchStreamReader.__init__": (1, "r"),
    "pyarrow.parquet.core:ParquetWriter.__init__": (1, "w"),
    "pyarrow.parquet.core:ParquetFile.__init__": (1, "r"),
    "pyarrow.parquet.core:ParquetDataset.__init__": (1, "r"),
    "pyarrow.feather:write_feather": (1, "w"),
    "pyarrow.feather:read_table": (0, "r"),
    "pyarrow.csv:write_csv": (1, "w"),
    "pyarrow.csv:read_csv": (0, "r"),
    # These take a mode after the path.
    "pyarrow:memory_map": (0, _SECOND),
    "h5py._hl.files:File.__init__": (1, _SECOND),
}


def divert_native_code(patches: Patches, overlay: Overlay) -> None:
    for target, how in _FUNCTIONS.items():
        module, _, path = target.partition(":")
        around = functools.partial(_divert, overlay, *how)
        patches.when_imported(module, functools.partial(_wrap, patches, path, around))
    patches.when_imported("pyarrow", functools.partial(_divert_arrow_files, patches, overlay))


def _divert(
    overlay: Overlay,
    position: int,
    mode: str,
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if mode == _SECOND:
        mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")

    def found(path: Any) -> Any:
        if is_path(path) and (os.fsdecode(path).startswith((":", "file:")) or "://" in str(path)):
            return path  # a URL, or SQLite's :memory:
        if mode != _WEIGHTS:
            return locate(overlay, path, mode)
        if not is_path(path) and is_path(name := getattr(path, "name", None)):
            with stock_functions():  # an open file, which can only be deleted afterwards
                overlay.to_write(resolved(name), divert=True)
        return locate(overlay, path, "w", divert=True)

    if len(args) > position:
        return original(*args[:position], found(args[position]), *args[position + 1 :], **kwargs)
    return original(
        *args, **kwargs | {key: found(kwargs[key]) for key in _KEYWORDS if key in kwargs}
    )


def _wrap(patches: Patches, path: str, around: Callable[..., Any], module: Any) -> None:
    cls, _, name = path.rpartition(".")
    owner = getattr(module, cls, None) if cls else module
    if (stock := getattr(owner, name, None)) is not None:  # else this version lacks it
        patches.wrap(owner, name, around)
        if not cls:  # in a notebook, other modules may have imported it by name already
            patches.set_in_all_modules(name, stock, getattr(owner, name))


def _divert_arrow_files(patches: Patches, overlay: Overlay, pyarrow: Any) -> None:
    class OSFile(pyarrow.OSFile):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return _divert(overlay, 0, _SECOND, cls.__mro__[1], *args, **kwargs)

    patches.set(pyarrow, "OSFile", OSFile)
