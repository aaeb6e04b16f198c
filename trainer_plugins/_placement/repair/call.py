"""Represents a torch call, and the plan that moves some of its tensors before it runs."""

from typing import Any, NamedTuple

import torch

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.torch_compat import sparse_indices, sparse_values, version_of


class Slot(NamedTuple):
    """An argument's position or keyword, and the index within it if it is a list."""

    key: int | str
    index: int | None = None  # type: ignore[assignment]


class Call(NamedTuple):
    """A torch function and its arguments, before it runs."""

    func: Method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def _values(self) -> dict[Any, Any]:
        return dict(enumerate(self.args)) | self.kwargs

    def tensors(self) -> dict[Slot, torch.Tensor]:
        found = {}
        for key, value in self._values().items():
            if isinstance(value, torch.Tensor):
                found[Slot(key)] = value
            elif isinstance(value, list | tuple):
                for index, item in enumerate(value):
                    if isinstance(item, torch.Tensor):
                        found[Slot(key, index)] = item
        return found

    def replacing(self, tensors: dict[Slot, torch.Tensor]) -> "Call":
        values, lists = self._values(), dict[int | str, list[Any]]()
        for (key, index), tensor in tensors.items():
            if index is None:
                values[key] = tensor
            else:
                if key not in lists:
                    lists[key] = list(values[key])
                lists[key][index] = tensor
        for key, items in lists.items():
            values[key] = items if isinstance(values[key], list) else tuple(items)
        args = tuple(values.pop(position) for position in range(len(self.args)))
        return Call(self.func, args, values)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)


class Plan(NamedTuple):
    """How to make a call acceptable to the device."""

    kind: Kind
    operation: str
    operands: dict[Slot, torch.Tensor]  # those that the device cares about
    moves: dict[Slot, torch.device]
    copy_back: tuple[Slot, ...] = ()  # moved operands that it writes to, leaving no trace
    result_device: torch.device | None = None
    is_in_replica: bool = False

    def bytes_moved(self) -> int:
        tensors = {id(self.operands[slot]): self.operands[slot] for slot in self.moves}
        return sum(map(size_in_bytes, tensors.values()))

    def move(self) -> dict[Slot, torch.Tensor]:
        copies: dict[tuple[int, torch.device], torch.Tensor] = {}
        moved = {}
        for slot, device in self.moves.items():
            key = id(self.operands[slot]), device  # A tensor that is passed twice stays one tensor.
            if key not in copies:
                copies[key] = self.operands[slot].to(device)
            moved[slot] = copies[key]
        return moved

    def run(self, call: Call) -> Any:
        """Run `call` on moved operands, and take what it writes to them back to the caller's."""
        moved = self.move()
        versions = list(map(_version, moved.values()))
        result = call.replacing(moved).run()
        originals = {}
        for (slot, copy), version in zip(moved.items(), versions, strict=True):
            if slot.key == "out" or _version(copy) != version:
                originals[id(copy)] = original = self.operands[slot]
                with torch.no_grad():
                    if original.shape != copy.shape:
                        original.resize_(copy.shape)
                    original.copy_(copy)
        self.write_back(moved)
        if originals and isinstance(result, tuple | list):
            return type(result)([originals.get(id(item), item) for item in result])
        if self.result_device is not None:
            return result.to(self.result_device)
        return originals.get(id(result), result)

    def write_back(self, moved: dict[Slot, torch.Tensor]) -> None:
        for slot in self.copy_back:  # through `.data`, as the call itself would go unrecorded
            self.operands[slot].data.copy_(moved[slot].data)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def size_in_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        return size_in_bytes(sparse_indices(tensor)) + size_in_bytes(sparse_values(tensor))
    return tensor.numel() * tensor.element_size()
