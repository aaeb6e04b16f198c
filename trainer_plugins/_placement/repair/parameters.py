"""Names the parameters of a torch function, which has no signature if it is written in C++."""

import functools
import inspect

import torch

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.torch_compat import schemas_of

_WITHOUT_A_SCHEMA = {
    "__getitem__": ("tensor", "index"),
    "__setitem__": ("tensor", "index", "value"),
    "_pack_padded_sequence": ("input", "lengths"),
    "_pad_packed_sequence": ("data", "batch_sizes"),
    "set_grad": ("tensor", "gradient"),
    "numpy": ("tensor",),
    "__array__": ("tensor",),
}


@functools.lru_cache(maxsize=4096)
def parameter_names(func: Function, name: str, keys: frozenset[int | str]) -> dict[int | str, str]:
    """A name for each position or keyword at which the call has a tensor."""
    known = _positional_names(func, name, {key for key in keys if isinstance(key, int)})
    names = dict(enumerate("input" if given == "self" else given for given in known))
    return {key: key if isinstance(key, str) else names.get(key, f"args[{key}]") for key in keys}


def _positional_names(func: Function, name: str, tensors: set[int]) -> tuple[str, ...]:
    if name in _WITHOUT_A_SCHEMA:
        return _WITHOUT_A_SCHEMA[name]
    if inspect.isfunction(inspect.unwrap(func)):
        parameters = inspect.signature(func).parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    if func is torch.Tensor.where:  # the one method that orders its arguments its own way
        return "self", "condition", "other"
    for spelling in (name, name.strip("_"), f"linalg_{name}"):
        for arguments in (schema.arguments for schema in schemas_of(spelling)):
            if all(k < len(arguments) and "Tensor" in str(arguments[k].type) for k in tensors):
                return tuple(argument.name for argument in arguments)
    return ()
