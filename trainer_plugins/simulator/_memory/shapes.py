"""Runs an operator on the host, for its results' shapes alone if a blank is involved."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private as private
from .._private import Operator
from .._state import SimulatorError, add_uncertainty, machine
from .blanks import Layout, blank, is_blank, is_worth_a_blank
from .bounds import check_indices
from .placeholders import is_made_up, mark_made_up, placeholder

# These read one element or none, so a blank can go through them as it is.
_HARMLESS = {"_unsafe_view", "_local_scalar_dense", "is_pinned", "is_same_size", "is_set_to"}
_PLAIN = {int, float, bool, type(None), torch.dtype, torch.device, torch.layout}
_RESIZING = {"resize_", "resize_as_"}
_MAX_COMPUTED = 2**28  # bytes of blanks that an operator without a shape rule may really read


class _Written(NamedTuple):
    """A result that is the operator's tensor at `position`, with its layout afterwards."""

    position: int
    layout: Layout


class _Listed(NamedTuple):
    items: tuple[Any, ...]


def run(op: Operator, /, *args: object, **kwargs: object) -> Any:
    """`op(*args, **kwargs)` on host tensors."""
    result = without_values(op, args, kwargs)
    return op(*args, **kwargs) if result is NotImplemented else result


def without_values(op: Operator, args: object, kwargs: dict[str, object]) -> Any:
    """The results as blanks and placeholders, or NotImplemented if they should be computed."""
    if not machine.blank_from or _is_harmless(op):
        return NotImplemented
    name = op.overloadpacket.__name__
    tensors: list[Tensor] = []
    outline = _outline(args, tensors), _outline(list(kwargs.values()), tensors)
    if any(t.layout != torch.strided or t.is_nested or not t.is_cpu for t in tensors):
        return NotImplemented
    has_blanks = any(map(is_blank, tensors))
    if name == "equal":
        return has_blanks or NotImplemented
    if private.returns_nothing(op):
        # A solver's status is no more true than the matrix that it was given.
        is_made_up_status = name == "_linalg_check_errors" and is_made_up(tensors[0])
        return None if has_blanks or is_made_up_status else NotImplemented
    if has_blanks and (by_index := _with_masks_as_indices(name, args)):
        return run(private.aten.index.Tensor, *by_index)
    try:
        layouts = _result_layouts(op, *outline, tuple(kwargs))
    except (RuntimeError, AssertionError):
        if has_blanks and not private.depends_on_values(op) and _is_too_much(tensors):
            raise
        layouts = None  # the CPU's kernel has the last word, and the usual message
    if layouts is None:
        return _computed(op, args, kwargs, tensors, has_shape_rule=False)
    parts = layouts if type(layouts) in (tuple, list) else (layouts,)
    if not (has_blanks or any(getattr(p, "layout", p).is_large for p in parts if p is not None)):
        return _computed(op, args, kwargs, tensors, has_shape_rule=True)
    check_indices(name, args)
    results = [_result(part, op, args, kwargs, tensors) for part in parts]
    return _packed_like(layouts, results)


@functools.cache
def _is_harmless(op: Operator) -> bool:
    name = op.overloadpacket.__name__
    is_view = op.is_view or (torch.Tag.inplace_view in op.tags and name not in _RESIZING)
    return is_view or name in _HARMLESS or op.namespace == "profiler"


def _outline(value: object, tensors: list[Tensor]) -> Any:
    """`value` as a key for the cache. Its tensors are added to `tensors`."""
    if (kind := type(value)) in _PLAIN:
        return kind, value
    if isinstance(value, Tensor):
        tensors.append(value)
        return Layout.of(value) if value.layout == torch.strided and not value.is_nested else None
    if isinstance(value, list | tuple):
        return _Listed(tuple([_outline(item, tensors) for item in value]))
    return None if isinstance(value, torch.Generator) else (kind, value)


def _on_meta(outline: Any, tensors: list[Tensor]) -> Any:
    if type(outline) is Layout:
        tensors.append(outline.empty("meta"))
        return tensors[-1]
    if type(outline) is _Listed:
        return [_on_meta(item, tensors) for item in outline.items]
    return outline and (torch.device("meta") if outline[0] is torch.device else outline[1])


@functools.lru_cache(maxsize=2**14)  # a model's layers ask the same questions
def _result_layouts(op: Operator, args: _Listed, values: _Listed, names: tuple[str, ...]) -> Any:
    """None if torch cannot tell without computing."""
    tensors: list[Tensor] = []
    positional = _on_meta(args, tensors)
    keywords = dict(zip(names, _on_meta(values, tensors), strict=True))
    if not tensors:
        if "device" not in dict(private.signature(op)):
            return None
        keywords["device"] = torch.device("meta")
    try:
        result = _shape_rule(op)(*positional, **keywords)
    except NotImplementedError:
        return None

    def layout(tensor: Tensor) -> Layout | _Written:
        position = next((i for i, given in enumerate(tensors) if given is tensor), None)
        return Layout.of(tensor) if position is None else _Written(position, Layout.of(tensor))

    parts = result if isinstance(result, tuple | list) else (result,)
    if not all(part is None or isinstance(part, Tensor) for part in parts):
        return None
    return _packed_like(result, [None if part is None else layout(part) for part in parts])


def _packed_like(result: object, parts: list[Any]) -> Any:
    """An operator returns one value, a list or a tuple."""
    if isinstance(result, Layout | _Written) or not isinstance(result, tuple | list):
        return parts[0]
    return parts if type(result) is list else tuple(parts)


def _shape_rule(op: Operator) -> Any:
    return _grouped_product if op.overloadpacket.__name__ == "_grouped_mm" else op


def _grouped_product(
    left: Tensor, right: Tensor, offs: Any = None, *rest: object, **more: object
) -> object:
    """torch's own rule takes bfloat16 only, and CUDA takes any float."""
    groups = (len(offs if left.dim() == 2 else left),) if left.dim() == right.dim() else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _result(part: Any, op: Operator, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    if type(part) is _Written:
        tensor = tensors[part.position]
        if tuple(tensor.shape) != part.layout.shape:
            grown = blank(part.layout) if part.layout.is_large else part.layout.empty("cpu")
            private.set_storage(tensor, grown.untyped_storage(), 0, grown.shape, grown.stride())
        if not is_blank(tensor) and (op is private.aten.copy_.default or private.output_names(op)):
            mark_made_up(tensor).copy_(placeholder(part.layout, op, args, kwargs))
        return tensor
    if part is None:
        return None
    is_packed = part.dtype in (torch.uint8, torch.int8) and is_worth_a_blank(part.nbytes)
    return blank(part) if part.is_large or is_packed else placeholder(part, op, args, kwargs)


def _with_masks_as_indices(name: str, args: Any) -> tuple[Tensor, list[object]] | None:
    """The result's shape depends on a mask's values, and on no value of the masked tensor."""
    if name == "masked_select":
        values, mask = torch.broadcast_tensors(*args)
        args = values, [mask]
    elif name != "index" or not any(i is not None and i.dtype == torch.bool for i in args[1]):
        return None
    indices: list[Any] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype == torch.bool
        indices += run(private.aten.nonzero.default, index).unbind(1) if is_mask else [index]
    return args[0], indices


def _is_too_much(tensors: list[Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors) > _MAX_COMPUTED


def _computed(
    op: Operator, args: Any, kwargs: Any, tensors: list[Tensor], *, has_shape_rule: bool
) -> Any:
    """What is computed from made-up values is made up too."""
    if not any(is_made_up(tensor) or is_blank(tensor) for tensor in tensors):
        return NotImplemented
    name = op.overloadpacket.__name__
    if not has_shape_rule and private.depends_on_values(op):
        add_uncertainty(f"the size of {name}()'s result depends on values that are not known")
    elif not has_shape_rule and _is_too_much(tensors):
        raise SimulatorError(
            f"{name}() cannot run at full size: torch has no rule for its result's shape. "
            "Check the script without --gpu."
        )
    result = op(*args, **kwargs)
    for part in result if isinstance(result, tuple | list) else (result,):
        if isinstance(part, Tensor) and part.layout == torch.strided:
            mark_made_up(part)
    return result
