"""Finds and moves a module that was left on the host."""

import gc
import itertools
import os
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from trainer_plugins._core.frames import frames, locals_of, owner_of
from trainer_plugins._core.groups import world_size
from trainer_plugins._core.ranks import local_rank
from trainer_plugins._core.torch_compat import FSDP_MARKS, base_of, can_take_data_of, version_of
from trainer_plugins._core.upstream import OFFLOAD_HOOK

from .aliases import is_aliased
from .call import size_in_bytes

# An attribute by which a module or parameter shows that something else decides where it lives.
_OWNERS = {
    "hf_quantizer": "quantisation",
    "quant_state": "quantisation",
    OFFLOAD_HOOK: "accelerate's offload or device_map hook",
    "hf_device_map": "its device_map",
    "ds_id": "DeepSpeed",
    **dict.fromkeys(FSDP_MARKS, "FSDP"),
    "device_mesh": "FSDP or tensor parallelism",
}
_FETCH_INPUTS = "call it with .cpu() inputs and move its result with .to(accelerator.device)"
_RAM_EFFICIENT_FLAGS = ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING")
Views = dict[int, list[torch.Tensor]]  # by the id of a buffer
_staying: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # decided once, so that eval agrees


def tensors_of(module: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def named_tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def forgotten_module(operands: list[torch.Tensor]) -> tuple[nn.Module, FrameType] | None:
    """The outermost running module that is all on the host and holds one of `operands`.

    Found on the call stack at the first mismatch, not by a hook: a module that brings its inputs
    to the host itself is healthy, and must stay. Returns it with its outermost frame.
    """
    owners = ((owner_of(frame), frame) for frame in frames())
    running = [(owner, frame) for owner, frame in owners if issubclass(type(owner), nn.Module)]
    if any(module in _staying for module, _ in running):
        return None
    wanted = {id(tensor) for operand in operands for tensor in (operand, base_of(operand))}
    found = None
    for module, frame in running:
        if (found and module is found[0]) or (
            all(tensor.is_cpu for tensor in tensors_of(module))
            and any(id(tensor) in wanted for tensor in tensors_of(module))
        ):
            found = module, frame
    return found


def views_in_use(module: nn.Module, entry: FrameType, operands: list[torch.Tensor]) -> Views:
    """Returns views of its buffers that only the running call holds, as `position_ids[:, :n]`."""
    inside = itertools.takewhile(lambda frame: frame is not entry, frames())
    held = (v for frame in (*inside, entry) for v in locals_of(frame).values())
    tensors = {id(t): t for t in (*held, *operands) if type(t) is torch.Tensor}
    buffers = [b for b in module.buffers() if b.layout == torch.strided and b.is_contiguous()]
    owners = {id(b if base_of(b) is None else base_of(b)): b for b in buffers}
    found: Views = {}
    for view in tensors.values():
        buffer = owners.get(id(base_of(view)))
        is_whole = buffer is not None and buffer.nbytes == buffer.untyped_storage().nbytes()
        if is_whole and view is not buffer and not view.requires_grad:
            found.setdefault(id(buffer), []).append(view)
    return found


def should_stay(module: nn.Module, can_copy_each_time: bool, views: Views) -> bool:
    """Whether to repair its operations one by one instead of moving it."""
    parameters = list(module.parameters())
    if lacks_weights(module):
        return False  # no repair is right, and `obstacle` says why
    # These tensors are still the user's: a loss's class weights, or functional_call's weights.
    is_functional = not all(isinstance(parameter, nn.Parameter) for parameter in parameters)
    if is_functional or (not parameters and can_copy_each_time):
        return True
    is_held_here = _owner(module) is None and (
        _has_aliases(module, views) or _optimizer_devices(module) == {"cpu"}
    )
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or is_held_here or _is_in_a_graph(module):
        _staying.add(module)
    return module in _staying


def can_follow_its_inputs(module: nn.Module) -> bool:
    """Whether `module.to(device)` on a line that calls it would lose nothing."""
    is_updated = any(version_of(tensor) for tensor in module.buffers() if not tensor.is_inference())
    is_free = module not in _staying and _owner(module) is None
    return is_free and not (is_updated and _has_aliases(module, {}))


def _pretrained_tensors(module: nn.Module) -> dict[int, tuple[str, torch.Tensor]]:
    loaded = [part for part in module.modules() if vars(part).get("name_or_path")]
    return {id(named[1]): named for part in loaded for named in named_tensors_of(part)}


def _has_aliases(module: nn.Module, views: Views) -> bool:
    mapped = _pretrained_tensors(module)
    return any(
        is_aliased(t, may_be_mapped=id(t) in mapped, known_views=len(views.get(id(t), ())))
        for t in tensors_of(module)
    )


def _optimizer_devices(module: nn.Module) -> set[str]:
    """The device types on which optimizers hold state for `module`."""
    parameters, found = set(map(id, module.parameters())), set()
    for candidate in gc.get_objects():  # a parameter does not know its optimizers
        if issubclass(type(candidate), torch.optim.Optimizer):
            state = vars(candidate).get("state", {})
            held = [v for key in state if id(key) in parameters for v in state[key].values()]
            found |= {value.device.type for value in held if isinstance(value, torch.Tensor)}
    return found


def lacks_weights(module: nn.Module) -> bool:
    """Whether FSDP's cpu_ram_efficient_loading may have left it unfilled on some rank."""
    if world_size() == 1 or not (loaded := _pretrained_tensors(module)):
        return False
    if all(os.environ.get(flag, "").lower() in ("1", "true") for flag in _RAM_EFFICIENT_FLAGS):
        return True
    # Nothing marks such weights, and a script may set those flags for one call, so look at them.
    weights = [t for name, t in loaded.values() if name.endswith("weight") and "lora" not in name]
    allocated = [t for t in weights if t.numel() and t.untyped_storage().resizable()]
    if not local_rank() or not allocated:
        return False
    peaks = [t.detach().abs().max().item() for t in allocated if t.is_floating_point()]
    zeros = sum(peak < 1e-20 for peak in peaks)
    return not all(peak < 1e8 for peak in peaks) or zeros > len(weights) / 4


def _is_in_a_graph(module: nn.Module) -> bool:
    """Whether autograd holds one of its parameters, and so expects it on the host in backward."""
    trainable = (p for p in module.parameters() if p.requires_grad and not p.is_inference())
    with torch.inference_mode(False), torch.enable_grad():
        return any(map(_has_live_accumulator, trainable))


def _has_live_accumulator(parameter: torch.Tensor) -> bool:
    # A parameter holds its gradient accumulator weakly, so a mark on it lasts only in a graph.
    def marks() -> Any:
        return get_gradient_edge(parameter).node.metadata

    marks()[__name__] = True
    return bool(marks().pop(__name__, False))


class Obstacle(NamedTuple):
    reason: str
    fix: str | None = None  # None if it is enough to move the module earlier


def _owner(module: nn.Module) -> str | None:
    parts = (*module.modules(), *module.parameters())
    marks = (mark for part in parts for mark in _OWNERS if getattr(part, mark, None) is not None)
    return _OWNERS.get(next(marks, ""))


def obstacle(module: nn.Module, device: torch.device) -> Obstacle | None:
    """Why `module` cannot be moved to `device`, if it cannot."""
    if owner := _owner(module):
        fix = f"have {owner} put it on accelerator.device, or {_FETCH_INPUTS}"
        return Obstacle(f"{owner} decides where it lives", fix)
    if lacks_weights(module):
        return Obstacle(
            "FSDP's cpu_ram_efficient_loading gives real weights to the first rank only",
            "prepare it with FSDP too, as trl.models.utils.prepare_fsdp does, or turn off "
            "fsdp_cpu_ram_efficient_loading and move it with .to(accelerator.device)",
        )
    if _optimizer_devices(module):
        return Obstacle(
            "an optimizer holds state for it on the device, which it has left",
            "find the .cpu() or .to() that moved it during training, and apply that to a copy: "
            "copy.deepcopy(model).cpu()",
        )
    needed, free = sum(map(size_in_bytes, tensors_of(module))), _free_memory(device)
    if needed > free:
        reason = f"it needs {needed / 2**20:,.0f} MiB and {free / 2**20:,.0f} MiB are free"
        return Obstacle(reason, f"make room for it, or {_FETCH_INPUTS}")
    return None


def _free_memory(device: torch.device) -> float:
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "mem_get_info"):
        return float("inf")  # then the move itself raises if there is too little
    free = backend.mem_get_info(device)[0]
    if hasattr(backend, "memory_reserved"):  # what the caching allocator holds is free to us too
        free += backend.memory_reserved(device) - backend.memory_allocated(device)
    return float(free)


def move(module: nn.Module, device: torch.device, views: Views) -> None:
    # Tensors made in inference mode could never be trained or updated again.
    with torch.inference_mode(False), torch.no_grad():
        # The running forward already holds these objects, so they must stay the same objects.
        for buffer in module.buffers():
            moved = buffer.to(device)
            if can_take_data_of(buffer, moved):
                buffer.data = moved
                for view in views.get(id(buffer), ()):
                    view.data = moved.as_strided(view.shape, view.stride(), view.storage_offset())
        module.to(device)
