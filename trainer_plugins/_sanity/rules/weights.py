"""Finds weights that training does not move, and tells why they get no update."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import nodes_behind, parameters_of

from .rule import Rule, Run
from .values import fingerprints, has_no_loss, own_part

LOADED_AT: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()  # PEFT models
_SAMPLE = 4096  # elements of each weight
_ENOUGH_STEPS = 10  # Some optimizers, such as RAdam and SOAP, leave their first steps out.


class _Progress(NamedTuple):
    """What one rank has seen of its own weights."""

    has_changed: bool
    has_gradients: bool
    has_read_any: bool


class Weights(Rule):
    """Compares fingerprints until one weight has changed, which a sound run does at once.

    It looks at the optimizers' weights too, since a master weight may move long before the
    model's half-precision copy does. `_rates` has the rate of each step that should have moved a
    weight: one with an update at a rate above 0, after a loss that was neither 0 nor NaN.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._at_the_start: dict[int, int] = {}  # the model's fingerprints
        self._before_the_update: dict[int, int] = {}  # the optimizers'
        self._has_changed = self._has_gradients = False
        self._rates: list[float] = []
        self._rate, self._zero_losses = 0.0, list[bool]()  # of the current step
        self._passes, self._runs_a_model = 0, False
        self._update_site: Site | None = None
        self._reached: list[str] | None = None  # the trainable weights behind a loss, if in doubt
        self._behind_checkpoints: dict[int, Site] = {}  # by a parameter's id

    @property
    def _is_in_doubt(self) -> bool:
        return not self._has_changed and self.run.context.has_values()

    def begin(self) -> None:
        if self._is_in_doubt:
            self._at_the_start = fingerprints(self.run.trained_weights())

    def watch_passes(self, patches: Patches) -> None:
        if self._update_site is None:
            stock = CheckpointFunction.apply
            patches.set(CheckpointFunction, "apply", lambda *args: self._checkpoint(stock, *args))

    def _checkpoint(self, stock: Function, *args: object) -> object:
        """The reentrant kind has a backward pass only if one of its inputs needs a gradient."""
        has_a_backward = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if has_a_backward or not torch.is_grad_enabled() or self._update_site:
            return stock(*args)
        site = Site.of_caller()

        def notice(module: nn.Module, inputs: object) -> None:
            trained = (id(p) for p in module.parameters(recurse=False) if p.requires_grad)
            self._behind_checkpoints |= dict.fromkeys(trained, site)

        with register_module_forward_pre_hook(self.run.guarded(notice)):
            return stock(*args)

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        self._runs_a_model |= (
            bool(self._update_site) and module.training and torch.is_grad_enabled()
        )

    def before_backward(self, roots: list[Tensor]) -> None:
        self._passes += 1
        if self._is_in_doubt:
            self._zero_losses.append(has_no_loss(roots))
        if self._reached is None and self._update_site and not self._has_gradients:
            leaves = [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]
            self._reached = self.run.names_of([t for t in leaves if isinstance(t, nn.Parameter)])

    def before_update(self, optimizer: Optimizer) -> None:
        self._has_gradients |= bool(_groups_with_gradients(optimizer))
        if self._is_in_doubt:
            self._before_the_update |= fingerprints(parameters_of(optimizer))
            if not getattr(optimizer, "found_inf", False):  # A fused update skips by itself.
                groups = _groups_with_gradients(optimizer) or optimizer.param_groups
                self._rate = max([self._rate, *(float(g.get("lr") or 0) for g in groups)])

    def after_update(self, optimizer: Optimizer) -> None:
        parameters = parameters_of(optimizer)
        # An update with a closure makes its gradients itself.
        self._has_gradients |= bool(_groups_with_gradients(optimizer))
        self._compare(parameters, self._before_the_update)
        cut_off = [p for p in parameters if id(p) in self._behind_checkpoints and p.grad is None]
        if cut_off:
            self._report_cut_off(cut_off)
        if self._update_site is None and self.run.context.has_real_values():
            self._note_rounding(optimizer)
        self._update_site = self._update_site or Site.of_caller()

    def after_step(self) -> None:
        self._compare(self.run.trained_weights(), self._at_the_start)
        # A loss of exactly 0 asks for no change, as in GRPO while no reward differs.
        if self._rate > 0 and not (self._zero_losses and all(self._zero_losses)):
            self._rates.append(self._rate)
        self._rate, self._zero_losses = 0.0, []
        if self._has_changed:  # A rehearsal goes on past the window, where learning may begin.
            self.run.withdraw("no gradient", "unchanged")

    def _compare(self, weights: list[Tensor], before: dict[int, int]) -> None:
        if self._is_in_doubt:
            now = fingerprints(weights)
            self._has_changed = any(before.get(key) != value for key, value in now.items())

    def _report_cut_off(self, parameters: list[Tensor]) -> None:
        self.run.find(
            self._behind_checkpoints[id(parameters[0])],
            "reentrant checkpoint",
            f"reentrant checkpointing cuts off {self.run.name_some(parameters)}: no input of the "
            "checkpointed code needs a gradient, so these trainable weights get none",
            "pass use_reentrant=False (in gradient_checkpointing_kwargs), or call "
            "model.enable_input_require_grads()",
            f"parameter {self.run.names_of(parameters[:1])[0]}",
        )

    def judge(self) -> None:
        """Under FSDP a rank may hold nothing that is trained, so all ranks judge together."""
        run, site = self.run, self._update_site
        has_read_any = bool(self._at_the_start or self._before_the_update)
        ranks = run.post("weights", _Progress(self._has_changed, self._has_gradients, has_read_any))
        if ranks is None or site is None or run.steps < 2 or any(r.has_changed for r in ranks):
            return
        if not (self._passes or self._runs_a_model or run.trainer):
            return  # Such steps are not meant to train. They may drive a schedule, for a plot.
        outcome = f"no trained weight has changed in {run.steps} steps"
        has_tried = len(self._rates) >= _ENOUGH_STEPS and any(r.has_read_any for r in ranks)
        test = next(filter(run.has_found, ("zero_grad", "reentrant checkpoint")), None)
        if test is None and not any(rank.has_gradients for rank in ranks):
            site, cause, fix = self._why_no_gradient(site)
            problem = f"nothing that the optimizer holds got a gradient in {run.steps} steps"
            run.find(site, test := "no gradient", f"{problem}: {cause}", fix)
        elif test is None and has_tried and run.context.has_real_values():
            problem = f"{outcome}, at rates of up to {max(self._rates):g}"
            if self._rates[-1] > self._rates[-2]:
                return run.context.note(f"{problem}. The warm-up is not over, so they may yet")
            fix = (
                "see that the gradients are not all zero, that the optimizer writes to the "
                "weights, and that their dtype can hold so small an update"
            )
            run.find(site, test := "unchanged", problem, fix)
        if test is not None and has_tried:
            run.confirm(test, outcome)

    def _why_no_gradient(self, site: Site) -> tuple[Site, str, str]:
        """The line to blame, the cause and the fix."""
        frozen = next((model for model in self.run.models if _is_a_frozen_adapter(model)), None)
        if not self._passes:
            cause, fix = "no backward pass ran", "call backward() before step()"
        elif frozen is not None and not self._reached:
            site = LOADED_AT.get(frozen, site)
            cause = "the adapter was loaded for inference, so all its weights are frozen"
            fix = "pass is_trainable=True to PeftModel.from_pretrained, and no inference_mode=True"
        elif self._reached:
            cause = f"the loss depends on other tensors, such as {self._reached[0]}"
            fix = (
                "make the optimizer from this model's parameters, after the last step that "
                "replaces them, such as get_peft_model(), a resize, a copy or FSDP's wrapping"
            )
        else:
            cause = "no trainable weight is behind the loss"
            fix = "unfreeze the weights to train, and do not detach the model's output"
        return site, cause, fix

    def _note_rounding(self, optimizer: Optimizer) -> None:
        """An Adam step is about as large as the rate."""
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return
        lost = total = rate = 0.0
        for group in optimizer.param_groups:
            rate = float(group.get("initial_lr", group["lr"]))
            halves = [
                p for p in group["params"] if p.dtype == torch.bfloat16 and p.grad is not None
            ]
            for weight in halves[:: len(halves) // 16 + 1]:
                sample = own_part(weight).flatten()[:_SAMPLE].abs()
                share = ((sample.float() + rate).bfloat16() == sample).float().mean().nan_to_num()
                lost, total = lost + float(share) * weight.numel(), total + weight.numel()
        if rate and lost > total / 2:
            self.run.context.note(
                f"about {lost / total:.0%} of the updates round away: the weights are bfloat16, "
                f"and the rate is {rate:g}. Load the model in float32 and keep bf16=True"
            )


def _groups_with_gradients(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [g for g in optimizer.param_groups if any(p.grad is not None for p in g["params"])]


def _is_a_frozen_adapter(model: nn.Module) -> bool:
    configs = getattr(model, "peft_config", {}) if hasattr(type(model), "get_base_model") else {}
    return bool(configs) and all(config.inference_mode for config in configs.values())
