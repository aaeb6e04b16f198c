"""Makes blanks on the host too, where a model is built before it moves."""

import functools
from typing import Any

from torch import Tensor

from .. import _private as private
from . import shapes

_SEQUENCES = (list, tuple)


class _HostOperators(private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or getattr(kwargs.get("device"), "type", "cpu") != "cpu":
            return op(*args, **kwargs)
        with private.without_modes():
            return shapes.run(op, *args, **kwargs)


def with_blanks_on_the_host(func: Any, args: tuple[object, ...]) -> Any:
    """Under a dispatch mode autograd allocates differently, so device calls run without one."""
    first = args[0] if args else None
    first = first[0] if isinstance(first, _SEQUENCES) and first else first
    if isinstance(first, Tensor) and not first.is_cpu:
        return func
    is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
    return func if is_attribute else functools.partial(_run_on_the_host, func)


def _run_on_the_host(func: Any, /, *args: object, **kwargs: object) -> object:
    with _HostOperators():
        return func(*args, **kwargs)
