"""Sends the libraries that open files from native code through the overlay."""

import functools
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import owner_and_name

from .files import is_path, locate
from .overlay import Overlay

_SECOND, _FOLDER = "the next argument", "a folder to write in"
_KEYWORDS = "f filename path where source sink dest database output_file folder".split()  # noqa: SIM905
# Each function, the position of its path, and its mode as for open().
_FUNCTIONS = {
    "importlib.machinery:SourceFileLoader.path_stats": (1, "r"),
    "_io:open_code": (0, "r"),
    "torch:_C.PyTorchFileWriter.__init__": (1, "w"),
    "torch:_C.PyTorchFileReader.__init__": (1, "r"),
    "torch.serialization:save": (1, "w"),
    "torch.serialization:load": (0, "r"),
    "torch.jit._serialization:save": (1, "w"),
    "torch.jit._serialization:load": (0, "r"),
    "torch.jit._script:RecursiveScriptModule.save": (1, "w"),
    "safetensors:serialize_file": (1, "w"),
    "safetensors:safe_open": (0, "r"),
    "tokenizers:Tokenizer.save": (1, "w"),
    "tokenizers:Tokenizer.from_file": (0, "r"),
    "tokenizers:models.Model.save": (1, _FOLDER),
    "sentencepiece:SentencePieceProcessor.LoadFromFile": (1, "r"),
    "sqlite3.dbapi2:connect": (0, "+"),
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
    "pyarrow.csv:CSVWriter.__init__": (1, "w"),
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
    overlay: Overlay, position: int, mode: str, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    if mode == _SECOND:
        mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")

    def found(path: object) -> object:
        text = os.fsdecode(path) if is_path(path) else ""
        if uri := re.fullmatch(r"file:(?://(?=/))?([^:?][^?]*)(\?.*)?", text):  # SQLite's
            how = "r" if re.search("mode=(ro|memory)", text) else mode
            return f"file:{quote(locate(overlay, unquote(uri[1]), how))}{uri[2] or ''}"
        if text.startswith((":", "file:")) or "://" in text:  # a URL, or SQLite's :memory:
            return path
        if mode == _FOLDER and text:
            return os.path.dirname(locate(overlay, os.path.join(text, "any"), "w"))
        return locate(overlay, path, mode)

    if len(args) > position:
        return original(*args[:position], found(args[position]), *args[position + 1 :], **kwargs)
    paths = {key: found(kwargs[key]) for key in _KEYWORDS if key in kwargs}
    return original(*args, **kwargs | paths)


def _wrap(patches: Patches, path: str, around: Callable[..., object], module: ModuleType) -> None:
    owner, name = owner_and_name(module, path)
    if (stock := getattr(owner, name, None)) is not None:  # else this version lacks it
        patches.wrap(owner, name, around)
        if owner is module:  # other modules may have imported it by name already
            patches.set_in_all_modules(name, stock, getattr(owner, name))


def _divert_arrow_files(patches: Patches, overlay: Overlay, pyarrow: Any) -> None:
    class OSFile(pyarrow.OSFile):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return _divert(overlay, 0, _SECOND, cls.__mro__[1], *args, **kwargs)

    patches.set(pyarrow, "OSFile", OSFile)
