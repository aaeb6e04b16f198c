"""Tells the subjects, in a fixed order, what a run does in its first steps."""

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._base.foreign import Function, Method, Trainer
from .._base.patching import Patches
from .._torch_compat import RUN_BACKWARD, running_backward_node
from .files import Files
from .labels import Labels
from .not_finite import NotFinite
from .packing import Packing
from .ranks import Ranks
from .schedule import Schedule
from .steps import Steps
from .subject import Run, Setting, Subject, looking
from .weights import Weights

WINDOW = 20  # steps
_ENOUGH_TO_JUDGE = 3  # steps
_MOST_PASSES = 4096  # in the window, for a loop that never steps
SUBJECTS = (Steps, Weights, NotFinite, Schedule, Labels, Packing, Ranks, Files)
_numbers = itertools.count()  # of the runs, which every rank starts in the same order


class Monitor:
    """Of one training run. Past the window, only the subjects in `stays` hear of steps."""

    def __init__(
        self, setting: Setting, trainer: Trainer = None, kinds: Iterable[type[Subject]] = SUBJECTS
    ) -> None:
        self.run = Run(setting, f"learning {next(_numbers) if trainer else ''}", trainer)
        self._subjects = {kind: kind(self.run) for kind in kinds}
        self._steps = collections.Counter[int]()  # by the optimizer's id
        self._passes = 0
        self.stays: tuple[type[Subject], ...] = ()
        if trainer is not None:
            self.run.models.add(trainer.model)

    def __getitem__(self, kind: type[Any]) -> Any:
        return self._subjects[kind]

    @property
    def is_looking(self) -> bool:
        return max(self._steps.values(), default=0) < WINDOW and self._passes < _MOST_PASSES

    def _tell(self, event: str, *args: object) -> None:
        is_looking = self.is_looking
        with looking():
            for kind, subject in self._subjects.items():
                if is_looking or kind in self.stays:
                    getattr(subject, event)(*args)

    def watch_passes(self, patches: Patches, known: Optimizer | None = None) -> None:
        """For the whole process, until `patches` is undone. `known` has hooks of its own."""
        patches.wrap(*RUN_BACKWARD, self._backward)
        for register, hook in (
            (register_optimizer_step_pre_hook, self.before_step),
            (register_optimizer_step_post_hook, self.after_step),
        ):
            patches.enter(register(_unless(known, hook)))
        for subject in self._subjects.values():
            subject.watch_passes(patches)

    def follow_trainer(self, patches: Patches, *, optimizer: Optimizer | None) -> None:
        """With `optimizer`, nothing is patched outside the trainer's own training step."""

        def training_step(
            original: Method, model: nn.Module, inputs: object, *args: object, **kwargs: object
        ) -> object:
            self.on_batch(inputs, self.run.trainer.callback_handler.train_dataloader)
            if NotFinite in self._subjects:
                self[NotFinite].remember(original, model, inputs, args, kwargs)
            with Patches() as in_the_step:
                if optimizer is not None:
                    self.watch_passes(in_the_step, optimizer)
                return original(model, inputs, *args, **kwargs)

        patches.wrap(self.run.trainer, "training_step", training_step)
        if optimizer is not None:
            patches.enter(optimizer.register_step_pre_hook(self.before_step))
            patches.enter(optimizer.register_step_post_hook(self.after_step))

    def on_batch(self, batch: object, loader: object) -> None:
        self.run.batches += 1
        self._tell("on_batch", batch, loader)

    def after_call(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if self.is_looking and type(module).__hash__ is not None:
            self.run.models.add(module)
            for subject in self._subjects.values():
                subject.after_call(module, args, kwargs)  # type: ignore[arg-type]

    def _backward(
        self, original: Function, roots: Iterable[Tensor], *args: object, **kwargs: object
    ) -> object:
        is_replayed = NotFinite in self._subjects and self[NotFinite].is_replaying
        if not kwargs.get("accumulate_grad") or running_backward_node() is not None or is_replayed:
            return original(roots, *args, **kwargs)
        self._passes += 1
        self._tell("before_backward", list(roots))
        result = original(roots, *args, **kwargs)
        self._tell("after_backward")
        return result

    def before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if NotFinite in self._subjects and (self.is_looking or NotFinite in self.stays):
            self[NotFinite].trace_if_doomed(optimizer)  # with the run's modes and autograd on
        self._tell("before_step", optimizer)

    def after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._tell("after_step", optimizer)
        was_looking = self.is_looking
        self._steps[id(optimizer)] += 1
        if was_looking and not self.is_looking:
            self.judge()

    @property
    def can_judge(self) -> bool:
        return max(self._steps.values(), default=0) >= _ENOUGH_TO_JUDGE

    def judge(self) -> None:
        with looking():
            for subject in self._subjects.values():
                subject.judge()


def _unless(known: Optimizer | None, hook: Callable[..., None]) -> Callable[..., None]:
    return lambda optimizer, *call: None if optimizer is known else hook(optimizer, *call)
