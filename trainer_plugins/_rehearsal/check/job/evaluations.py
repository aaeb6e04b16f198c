"""Notices that a loop which is no `Trainer`'s evaluates the model."""

import threading
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from trainer_plugins._core.patching import Patches


class Evaluations:
    """Counts the forward passes of trained modules, and notices those that evaluate.

    A teacher runs without gradients too, so only a module that an optimizer trains counts.
    """

    def __init__(
        self,
        patches: Patches,
        *,
        on_forward: Callable[[bool], None],
        on_eval_mode: Callable[[], None],
        on_evaluate: Callable[[], None],
    ) -> None:
        self._on_forward, self._on_eval_mode = on_forward, on_eval_mode
        self.forwards, self.thread = 0, threading.get_ident()  # of trained modules
        self._on_evaluate, self._trained = on_evaluate, set[int]()
        self._is_trained: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._add_group)
        patches.enter(register_module_forward_pre_hook(self._before_forward))
        # torch 2.13 warns of that hook at each compiled model's call, and the job has set none.
        warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")

    def _add_group(
        self, original: Callable[..., None], optimizer: torch.optim.Optimizer, param_group: object
    ) -> None:
        original(optimizer, param_group)
        self._trained |= {id(p) for p in optimizer.param_groups[-1]["params"] if p.requires_grad}
        self._is_trained.clear()

    def _has_trained_weights(self, module: nn.Module) -> bool:
        if not self._trained or type(module).__hash__ is None:
            return False
        if module not in self._is_trained:
            self._is_trained[module] = not self._trained.isdisjoint(map(id, module.parameters()))
        return self._is_trained[module]

    def _before_forward(self, module: nn.Module, args: object) -> None:
        self._on_forward(is_trained := self._has_trained_weights(module))
        if is_trained:
            self.forwards += 1
            if not vars(module).get("_is_replica"):  # DataParallel runs those in passing threads.
                self.thread = threading.get_ident()
            if not module.training:
                self._on_eval_mode()
                if not torch.is_grad_enabled():
                    self._on_evaluate()
