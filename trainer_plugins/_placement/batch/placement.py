"""Puts every tensor of a batch where it belongs."""

import copy
import dataclasses
import fnmatch
import functools
import re
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer_plugins._core.options import as_patterns

from .kept import KeptTensor, kept

Batch = TypeVar("Batch")
MAX_DEPTH = 100
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_NAMESPACES = (SimpleNamespace, Namespace)
# Ascend's attention kernels read these on the host.
_KEPT_ON_NPU = ("cu_seq_lens*",)


def place(
    batch: Batch, device: torch.device | str | int, keep_on_host: Iterable[str] = ()
) -> Batch:
    """Return `batch` with every tensor on `device`, leaving the original as it is.

    Container types, dtypes and shared references survive. A key or field whose name matches a
    glob in `keep_on_host` is on the host in the result, with all that it holds. A glob that starts
    with "!" exempts the names that it matches.
    """
    return Placer(device, as_patterns(keep_on_host) if keep_on_host != () else ()).place(batch)


@functools.lru_cache(maxsize=64)
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    kept = "|".join(fnmatch.translate(p) for p in patterns if not p.startswith("!")) or "(?!)"
    exceptions = "".join(f"(?!{fnmatch.translate(p[1:])})" for p in patterns if p.startswith("!"))
    return re.compile(f"{exceptions}(?:{kept})").match


def keeps(patterns: tuple[str, ...], key: str) -> bool:
    return bool(_matcher(patterns)(key))


def kept_patterns(device: torch.device, patterns: tuple[str, ...]) -> tuple[str, ...]:
    return patterns + _KEPT_ON_NPU if device.type == "npu" else patterns


# Where in a batch a tensor is. HIDDEN: in a container that accelerate and Trainer do not open.
ORDINARY, HIDDEN, KEPT = range(3)
_HOST = torch.device("cpu")


class Placer:
    """One walk over one batch. Tensors in the given `zones` go to `device`, kept ones to the host.

    With `protect`, kept tensors also resist the moves that a trainer makes later.
    """

    __slots__ = (
        *("_copies", "_device", "_matches", "_non_blocking", "_protect", "_zones"),
        *("left_behind", "hiding_places"),
    )

    def __init__(
        self,
        device: torch.device | str | int,
        patterns: tuple[str, ...],
        *,
        zones: tuple[int, ...] = (ORDINARY, HIDDEN),
        non_blocking: bool = False,
        protect: bool = False,
    ) -> None:
        self._device = device = device if type(device) is torch.device else torch.device(device)
        patterns = kept_patterns(device, patterns)
        self._matches = _matcher(patterns) if patterns else None
        # Reading a non-blocking copy on the host would race with it.
        self._non_blocking = non_blocking and device.type != "cpu"
        self._zones, self._protect = zones, protect
        self._copies: dict[Any, tuple[Any, Any]] = {}
        self.left_behind: list[Tensor] = []  # hidden tensors that had to move
        self.hiding_places: list[str] = []  # the types of their containers

    def place(self, batch: Any) -> Any:
        return self._visit(batch, ORDINARY, 0)

    def _move(self, tensor: Tensor, zone: int) -> Tensor:
        if zone == KEPT:
            return kept(tensor) if self._protect else tensor.cpu()
        if zone not in self._zones or type(tensor) is KeptTensor:
            return tensor
        moved = tensor.to(self._device, non_blocking=self._non_blocking)
        if zone == HIDDEN and moved is not tensor:
            self.left_behind.append(tensor)
        return moved

    def _visit(self, value: Any, zone: int, depth: int) -> object:
        kind = type(value)
        if kind in _ATOMS:
            return value
        key = id(value) if zone in self._zones else (id(value), zone)
        if key in self._copies:
            return self._copies[key][1]
        if kind is dict and depth <= MAX_DEPTH:
            result: Any = self._named(value.items(), zone, depth)
        elif isinstance(value, Tensor):
            result = self._move(value, zone)
        elif depth > MAX_DEPTH:
            raise ValueError(
                f"The batch contains itself, or nests more than {MAX_DEPTH} levels deep (at a "
                f"{kind.__name__}). Remove the reference from what the collator returns."
            )
        elif kind is list:
            result = self._each(value, zone, depth)
        else:
            result = self._rebuilt(value, zone, depth)
        self._copies[key] = value, result  # holds `value`, so that its id is not used again
        return result

    def _each(self, items: Iterable[object], zone: int, depth: int) -> list[Any]:
        visit, depth = self._visit, depth + 1
        return [item if type(item) in _ATOMS else visit(item, zone, depth) for item in items]

    def _named(
        self, items: Iterable[tuple[object, object]], zone: int, depth: int
    ) -> dict[Any, Any]:
        placed, copies, matches = {}, self._copies, self._matches
        is_plain = zone == ORDINARY and zone in self._zones and not self._non_blocking
        for name, item in items:
            if matches and self._is_kept(name):
                placed[name] = self._visit(item, KEPT, depth + 1)
            elif is_plain and type(item) is Tensor and id(item) not in copies:
                placed[name] = moved = item.to(self._device)  # most of any batch, so without calls
                copies[id(item)] = item, moved
            else:
                placed[name] = self._visit(item, zone, depth + 1)
        return placed

    def _is_kept(self, name: object) -> bool:
        return bool(self._matches and isinstance(name, str) and self._matches(name))

    def _rebuilt(self, value: Any, zone: int, depth: int) -> Any:
        # An object's own `.to` knows best, as PackedSequence's does. But that of BatchEncoding
        # and its kin misses nested values.
        if not isinstance(value, type | dict | UserDict) and callable(getattr(value, "to", None)):
            return self._call_own_to(value, zone)
        if isinstance(value, Mapping):
            return with_items(value, self._named(value.items(), zone, depth))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = self._named(zip(value._fields, value, strict=True), zone, depth)
            return with_items(value, fields.values())
        if isinstance(value, tuple | list):
            return with_items(value, self._each(value, zone, depth))
        zone, known = max(zone, HIDDEN), len(self.left_behind)
        if isinstance(value, deque | UserList | set | frozenset):
            result = with_items(value, self._each(value, zone, depth))
        elif isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(type(value)):
            before = _attributes(value)
            after = self._named(before.items(), zone, depth)
            changed = {name: item for name, item in after.items() if item is not before[name]}
            result = _with_attributes(value, changed) if changed else value
        else:
            return value
        if len(self.left_behind) > known:
            self.hiding_places.append(type(value).__name__)
        return result

    def _call_own_to(self, value: Any, zone: int) -> Any:
        if zone != KEPT and zone not in self._zones and self._matches is None:
            return value
        tensors = {n: t for n, t in _attributes(value).items() if isinstance(t, Tensor)}
        held = {name: kept(tensor) for name, tensor in tensors.items() if self._is_kept(name)}
        duplicate = _with_attributes(value, held)  # many a `.to` works in place
        if zone != KEPT and zone not in self._zones:
            return duplicate
        if zone == HIDDEN and self._device != _HOST:
            self.left_behind += [t for n, t in tensors.items() if t.is_cpu and n not in held]
        moved = duplicate.to(_HOST if zone == KEPT else self._device)
        return duplicate if moved is None else moved


def with_items(container: Any, items: Any) -> Any:
    """A container of the same type and settings, such as `maxlen`, that holds `items`."""
    if isinstance(container, dict | UserDict):  # their copies are known to have their own store
        duplicate: Any = copy.copy(container)
        for name, item in items.items():
            duplicate[name] = item
        return duplicate
    if isinstance(container, list | deque | UserList):
        duplicate = copy.copy(container)
        duplicate.clear()
        duplicate.extend(items)
        return duplicate
    if hasattr(container, "_make"):
        return container._make(items)
    return type(container)(items)


def _attributes(value: object) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    slots = {f.name: getattr(value, f.name) for f in fields if hasattr(value, f.name)}
    return slots | getattr(value, "__dict__", {})


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    if isinstance(value, tuple):
        return value
    duplicate = copy.copy(value)
    for name, item in attributes.items():
        object.__setattr__(duplicate, name, item)  # gets past `frozen`
    return duplicate
