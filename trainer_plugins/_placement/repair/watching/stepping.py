"""Lets the mode step aside in an optimizer, which makes several calls for each parameter."""

import weakref
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

from torch import Tensor

from trainer_plugins._core.foreign import Method
from trainer_plugins._core.frames import is_stock, is_stock_class
from trainer_plugins._core.torch_compat import GLOBAL_STEP_HOOKS, STEP_HOOKS

from ..optimizers import checked_states
from .compiled import is_tracing
from .mode import run_under, swap_mode

_clean_signatures: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def run_step(optimizer: Any, step: Method, /, *args: object, **kwargs: object) -> object:
    """Runs the step unwatched, if one of library code alone has run clean on the same devices."""
    if is_tracing() or any((*args, *kwargs.values())):  # a closure is the user's code
        return step(*args, **kwargs)
    mode, position = swap_mode(None)
    if mode is None:
        return step(*args, **kwargs)
    try:
        signature, before = _signature(optimizer), mode.repairer.interventions
        if _clean_signatures.get(optimizer) == signature:
            return step(*args, **kwargs)
        checked_states.pop(optimizer, None)  # its state may have moved
        result = run_under(mode, step, *args, **kwargs)
        functions = optimizer.step, *signature[0]
        is_library_code = is_stock_class(type(optimizer)) and all(map(is_stock, functions))
        if is_library_code and before == mode.repairer.interventions:
            _clean_signatures[optimizer] = _signature(optimizer)  # with the state that it has made
        return result
    finally:
        swap_mode(mode, position)


def _signature(optimizer: Any) -> tuple[list[object], list[int]]:
    """Returns the optimizer's hooks, and the devices of its parameters and state."""
    hooks: Any = *GLOBAL_STEP_HOOKS, *map(getattr, repeat(optimizer), STEP_HOOKS, repeat({}))
    parameters = map(itemgetter("params"), optimizer.param_groups)
    states = map(dict.values, filter(dict.__instancecheck__, optimizer.state.values()))
    values = [*chain(*parameters, *states)]
    try:
        devices = [*map(Tensor.get_device, values)]  # an index, and twice as quick as `.device`
    except TypeError:  # some of the state is no tensor
        devices = [*map(Tensor.get_device, filter(Tensor.__instancecheck__, values))]
    return [*chain(*map(dict.values, hooks))], devices
