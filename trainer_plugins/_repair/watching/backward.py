"""Watches backward where user code can run in it. Elsewhere it would only slow recomputation."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.autograd import Function

from ..._base.frames import is_stock, package_of
from ..._base.patching import Patches
from ..._torch_compat import backward_hooks_of, gradient_hooks_of
from .mode import RepairMode, active_mode, run_under

HOOK_REGISTRATIONS = ("register_full_backward_hook", "register_full_backward_pre_hook")


def has_user_hooks(models: Iterable[nn.Module]) -> bool:
    tables: list[Any] = []
    for model in models:
        for part in model.modules():
            tables += backward_hooks_of(part)
        for parameter in model.parameters():
            tables += gradient_hooks_of(parameter)
    return not all(is_stock(hook) for table in tables if table for hook in table.values())


def notice_module_hook(
    original: Callable[..., Any], module: nn.Module, hook: Any, *args: Any, **kwargs: Any
) -> Any:
    if (mode := active_mode()) is not None and not is_stock(hook):
        mode.repairer.must_watch_backward = True
    return original(module, hook, *args, **kwargs)


class UserFunctions:
    """Runs the `backward` of each of the user's autograd Functions under the mode."""

    _defined = 0  # counted, since listing the subclasses at each step is slow

    @classmethod
    def notice_definition(cls, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        cls._defined += 1

    def __init__(self, mode: RepairMode, patches: Patches) -> None:
        self._mode, self._patches = mode, patches
        self._known: int | None = None
        self._covered: set[type] = set()

    def cover_new_ones(self) -> None:
        if self._known == self._defined:
            return
        self._known = self._defined
        for cls in set(_descendants(Function)) - self._covered:
            self._covered.add(cls)
            code = getattr(inspect.unwrap(vars(cls).get("backward", dir)), "__code__", None)
            if code is not None and package_of(code.co_filename) is None:
                self._patches.wrap(cls, "backward", functools.partial(run_under, self._mode))


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
