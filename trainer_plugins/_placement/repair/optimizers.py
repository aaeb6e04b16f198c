"""Puts a stock optimizer's state next to its parameters, as after a resume onto one device.

torch checks that in C++, before any operation that the mode would see.
"""

import weakref

import torch
from torch import Tensor

from trainer_plugins._core.findings.finding import MAX_OPERANDS, Kind, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.torch_compat import STEP_HOOKS

from .repairer import Repairer

# load_state_dict() replaces an optimizer's `state`, so one look at each is enough.
checked_states: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def place_state(repairer: Repairer, optimizer: torch.optim.Optimizer) -> None:
    checked_states[optimizer] = optimizer.state
    is_stock = type(optimizer).__module__.startswith("torch.optim")
    # A hook of the user's may be about to fetch state that they keep on the host.
    if not repairer.is_on or not is_stock or getattr(optimizer, STEP_HOOKS[0]):
        return
    strays = [
        (state, key, parameter.device)
        for group in optimizer.param_groups
        for parameter in group["params"]
        for state in [optimizer.state.get(parameter, {})]
        for key, value in state.items()
        if isinstance(value, Tensor) and _is_refused(value, parameter, group)
    ]
    if not strays:
        return
    explanation = Explanation(
        f"{type(optimizer).__name__} has state on another device than its parameter",
        [describe(str(key), state[key], device) for state, key, device in strays[:MAX_OPERANDS]],
        'load the optimizer\'s checkpoint with map_location="cpu", after the model has moved',
    )
    repairer.record(Kind.OPERATION, "step", Site.of_caller(), lambda: explanation)
    with torch.no_grad():
        for state, key, device in strays:
            state[key] = state[key].to(device)


def _is_refused(value: Tensor, parameter: Tensor, group: dict[str, object]) -> bool:
    if value.device == parameter.device:
        return False
    if value.dim() or group.get("fused") or group.get("capturable"):
        return True
    # A step counter may be on the host, and the slow path reads it from anywhere.
    return not (value.is_cpu or parameter.is_cpu or group.get("foreach") is False)
