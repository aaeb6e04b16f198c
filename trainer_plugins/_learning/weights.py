"""Weights that training cannot move: with no gradient, cut off, or too coarse for their updates."""

import weakref

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from .._base.foreign import Function
from .._base.patching import Patches
from .._findings.site import Site
from .._torch_compat import nodes_behind
from .subject import Run, Subject, own_part, parameters_of

LOADED_AT: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()  # PEFT models
_SAMPLE = 4096  # elements of each weight


class Weights(Subject):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._steps = self._passes = 0
        self._has_gradients = False  # in any step of any optimizer
        self._step_site: Site | None = None
        self._reached: list[str] | None = None  # the trainable weights behind a loss, if in doubt
        self._behind_checkpoints: dict[int, Site] = {}  # by a parameter's id
        self._is_rounding_known = False

    def watch_passes(self, patches: Patches) -> None:
        stock = CheckpointFunction.apply
        patches.set(CheckpointFunction, "apply", lambda *args: self._checkpoint(stock, *args))

    def _checkpoint(self, stock: Function, *args: object) -> object:
        """The reentrant kind has a backward pass only if one of its inputs needs a gradient."""
        has_a_backward = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if has_a_backward or not torch.is_grad_enabled() or self._steps:
            return stock(*args)
        site = Site.of_caller()

        def notice(module: nn.Module, inputs: object) -> None:
            trained = (id(p) for p in module.parameters(recurse=False) if p.requires_grad)
            self._behind_checkpoints |= dict.fromkeys(trained, site)

        with register_module_forward_pre_hook(notice):
            return stock(*args)

    def before_backward(self, roots: list[Tensor]) -> None:
        self._passes += 1
        if self._reached is None and self._steps and not self._has_gradients:
            leaves = [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]
            self._reached = self.run.names_of(t for t in leaves if isinstance(t, nn.Parameter))

    def before_step(self, optimizer: Optimizer) -> None:
        self._has_gradients |= any(p.grad is not None for p in parameters_of(optimizer))

    def after_step(self, optimizer: Optimizer) -> None:
        self.before_step(optimizer)  # a closure makes its gradients inside the step
        parameters, self._steps = parameters_of(optimizer), self._steps + 1
        self._step_site = self._step_site or Site.of_caller()
        if cut_off := [
            p for p in parameters if id(p) in self._behind_checkpoints and p.grad is None
        ]:
            self._report_cut_off(cut_off)
        if not self._is_rounding_known and self.run.setting.has_real_values():
            self._is_rounding_known = True
            self._note_rounding(optimizer)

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
        run, site = self.run, self._step_site
        is_explained = run.has_found("reentrant checkpoint") or run.has_found("zero_grad")
        if site is None or self._has_gradients or is_explained or self._steps < 2:
            return
        problem = f"nothing that the optimizer holds got a gradient in {self._steps} steps"
        frozen = next((model for model in run.models if _is_a_frozen_adapter(model)), None)
        if not self._passes:
            problem, fix = f"{problem}: no backward pass ran", "call backward() before step()"
        elif frozen is not None and not self._reached:
            site = LOADED_AT.get(frozen, site)
            problem += ": the adapter was loaded for inference, so all its weights are frozen"
            fix = "pass is_trainable=True to PeftModel.from_pretrained, and no inference_mode=True"
        elif self._reached:
            problem += f": the loss depends on other tensors, such as {self._reached[0]}"
            fix = (
                "make the optimizer from this model's parameters, after the last step that "
                "replaces them, such as get_peft_model(), a resize, a copy or FSDP's wrapping"
            )
        else:
            problem += ": no trainable weight is behind the loss"
            fix = "unfreeze the weights to train, and do not detach the model's output"
        run.find(site, "no gradient", problem, fix)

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
            self.run.setting.note(
                f"about {lost / total:.0%} of the updates round away: the weights are bfloat16, "
                f"and the rate is {rate:g}. Load the model in float32 and keep bf16=True"
            )


def _is_a_frozen_adapter(model: nn.Module) -> bool:
    configs = (
        getattr(model, "peft_config", None) if hasattr(type(model), "get_base_model") else None
    )
    return bool(configs) and all(config.inference_mode for config in configs.values())  # type: ignore[union-attr]
