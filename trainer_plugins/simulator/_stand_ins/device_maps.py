"""Places a model that was built on the host, as `from_pretrained` would for its `device_map`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._base.foreign import PreTrainedModel
from ..._base.notes import note
from ..._base.ranks import own_ranks
from .._state import machine


def place_model(model: PreTrainedModel, device_map: Any) -> Any:
    import transformers
    from accelerate import dispatch_model

    if device_map is None:
        return model
    if device_map in ("auto", "balanced", "balanced_low_0"):
        if machine.offers_data_parallel or own_ranks():
            device_map = _spread(model)
        else:  # as Trainer sees one GPU unless it is told of more
            note(f"device_map={device_map!r} stays on one GPU; --devices 2 splits the model")
            device_map = {"": 0}
    elif not isinstance(device_map, dict):
        device_map = {"": 0 if device_map == "sequential" else device_map}
    if len(places := set(device_map.values())) == 1 and places != {"disk"}:
        if transformers.__version__.startswith("4."):  # later ones keep no map of one device
            model.hf_device_map = device_map
        return nn.Module.to(model, *places)  # a quantised model's own `to` may refuse
    parts = {name for name, _ in (*model.named_modules(), *model.state_dict().items())}
    places = {
        name: "cpu" if place == "disk" else place
        for name, place in device_map.items()
        if name in parts
    }  # type: ignore[assignment]
    return dispatch_model(model, places)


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
