"""Runs DeepSpeed's optimizers as AdamW, on float32 copies of half-precision weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer_plugins._core.torch_compat import parameters_of
from trainer_plugins.simulator._state import machine

from .config import Config, refuse, without_auto, zero_options


class FusedAdam(torch.optim.AdamW):
    """Takes DeepSpeed's arguments, and steps as AdamW."""

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, *args: object, **options: Any
    ) -> None:
        super().__init__(params, float(lr), weight_decay=options.get("weight_decay", 0))
        if machine.full_size:
            for group in self.param_groups:
                group["fused"] = True  # which needs no scratch memory


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(self, model_params: Iterable[Any], *args: Any, **options: Any) -> None:
        super().__init__(model_params, *args, **options)


FusedLamb = FusedAdam
DeepSpeedCPUAdagrad = DeepSpeedCPULion = DeepSpeedCPUAdam
_OWN = ("adam", "adamw", "adagrad", "lamb", "lion", "muon", "onebitadam", "onebitlamb")
_TESTED_WITH_ZERO = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


def from_config(section: Config, parameters: Iterable[Any]) -> Optimizer:
    name, options = section["type"], without_auto(section.get("params", {}), "optimizer.params.")
    if "max_grad_norm" in options:
        fix = "use the config's gradient_clipping"
        raise refuse("DeepSpeed's optimizers take no max_grad_norm", fix, ValueError)
    if name.lower() in _OWN:
        return DeepSpeedCPUAdam(parameters, **options)
    if not hasattr(torch.optim, name):
        fix = "take Adam, AdamW, Lamb or Lion, or one of torch.optim by its exact name"
        raise refuse(f"DeepSpeed has no optimizer {name}", fix)
    return getattr(torch.optim, name)(parameters, **options)


def require_supported(optimizer: Optimizer, config: Config, *, is_the_scripts: bool) -> None:
    zero, name = zero_options(config), type(optimizer).__name__
    is_offloaded = (zero.get("offload_optimizer") or {}).get("device") in ("cpu", "nvme")
    is_forced = is_offloaded and config.get("zero_force_ds_cpu_optimizer", True)
    if is_the_scripts and is_forced and not isinstance(optimizer, DeepSpeedCPUAdam):
        fix = 'use DeepSpeedCPUAdam, or set "zero_force_ds_cpu_optimizer": false'
        raise refuse(f"DeepSpeed does not offload {name}", fix, RuntimeError)
    is_tested = type(optimizer) in _TESTED_WITH_ZERO or isinstance(optimizer, FusedAdam)
    if zero["stage"] and not (is_tested or config.get("zero_allow_untested_optimizer")):
        fix = 'set "zero_allow_untested_optimizer": true'
        raise refuse(f"DeepSpeed has not tested {name} with ZeRO", fix)


class ZeroOptimizer:
    """Steps float32 copies of the weights. At full size ZeroMemory counts those, and has none."""

    overflow, cur_scale, loss_scale = False, 1.0, 1.0

    def __init__(self, optimizer: Optimizer, clip: float) -> None:
        self.optimizer, self._clip = optimizer, clip
        self.norm: Tensor | None = None
        self.weights: list[Tensor] = []
        self._masters: list[tuple[Tensor, Tensor]] = []
        for group in optimizer.param_groups:
            self.weights += (trained := [p for p in group["params"] if p.requires_grad])
            group["params"] = list(map(self._master_of, trained))

    def _master_of(self, weight: Tensor) -> Tensor:
        if machine.full_size or weight.dtype not in (torch.float16, torch.bfloat16):
            return weight
        self._masters.append((weight, master := weight.detach().float().requires_grad_()))
        return master

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("optimizer"), name)

    @torch.no_grad()
    def step(self, closure: object = None) -> None:
        for weight, master in self._masters:
            master.copy_(weight)  # the script may have loaded others
            master.grad = None if weight.grad is None else weight.grad.float()
        stepped = parameters_of(self.optimizer)
        if machine.full_size:
            self.norm = torch.ones((), device="cuda")
        else:
            self.norm = torch.nn.utils.clip_grad_norm_(stepped, self._clip or torch.inf)
            is_scaled = any(weight.dtype == torch.float16 for weight in self.weights)
            self.overflow = is_scaled and not self.norm.isfinite()
        if not self.overflow:
            self.optimizer.step()
            for weight, master in self._masters:
                weight.copy_(master)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad()
        for weight in self.weights:
            weight.grad = None
