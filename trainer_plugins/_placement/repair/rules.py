"""Lists what `recorded.py` cannot say of an operation: what it writes, and what it is for."""

import functools
from typing import Any

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.torch_compat import (
    Overload,
    OverloadPacket,
    qualified_name_of,
    schemas_of,
)

from . import recorded


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operations that take tensors from any mix of devices, unless the recording says otherwise.
LEGAL = _names("""
    to type_as view_as expand_as reshape_as resize_as_ resize_as copy_ copy _foreach_copy_ set_
    module_load is_same_size is_set_to result_type new new_tensor tensor as_tensor asarray
    atleast_1d atleast_2d atleast_3d broadcast_tensors pad_sequence slice_scatter select_scatter
    fill fill_ narrow linspace logspace bernoulli_ ctc_loss sparse_coo_tensor
    register_hook record_stream __get__ __deepcopy__ __setstate__
    split pad interpolate resize unflatten
""")

# Operations that take a gradient for each tensor of their first argument, and where they take it.
GRADIENT_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    "backward": ("gradient", "grad_tensors"),
    "grad": ("grad_outputs",),
    "set_grad": (1,),
}
INDEXING = _names("__getitem__ __setitem__ index_put index_put_")
ARRAYS = _names("numpy __array__")
LOOKUPS = _names("embedding embedding_bag")

# Arguments that must be on the host, by position or keyword.
HOST_ARGUMENTS: dict[str, tuple[int | str, ...]] = {
    "numpy": (0,),
    "__array__": (0,),
    "tensor_split": (1, "tensor_indices_or_sections"),
    "_pack_padded_sequence": (1,),
    "_pad_packed_sequence": (1,),
}
# Recurrent layers, whose packed form takes `batch_sizes` second. That belongs on the host.
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
# Operations that update running statistics, although their names do not end in an underscore.
NORMALISING = _names("batch_norm instance_norm native_batch_norm")

_IN_PLACE_OPERATORS = _names("""
    __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__ __setitem__
""")
# torch's private operators have rules of their own. These few stand behind public names.
_KNOWN_PRIVATE = _names("""
    _pack_padded_sequence _pad_packed_sequence _transformer_encoder_layer_fwd
    _native_multi_head_attention _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned
    _grouped_mm _weight_norm _sparse_mm _sparse_addmm
""")


def writes_first_argument(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def torch_name(func: Any) -> str | None:
    """The name under which `func` would stand in the tables, or None if it is not torch's own."""
    if isinstance(func, Overload):
        func = func.overloadpacket
    name = getattr(func, "__name__", "")
    if isinstance(func, OverloadPacket):
        is_torch = qualified_name_of(func).startswith("aten::")
    else:
        is_torch = (getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch"
    if name == "__set__":
        return "set_grad" if func.__self__.__name__ == "grad" else None
    return name.removeprefix("linalg_") if is_torch else None


def operation_name(func: Function) -> str | None:
    """`torch_name`, or None if a call of `func` is not ours to judge."""
    name = torch_name(func)
    if name is None or recorded.has(name):
        return name
    is_private = name.startswith("_") and not name.startswith(("__", "_foreach_"))
    return None if name in LEGAL or (is_private and name not in _KNOWN_PRIVATE) else name


@functools.cache
def takes_one_tensor(name: str) -> bool:
    """Whether it takes just one tensor, so that any other is a number, as in `x.view(n)`."""
    schemas = [] if name.startswith("__") else schemas_of(name)
    for schema in schemas:
        types = [str(a.type) for a in schema.arguments if "Tensor" in str(a.type) and not a.is_out]
        if len(types) > 1 or any("List" in kind for kind in types):
            return False
    return bool(schemas)
