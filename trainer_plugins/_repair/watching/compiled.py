"""Under torch.compile: break the graph at a mismatch only, and repair that operation eagerly."""

import inspect
from typing import Any

import torch

from ..._torch_compat import pack_padded_sequence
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


def trace(repairer: Repairer, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    devices = [
        item.device
        for value in (*args, *kwargs.values())
        for item in (value if isinstance(value, (list, tuple)) else (value,))
        if isinstance(item, torch.Tensor)
    ]
    if any(device != devices[0] for device in devices) or func in _NEED_THE_HOST:
        keywords = tuple((name, _outline(value)) for name, value in kwargs.items())
        if _is_refused(func, _outline(args), keywords):
            return repair_eagerly(repairer, func, args, kwargs)
    return func(*args, **kwargs)


def _outline(value: Any) -> Any:
    """What the device's rules depend on, as constants: Dynamo cannot trace the rules themselves."""
    if isinstance(value, torch.Tensor):
        options = {"dtype": value.dtype, "device": value.device}
        return {"dimensions": value.dim(), "requires_grad": value.requires_grad, **options}
    if isinstance(value, (list, tuple)):
        items = [_outline(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return None if value is None else 0


def _stand_in(outline: Any) -> Any:
    if isinstance(outline, dict):
        shape = (1,) * outline["dimensions"]
        return torch.empty(
            shape, **{key: outline[key] for key in ("dtype", "device", "requires_grad")}
        )
    return type(outline)(map(_stand_in, outline)) if isinstance(outline, list | tuple) else outline


@torch.compiler.assume_constant_result
def _is_refused(func: Any, args: Any, keywords: Any) -> bool:
    call = Call(func, _stand_in(args), {name: _stand_in(value) for name, value in keywords})
    return plan_operation(call, Home(torch.device("cpu"), 0)) is not None


@torch.compiler.disable(**{"reason": _WHY} if _takes_reason else {})
def repair_eagerly(repairer: Repairer, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return repairer.run(Call(func, args, kwargs))
