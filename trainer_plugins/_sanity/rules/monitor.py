"""Tells the rules, in a fixed order, what a run does in its first steps."""

import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as hooks

from trainer_plugins._core.foreign import Function, Method, Trainer
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import RUN_BACKWARD, running_backward_node

from .accumulation import Accumulation
from .batches import SameBatches
from .eval_mode import EvalMode
from .files import Files
from .gradients import Gradients
from .labels import Labels
from .not_finite import NotFinite
from .packing import Packing
from .replicas import Replicas
from .rule import Context, Rule, Run
from .schedule import Schedule
from .special_tokens import SpecialTokens
from .values import inspecting
from .weights import Weights

WINDOW = 20  # steps
_MAX_PASSES = 4096  # in the window, for a loop that never steps
RULES = (
    *(Gradients, Labels, Weights, NotFinite, Schedule, Packing, SameBatches, Replicas, Files),
    *(Accumulation, EvalMode, SpecialTokens),
)


class Monitor:
    """Follows one training run. Past the window, only the rules in `stays` hear of events.

    Whoever follows a trainer calls `end_step`. In any other loop the optimizers count the steps.
    """

    def __init__(
        self,
        context: Context,
        key: str,
        trainer: Trainer = None,
        kinds: Iterable[type[Rule]] = RULES,
    ) -> None:
        self.run = Run(context, key, trainer)
        self._rules = {kind: kind(self.run) for kind in kinds}
        self._updates = collections.Counter[int]()  # by the optimizer's id
        self._passes, self._has_judged = 0, False
        self.stays: tuple[type[Rule], ...] = ()
        if trainer is not None:
            self.run.models.add(trainer.model)
            self._tell("begin")

    def __getitem__(self, kind: type[Any]) -> Any:
        return self._rules[kind]

    @property
    def is_looking(self) -> bool:
        is_stuck = self.run.trainer is None and self._passes >= _MAX_PASSES
        return not (self._has_judged or is_stuck or self.run.has_failed)

    def _tell(self, event: str, *args: object, to_all: bool = False) -> None:
        to_all |= self.is_looking
        with inspecting():
            for kind, rule in self._rules.items():
                if to_all or kind in self.stays:
                    self.run.guarded(getattr(rule, event))(*args)

    def watch_passes(self, patches: Patches) -> None:
        """For the whole process, until `patches` is undone."""
        patches.wrap(*RUN_BACKWARD, self._backward)
        self._tell("watch_passes", patches)

    def watch_updates(self, patches: Patches) -> None:
        """These hooks are global, since a trainer's optimizer may be a wrapper that takes none."""
        patches.enter(hooks.register_optimizer_step_pre_hook(_as_hook(self._before_update)))
        patches.enter(hooks.register_optimizer_step_post_hook(_as_hook(self._after_update)))

    def follow_trainer(self, patches: Patches) -> None:
        """Nothing that is process-wide outlasts a training step that raises."""

        def training_step(original: Method, *args: object, **kwargs: object) -> object:
            with Patches() as in_the_step:
                self.run.guarded(self._begin_a_pass)(in_the_step, *args[1:3], *kwargs.values())
                try:
                    return original(*args, **kwargs)
                except BaseException:
                    patches.undo()
                    raise

        patches.wrap(self.run.trainer, "training_step", training_step)
        self.watch_updates(patches)

    def _begin_a_pass(self, patches: Patches, *arguments: object) -> None:
        batch, items, *_ = *(a for a in arguments if not isinstance(a, nn.Module)), None, None
        self.on_batch(batch, self.run.trainer.callback_handler.train_dataloader)
        self.watch_passes(patches)
        self._tell("on_count_of_items", patches, items)

    def on_batch(self, batch: object, loader: object) -> None:
        self.run.batches += 1
        self._tell("on_batch", batch, loader)

    def after_call(self, module: nn.Module, args: object, kwargs: object) -> None:
        # A module that `torch.jit.freeze` has made has no weights, and not even a mode.
        if self.is_looking and type(module).__hash__ is not None and hasattr(module, "training"):
            self.run.models.add(module)
            for rule in self._rules.values():
                rule.after_call(module, args, kwargs)  # type: ignore[arg-type]

    def _backward(
        self, original: Function, roots: Iterable[Tensor], *args: object, **kwargs: object
    ) -> object:
        if not kwargs.get("accumulate_grad") or running_backward_node() is not None:
            return original(roots, *args, **kwargs)
        self._passes += 1
        self._tell("before_backward", [root for root in roots if isinstance(root, Tensor)])
        result = original(roots, *args, **kwargs)
        self._tell("after_backward")
        return result

    def _before_update(self, optimizer: Optimizer) -> None:
        self._tell("before_update", optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        self._tell("after_update", optimizer)
        # An optimizer is at most one step behind, so that a later stage's soon counts the steps.
        self._updates[id(optimizer)] = max(self._updates[id(optimizer)], self.run.steps - 1) + 1
        if self.run.trainer is None and self._updates[id(optimizer)] > self.run.steps:
            self.end_step()

    def end_step(self) -> None:
        self.run.steps += 1
        self._tell("after_step")
        if self.run.steps == WINDOW:
            self.close_window()

    def close_window(self) -> None:
        if not self._has_judged:
            self._has_judged = True
            self._tell("judge", to_all=True)

    def finish(self) -> None:
        self.close_window()
        self._tell("finish", to_all=True)


def _as_hook(method: Callable[[Optimizer], None]) -> Callable[..., None]:
    """A run that dies between two steps leaves the hook behind, so it must not hold the model."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling() and (alive := reference()) is not None:
            alive(optimizer)

    return hook
