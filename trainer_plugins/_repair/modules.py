"""Finds and moves a module that was left on the host."""

import gc
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from .._base.frames import frames, owner_of
from .._base.upstream import OFFLOAD_HOOK
from .._torch_compat import FSDP_MARKS, base_of, can_take_data_of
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


def tensors_of(module: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def named_tensors_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def forgotten_module(operands: list[torch.Tensor]) -> tuple[nn.Module, FrameType] | None:
    """The outermost running module that is all on the host and holds one of `operands`.

    Found on the call stack at the first mismatch, not by a hook: a module that brings its inputs
    to the host itself is healthy, and must stay. Returns it with its outermost frame.
    """
    wanted = {id(tensor) for operand in operands for tensor in (operand, base_of(operand))}
    found = None
    for frame in frames():
        module = owner_of(frame)
        if not issubclass(type(module), nn.Module):
            continue
        if (found and module is found[0]) or (
            all(tensor.is_cpu for tensor in tensors_of(module))
            and any(id(tensor) in wanted for tensor in tensors_of(module))
        ):
            found = module, frame
    return found


def should_stay(module: nn.Module, can_copy_each_time: bool) -> bool:
    """Whether to repair its operations one by one instead of moving it."""
    parameters = list(module.parameters())
    return (
        isinstance(module, nn.Embedding | nn.EmbeddingBag)
        # These tensors are still the user's: a loss's class weights, or functional_call's weights.
        or (not parameters and can_copy_each_time)
        or not all(isinstance(parameter, nn.Parameter) for parameter in parameters)
        or _is_in_a_graph(module)
    )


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


def obstacle(module: nn.Module, device: torch.device) -> Obstacle | None:
    """Why `module` cannot be moved to `device`, if it cannot."""
    for part in (*module.modules(), *module.parameters()):
        for attribute, owner in _OWNERS.items():
            if getattr(part, attribute, None) is not None:
                fix = f"have {owner} put it on accelerator.device, or {_FETCH_INPUTS}"
                return Obstacle(f"{owner} decides where it lives", fix)
    parameters = set(map(id, module.parameters()))
    for candidate in gc.get_objects():  # a parameter does not know its optimizers
        if issubclass(type(candidate), torch.optim.Optimizer):
            state = vars(candidate).get("state", {})
            held = [v for key in state if id(key) in parameters for v in state[key].values()]
            if any(isinstance(value, torch.Tensor) and not value.is_cpu for value in held):
                return Obstacle(
                    "an optimizer holds state for it on the device, which it has left",
                    "find the .cpu() or .to() that moved it during training, and apply that to "
                    "a copy: copy.deepcopy(model).cpu()",
                )
            if held:
                return Obstacle("an optimizer holds state for it on the host")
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


def move(module: nn.Module, device: torch.device) -> None:
    # Tensors made in inference mode could never be trained or updated again.
    with torch.inference_mode(False), torch.no_grad():
        # The running forward already holds these objects, so they must stay the same objects.
        for buffer in module.buffers():
            moved = buffer.to(device)
            if can_take_data_of(buffer, moved):
                buffer.data = moved
        module.to(device)
