"""Makes blanks on the host too, where a model is built before it moves."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._base.foreign import Function
from ..._base.patching import Patches
from .. import _private as private
from . import shapes


class _HostOperators(private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or getattr(kwargs.get("device"), "type", "cpu") != "cpu":
            return op(*args, **kwargs)
        with private.without_modes():
            return shapes.run(op, *args, **kwargs)


class _HostCalls(TorchFunctionMode):
    """Under a dispatch mode autograd allocates differently, so device calls run without one."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        first = args[0] if args else None
        first = first[0] if isinstance(first, list | tuple) and first else first
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
        if is_attribute or (isinstance(first, Tensor) and not first.is_cpu):
            return func(*args, **kwargs or {})
        with _HostOperators():
            return func(*args, **kwargs or {})


def make_blanks_on_the_host(patches: Patches) -> None:
    patches.enter(_HostCalls())
    patches.enter_in_new_threads(_HostCalls)
    private.wrap_backward(patches, _backward)


def _backward(run: Function, *args: object, **kwargs: object) -> object:
    with _HostCalls():
        return run(*args, **kwargs)
