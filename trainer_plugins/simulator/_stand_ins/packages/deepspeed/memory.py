"""Counts what DeepSpeed's ZeRO would hold on each GPU, for a model that here runs whole."""

import math
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainer_plugins._core.ranks import launched_ranks
from trainer_plugins.simulator import _private as private
from trainer_plugins.simulator._memory.meter import Allocation, Use
from trainer_plugins.simulator._memory.tracking import Tracker
from trainer_plugins.simulator._state import add_uncertainty, machine

# DeepSpeed's defaults, in elements.
_DEFAULTS = {"reduce_bucket_size": 5e8, "sub_group_size": 1e9, "stage3_prefetch_bucket_size": 5e7}
_DEFAULTS |= {"stage3_max_live_parameters": 1e9, "stage3_max_reuse_distance": 1e9}
_FLOAT32 = 4  # bytes


class ZeroMemory:
    """Scales the tracked memory to one rank's shards, and holds ZeRO's buffers when it would.

    `options` is the config's "zero_optimization". Make it before the model moves.
    """

    def __init__(self, tracker: Tracker, options: dict[str, Any], model: nn.Module) -> None:
        self._tracker, self._options = tracker, options
        self._config = getattr(model, "config", None)
        self._stage, self._held = int(options.get("stage", 0)), dict[str, Allocation]()
        self._sizes = [parameter.numel() for parameter in model.parameters()]
        self._width = max(parameter.element_size() for parameter in model.parameters())
        self._own_part = self._largest = 0.0  # of the trained parameters, in elements
        add_uncertainty(
            "ZeRO's shards and buffers are computed from its config, since DeepSpeed did not run"
        )
        tracker.shares[Use.COMMUNICATION] = 0  # DDP's buckets
        if self._stage == 3:
            tracker.shares[Use.WEIGHTS] = 0 if self._is_offloaded("param") else 1 / launched_ranks()
            model.register_forward_pre_hook(self._before_forward)

    def train(self, model: nn.Module, *, accumulates: bool) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self._largest or not trained:
            return
        shards = launched_ranks() if self._stage else 1
        part = 0 if self._is_offloaded("optimizer") else 1 / shards
        self._own_part = part * sum(parameter.numel() for parameter in trained)
        self._largest = max(parameter.numel() for parameter in trained)
        self._width = max(parameter.element_size() for parameter in trained)
        keeps_gradients = self._stage == 0 or (self._stage == 1 and accumulates)
        self._tracker.shares[Use.GRADIENTS] = float(keeps_gradients)
        # The state is float32, and here has the weights' dtype.
        self._tracker.shares[Use.OPTIMIZER_STATE] = part * _FLOAT32 / self._width
        self._hold("float32 weights", self._own_part * _FLOAT32, Use.OPTIMIZER_STATE)
        if self._stage == 3:
            self._hold_gradients()
        elif not part:
            self._hold("on its way to the host", self._largest * self._width, Use.COMMUNICATION)
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(self._at_a_gradient)
        machine.patches.on_undo(register_optimizer_step_post_hook(self._at_a_step).remove)

    def _is_offloaded(self, what: str) -> bool:
        return (self._options.get(f"offload_{what}") or {}).get("device") in ("cpu", "nvme")

    def _option(self, name: str) -> float:
        value = self._options.get(name, _DEFAULTS[name])
        if value != "auto":
            return float(value)
        config: Any = self._config  # as transformers fills it in
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        return config.hidden_size**2 if hasattr(config, "hidden_size") else _DEFAULTS[name]

    def _hold(self, name: str, size: float, use: Use) -> None:
        if name not in self._held:
            self._held[name] = self._tracker.hold(machine.current, size, use)

    def _hold_gradients(self) -> None:
        buckets = 2 if self._stage < 3 and self._options.get("overlap_comm") else 1
        size = buckets * self._option("reduce_bucket_size") * self._width
        self._hold("buckets", size, Use.COMMUNICATION)
        self._hold("gradients", self._own_part * self._width, Use.GRADIENTS)

    def _before_forward(self, model: nn.Module, args: object) -> None:
        """The last layers stay gathered, up to a limit, since backward needs them first."""
        kept = min(map(self._option, ("stage3_max_live_parameters", "stage3_max_reuse_distance")))
        count = kept + self._option("stage3_prefetch_bucket_size") + max(self._sizes)
        self._hold("gathered", min(count, sum(self._sizes)) * self._width, Use.WEIGHTS)
        if not self._largest:  # a reference model, which has no backward
            del self._held["gathered"]

    def _at_a_gradient(self, parameter: object) -> None:
        if "whole gradient" not in self._held:
            self._hold_gradients()
            self._hold("whole gradient", self._largest * self._width, Use.GRADIENTS)
            private.after_backward(self._after_backward)

    def _after_backward(self) -> None:
        for name in ("whole gradient", "gathered" if self._stage == 3 else "buckets"):
            self._held.pop(name, None)

    def _at_a_step(self, optimizer: object, args: object, kwargs: object) -> None:
        """A flat copy of the gradients is made, and cast to float32."""
        group = min(
            self._own_part, self._option("sub_group_size") if self._stage == 3 else math.inf
        )
        self._tracker.hold(machine.current, group * (self._width + _FLOAT32), Use.GRADIENTS)
        if self._stage < 3:
            self._held.pop("gradients", None)
