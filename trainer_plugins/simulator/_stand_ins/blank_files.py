"""Saves blanks as holes in a file, and maps files in place of reading them."""

import json
import os
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import psutil
import torch

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.torch_compat import leaves_of, tensors_in, without_modes

from .._memory.blanks import Layout


def _has_blanks(value: object) -> bool:
    """A whole module may hold blanks too."""
    with without_modes():
        dense = (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
        has_a_module = any(isinstance(part, torch.nn.Module) for part in leaves_of(value))
        return has_a_module or any(Layout.of(tensor).is_large for tensor in dense)


def _save(original: Callable[..., None], obj: object, *args: object, **kwargs: object) -> None:
    if not _has_blanks(obj):
        return original(obj, *args, **kwargs)
    with torch.serialization.skip_data():
        return original(obj, *args, **kwargs)


def _load(original: Function, f: object, *args: object, **kwargs: object) -> object:
    if not (isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)):
        return original(f, *args, **kwargs)
    if os.path.getsize(f) < psutil.virtual_memory().total / 2:
        return original(f, *args, **kwargs | {"mmap": True})
    with torch.serialization.skip_data():  # the system refuses to map so much
        return original(f, *args, **kwargs)


def _save_file(
    original: Callable[..., None], tensors: Any, filename: str, metadata: Any = None
) -> None:
    from safetensors.torch import save

    if not _has_blanks(tensors):
        return original(tensors, filename, metadata)
    empties = {name: torch.empty(0, dtype=t.dtype, device="cpu") for name, t in tensors.items()}
    header, end = json.loads(save(empties, metadata)[8:]), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        offsets = [end, end := end + tensor.nbytes]
        header[name] |= {"shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return None


STAND_INS = (
    StandIn("torch:save", _save),
    StandIn("torch:load", _load),
    StandIn("safetensors.torch:save_file", _save_file),
)
