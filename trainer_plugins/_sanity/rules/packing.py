"""Finds rows that are packed into one sequence, and attend to each other all the same."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import is_stock
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.upstream import ATTENTION

from .rule import Rule, Run, is_compiled
from .values import inspecting

_UNSEEN = object()


class Packing(Rule):
    """Looks at the mask that reaches the model's first attention layer for a packed batch."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_packed = self._is_judged = False
        self._mask: Any = _UNSEEN
        self._implementation = ""

    def on_batch(self, batch: object, loader: object) -> None:
        self._is_packed = isinstance(batch, Mapping) and _restart_in(batch) is not None

    def watch_passes(self, patches: Patches) -> None:
        """In a real run, a hook goes on a model only for a batch that is packed."""
        trainer = self.run.trainer
        if trainer is None or self._is_judged or not self._is_packed or is_compiled(trainer):
            return
        modules = list(trainer.model_wrapped.modules())
        for module in (*filter(_is_a_model, modules), *list(filter(_is_attention, modules))[:1]):
            patches.enter(module.register_forward_hook(self._hook, with_kwargs=True))

    def _hook(self, module: nn.Module, args: Any, kwargs: Any, output: object) -> None:
        if not torch.compiler.is_compiling():
            self.run.guarded(self.after_call)(module, args, kwargs)

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        if self._is_judged or not module.training:
            return
        if self._mask is _UNSEEN and _is_attention(module) and "attention_mask" in kwargs:
            self._mask = kwargs["attention_mask"]
            self._implementation = getattr(module.config, ATTENTION, "")
            self._is_judged = not _is_stock_attention(module, self._implementation)
        elif self._mask is not _UNSEEN and _is_a_model(module):
            mask, self._mask = self._mask, _UNSEEN
            with inspecting():
                if (restart := _restart_in(kwargs)) is not None:
                    self._is_judged = True
                    self._judge(mask, *restart, kwargs)

    def _judge(self, mask: object, row: int, start: int, inputs: Mapping[str, Any]) -> None:
        is_real = self.run.context.has_real_attention()
        if not (is_real and _attends(mask, self._implementation, row, start)):
            return
        if inputs.get("attention_mask") is not None:
            cause = "an attention_mask overrides the positions"
            fix = "leave attention_mask out of a packed batch"
        else:
            cause = f"{self._implementation} attention ignores the positions here, as with a cache"
            fix = 'pass use_cache=False, or use attn_implementation="flash_attention_2"'
        problem = (
            f"packed rows attend to each other: position_ids start again at token {start}, which "
            f"still sees the token before it, since {cause}"
        )
        self.run.find(Site.of_caller(), "packing", problem, fix)


def _is_attention(module: nn.Module) -> bool:
    is_causal = vars(module).get("is_causal") is True and "config" in vars(module)
    return is_causal and type(module).__name__.endswith("Attention")


def _is_stock_attention(module: nn.Module, implementation: str) -> bool:
    """Replaced attention may keep the rows apart with no mask, as Unsloth's does."""
    names = vars(sys.modules[type(module).__module__])
    kernel = names.get("ALL_ATTENTION_FUNCTIONS", {}).get(implementation)
    parts = (kernel or names.get("eager_attention_forward"), module.forward)
    return all(map(is_stock, (*parts, nn.functional.scaled_dot_product_attention)))


def _is_a_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _restart_in(inputs: Mapping[str, Any]) -> tuple[int, int] | None:
    """The row and the place of a second sequence's first token. Padding does not count up."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if not (isinstance(positions, Tensor) and positions.dim() == 2 and positions.shape[1] > 2):
        return None
    positions = positions.cpu()
    restarts = (positions[:, :-2] > 0) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
    if isinstance(mask, Tensor) and mask.shape == positions.shape:
        restarts &= (mask.cpu()[:, :-2] != 0) & (mask.cpu()[:, 1:-1] != 0)
    found = restarts.nonzero()[:1].tolist()
    return (found[0][0], found[0][1] + 1) if found else None


def _attends(mask: object, implementation: str, row: int, start: int) -> bool:
    if mask is None:  # flash attention goes by the positions, and the others see all that is before
        return implementation in ("sdpa", "eager")
    if not isinstance(mask, Tensor):
        return False
    if mask.dim() == 2:  # flash attention's, unless it numbers the sequences
        return bool(mask[row, start] == mask[row, start - 1])
    entry = mask[row if len(mask) > 1 else 0, 0, start, start - 1]
    return bool(entry == 0 if entry.is_floating_point() else entry)
