"""Runs each of bitsandbytes' optimizers as AdamW, with its state at the real size."""

import functools
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins.simulator._state import add_uncertainty, machine

from .weights import say

_STATES = {"AdEMAMix": 3, "Adam": 2, "LAMB": 2}  # tensors for each parameter. The others have one.


class _Optimizer(torch.optim.AdamW):
    """Steps as AdamW. At full size it only allocates the state that its subclass's name implies."""

    def __init__(
        self, params: Any, lr: float = 1e-3, *args: object, weight_decay: float = 0, **options: Any
    ) -> None:
        say()
        params = list(params)
        groups = (p["params"] if isinstance(p, dict) else [p] for p in params)
        # Its state is float32. In float16, AdamW's own epsilon would round to 0.
        is_half = any(p.dtype == torch.float16 for g in groups if isinstance(g, list) for p in g)
        super().__init__(params, lr, eps=1e-3 if is_half else 1e-8, weight_decay=weight_decay)
        name = type(self).__name__
        self._state_count = next((count for kind, count in _STATES.items() if kind in name), 1)
        self._has_bytes = "8bit" in name or options.get("optim_bits") == 8
        self.args = types.SimpleNamespace(optim_bits=8 if self._has_bytes else 32)
        if name.startswith("Paged") or options.get("is_paged"):
            add_uncertainty(
                "a paged optimizer's state is not counted: it spills to the host, at a cost in time"
            )
            self._state_count = 0

    def step(self, closure: Any = None) -> Any:
        if not machine.full_size:
            return super().step(closure)
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.grad is not None and parameter not in self.state:
                self.state[parameter] = {"state": self._new_state(parameter)}
        return closure and closure()

    def _new_state(self, parameter: Tensor) -> Tensor:
        """8-bit state has a float32 scale for each 256 elements."""
        is_wide = parameter.numel() < 4096 or GlobalOptimManager.keeps_32_bits(parameter)
        width = 1 + 4 / 256 if self._has_bytes and not is_wide else 4
        size = self._state_count * parameter.numel() * width
        return parameter.new_empty(int(size / 4), dtype=torch.float32)


class GlobalOptimManager:
    _wide: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        return cls()

    @classmethod
    def keeps_32_bits(cls, parameter: Tensor) -> bool:
        return any(parameter is module.weight for module in cls._wide)

    def register_module_override(self, module: nn.Module, name: str, config: Any) -> None:
        if name == "weight" and config.get("optim_bits") == 32:
            self._wide.add(module)

    def override_config(self, *args: object, **kwargs: object) -> None:
        """Chooses the precision of a parameter's state, which here changes no value."""

    register_parameters = override_config


@functools.cache
def optimizer_named(name: str) -> type:
    kinds = *_STATES, "Lion", "RMSprop", "SGD", "LARS", "Adagrad"
    if not name.removeprefix("Paged").startswith(kinds):
        raise AttributeError(name)
    return type(name, (_Optimizer,), {"__module__": __name__})
