"""Watches backward where user code can run in it. Elsewhere it would only slow recomputation."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import Node

from trainer_plugins._core.findings.finding import Kind, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.frames import is_stock, package_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import (
    backward_hooks_of,
    gradient_hooks_of,
    gradient_metadata_of,
    without_modes,
)

from .compiled import is_tracing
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
    original: Function, module: nn.Module, hook: object, *args: object, **kwargs: object
) -> object:
    if (mode := active_mode()) is not None and not is_stock(hook):
        mode.repairer.must_watch_backward = True
    return original(module, hook, *args, **kwargs)


class UserFunctions:
    """Runs the `backward` of each of the user's autograd Functions under the mode.

    It also moves a returned gradient that is not on its input's device, which autograd would
    refuse.
    """

    _defined = 0  # counted, since listing the subclasses at each step is slow

    @classmethod
    def notice_definition(
        cls, original: Callable[..., None], /, *args: object, **kwargs: object
    ) -> None:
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
                self._patches.wrap(cls, "backward", self._backward)

    def _backward(self, original: Method, context: Any, *gradients: Any) -> Any:
        result = run_under(self._mode, original, context, *gradients)
        if is_tracing() or not self._mode.repairer.is_on or not isinstance(context, Node):
            return result
        results = list(result) if isinstance(result, tuple) else [result]
        with without_modes():
            for position, device in _input_devices(context):
                gradient = results[position] if position < len(results) else None
                # Autograd itself moves only a gradient with no dimensions.
                if isinstance(gradient, Tensor) and gradient.dim() and gradient.device != device:
                    self._record(original, gradient, device)
                    results[position] = gradient.to(device)
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _record(self, backward: Method, gradient: Tensor, device: Any) -> None:
        explanation = Explanation(
            "backward() returned a gradient that is not on its input's device",
            [describe("gradient", gradient, device)],
            "move the input to the device before apply(), or return each gradient on its input's",
        )
        site = Site.of_definition(backward)
        self._mode.repairer.record(Kind.OPERATION, "backward", site, lambda: explanation)


def _input_devices(context: Any) -> Iterator[tuple[int, Any]]:
    """The position and device of each input that needs a gradient."""
    positions = (position for position, needs in enumerate(context.needs_input_grad) if needs)
    edges = (edge for edge in context.next_functions if edge[0] is not None)
    for position, (node, number) in zip(positions, edges, strict=False):
        yield position, gradient_metadata_of(node)[number].device


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
