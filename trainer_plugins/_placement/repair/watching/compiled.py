"""Under torch.compile, breaks the graph at a mismatch only, and repairs that operation eagerly."""

import inspect
import itertools
import os
from typing import Any

import torch

from trainer_plugins._core.torch_compat import (
    MODULE_CALL,
    is_tracing_a_full_graph,
    pack_padded_sequence,
    traced_stack,
)

from ..call import Call
from ..home import Home
from ..operations import plan_operation
from ..repairer import Repairer

is_tracing, is_compiling = torch.compiler.is_dynamo_compiling, torch.compiler.is_compiling
_WHY = (
    "This operation got tensors on different devices. Move them to one, or compile without "
    "fullgraph=True, and trainer-plugins will repair it and name the fix."
)
_takes_reason = "reason" in inspect.signature(torch.compiler.disable).parameters
_NEED_THE_HOST = (pack_padded_sequence, torch.tensor_split, torch.Tensor.tensor_split)
_GO_BETWEENS = (os.path.dirname(__file__), MODULE_CALL.co_filename)


# Dynamo resumes only in the frame that it is compiling. At a break in a callee it compiles each
# frame on the way down in turn, and each would trace the model anew as far as the mismatch.
way_to_the_mismatch: list[tuple[Any, ...]] = []


def trace(repairer: Repairer, func: Any, args: Any, kwargs: dict[str, object]) -> object:
    # Dynamo interprets this function for each operation of the model, so it is kept flat.
    device, is_suspect = None, func in _NEED_THE_HOST
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, torch.Tensor):
                if device is None:
                    device = item.device
                elif item.device != device:
                    is_suspect = True
    if is_suspect:
        keywords = tuple((name, _outline(value)) for name, value in kwargs.items())
        is_suspect = _is_refused(func, _outline(args), keywords)
    if is_suspect or _must_break_later():
        return repair_eagerly(repairer, func, args, kwargs)
    return func(*args, **kwargs)


def _traced_calls() -> list[tuple[object, ...]]:
    """Each line on Dynamo's stack with the function that it calls, from the compiled frame down."""
    stack = (frame for frame in traced_stack() if not frame.filename.startswith(_GO_BETWEENS))
    return [(a.filename, a.lineno, b.filename, b.name) for a, b in itertools.pairwise(stack)]


@torch.compiler.assume_constant_result
def _must_break_later() -> bool:
    """Whether the compiled frame is in a call that ends in the mismatch. It can break there now."""
    calls = _traced_calls() if way_to_the_mismatch else None
    if not calls or calls[0] not in way_to_the_mismatch:
        return False
    del way_to_the_mismatch[: way_to_the_mismatch.index(calls[0])]
    return True


def _outline(value: object) -> object:
    """What the device's rules depend on, as constants: Dynamo cannot trace the rules themselves."""
    if isinstance(value, torch.Tensor):
        options = {"dtype": value.dtype, "device": value.device}
        return {"dimensions": value.dim(), "requires_grad": value.requires_grad, **options}
    if isinstance(value, (list, tuple)):
        items = [_outline(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return None if value is None else 0


def _stand_in(outline: object) -> Any:
    if isinstance(outline, dict):
        shape = (1,) * outline["dimensions"]
        options = {key: outline[key] for key in ("dtype", "device", "requires_grad")}
        return torch.empty(shape, **options)
    return type(outline)(map(_stand_in, outline)) if isinstance(outline, list | tuple) else outline


@torch.compiler.assume_constant_result
def _is_refused(func: Any, args: Any, keywords: Any) -> bool:
    call = Call(func, _stand_in(args), {name: _stand_in(value) for name, value in keywords})
    if plan_operation(call, Home(torch.device("cpu"), 0)) is None:
        return False
    way_to_the_mismatch[:] = [] if is_tracing_a_full_graph() else _traced_calls()
    return True


@torch.compiler.disable(**{"reason": _WHY} if _takes_reason else {})
def repair_eagerly(repairer: Repairer, func: Any, args: Any, kwargs: dict[str, Any]) -> object:
    return repairer.run(Call(func, args, kwargs))
