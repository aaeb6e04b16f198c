"""Chooses the `device_map` for a model whose weights are made up."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from trainer_plugins._core.notes import note
from trainer_plugins._core.ranks import own_ranks

from .._state import machine


def simulable_device_map(model: nn.Module, asked: object) -> object:
    if isinstance(asked, dict):  # there is no file for "disk" to map
        return {name: "cpu" if place == "disk" else place for name, place in asked.items()}
    if asked not in ("auto", "balanced", "balanced_low_0", "sequential"):
        return asked
    if asked != "sequential" and (machine.offers_data_parallel or own_ranks()):
        return _spread(model)
    if asked != "sequential":  # as Trainer sees one GPU unless it is told of more
        note(f"device_map={asked!r} stays on one GPU; --devices 2 splits the model")
    return {"": 0}


def _spread(model: nn.Module) -> dict[str, int]:
    """By the count of layers: the sizes of a shrunk model say nothing of the real one's."""
    units = dict(_units(model, ""))
    owners: dict[int, int] = {}  # tied weights stay together
    places = {}
    for position, (name, tensors) in enumerate(units.items()):
        default = position * machine.devices // len(units)
        places[name] = next((owners[id(t)] for t in tensors if id(t) in owners), default)
        owners |= dict.fromkeys(map(id, tensors), places[name])
    return places


def _units(module: nn.Module, prefix: str) -> Iterator[tuple[str, list[Any]]]:
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    yield from ((prefix + name, [tensor]) for name, tensor in own)
    for name, child in module.named_children():
        has_layers = any(isinstance(part, nn.ModuleList) for part in child.modules())
        if has_layers and not isinstance(module, nn.ModuleList):
            yield from _units(child, f"{prefix}{name}.")
        else:
            yield prefix + name, list(child.parameters())
