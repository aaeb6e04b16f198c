"""Implements the two runs of `align`: the parallel one records, and the single one follows."""

import dataclasses
import functools
import itertools
import math
import os
import random
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer_plugins._core import ranks, stand_ins
from trainer_plugins._core.accelerators import hide_other_accelerators
from trainer_plugins._core.foreign import PreTrainedModel, Trainer, TrainingArguments
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.upstream import GPU_COUNT
from trainer_plugins._run.every_trainer import attach_to_every_trainer, on_every_trainer
from trainer_plugins._run.script import Script

from ..cut.trainers import ShortRun
from ..failures import Cause, Failure, JobError
from ..folder import RunFolder

if TYPE_CHECKING:
    from .recording import StepRecord

_MAX_GRADIENTS_SHOWN = 3
_MARGIN = 10  # how much further the ranks must be from one process than that is from itself
_OTHER_SAMPLES = (
    "the two runs got different samples in step {}: the collator, sampler or dataset is random, "
    "or depends on the batch size. Turn augmentation off, and give a loader of your own the "
    "trainer's batch size"
)
_RANDOM_STEP = (
    "one process gave other numbers when it ran step {} again, so the model or the loss draws "
    "random numbers or keeps a state. Put the noise or the mask into the dataset's rows"
)
_BATCH_NORM = (
    "{} is a batch norm, which sees only its own rank's samples. "
    "Put such layers in eval() mode to compare the rest"
)
_DEEPSPEED = (
    "DeepSpeed steps inside backward() and keeps the gradients to itself. Compare the script "
    "without its DeepSpeed config"
)
_OWN_LOOP = (
    "the script trains in a loop of its own, and only a Trainer's steps are compared. Call "
    "assert_models_aligned() in that loop. If a Trainer comes later, import it before the loop"
)


class Tensors(dict[str, Any]):
    """A message: one step's weights or gradients, by name."""


class Comparison(list[tuple[str, list[str]]]):
    """A message: each step's two losses in words, and what differs."""


class _Results(NamedTuple):
    """One step's loss, and its gradients by name."""

    loss: float
    gradients: dict[str, Any]

    @classmethod
    def of(cls, loss: float, model: PreTrainedModel) -> "_Results":
        from .recording import gradients_of

        return cls(loss, gradients_of(model))

    def distance_to(self, other: "_Results") -> float:
        pairs = ((mine, other.gradients.get(name)) for name, mine in self.gradients.items())
        norms = (float((a - b).norm()) for a, b in pairs if b is not None and a.shape == b.shape)
        return math.hypot(self.loss - other.loss, *norms)


def _refusal(message: str) -> JobError:
    return JobError(Failure(Cause.DEPARTURE, message))


def _require_a_trainer(optimizer: object, args: object, kwargs: object) -> None:
    """Nothing cuts a loop of the script's own, so its end may be hours away."""
    if "transformers.trainer" not in sys.modules:
        raise _refusal(_OWN_LOOP)


@dataclasses.dataclass
class ParallelRun:
    """Stores each step's weights, gradients and loss in `shared`."""

    script: Script
    steps: int
    ranks: int
    on_cpu: bool
    shared: RunFolder
    rtol: float
    atol: float

    def __call__(self, directory: Path) -> None:
        with Patches() as patches:
            if self.on_cpu:
                hide_other_accelerators(patches)
                patches.set_environment("CUDA_VISIBLE_DEVICES", "")
                patches.set_environment("ACCELERATE_USE_CPU", "true")
            self._prepare(patches, directory, ranks.rank())
            self.script.run()
        self._finish()
        # All is stored. Gloo's threads sometimes abort a process while Python shuts down.
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)

    def _prepare(self, patches: Patches, directory: Path, rank: int) -> None:
        import numpy
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from . import recording
        from .ranks import RanksWatch

        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(0)  # for what a script draws before its trainer seeds
        self._rank, self._step, self._runs = rank, 0, itertools.count()
        self._recorder = recording.Recorder(self._before_step, self._after_backward, self.rtol)
        short_run = ShortRun(self.steps, directory, self._adjust_arguments, RanksWatch(self.shared))
        stand_ins.install(patches, short_run.stand_ins())
        recording.without_functional_dropout(patches)
        patches.enter(register_optimizer_step_post_hook(_require_a_trainer))
        # Only on request: the script is to be compared as it is.
        if self.script.config_path and self.script.config:
            attach_to_every_trainer(patches, self.script.config)
        on_every_trainer(patches, functools.partial(self._follow, patches))

    def _adjust_arguments(self, args: TrainingArguments) -> None:
        from .recording import comparable_arguments

        if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise _refusal(_DEEPSPEED)
        comparable_arguments(args)
        args.use_cpu = self.on_cpu

    def _follow(self, patches: Patches, trainer: Trainer, handler: object) -> None:
        if not hasattr(trainer, "training_step"):
            raise _refusal(f"{type(trainer).__name__} is not a transformers Trainer")
        if getattr(trainer, "is_deepspeed_enabled", False):  # through an accelerate plugin
            raise _refusal(_DEEPSPEED)
        self._recorder.install(patches, trainer, handler)
        self._settle_batches(trainer, next(self._runs))

    def _settle_batches(self, trainer: Trainer, run: int) -> None:
        args = trainer.args
        if trainer.accelerator.num_processes != self.ranks:
            raise _refusal("the trainer did not become distributed, so there is nothing to compare")
        if self._rank == 0:
            shares = 1 if trainer.accelerator.split_batches else self.ranks
            self.shared.post(args.per_device_train_batch_size * shares, run)

    def _before_step(self, model: PreTrainedModel) -> None:
        from .recording import weights_of

        weights = weights_of(model, trainable_only=self._step > 0)
        if self._rank == 0:
            self.shared.post(Tensors(weights), ("weights", self._step))

    def _after_backward(self, model: PreTrainedModel, record: "StepRecord") -> None:
        from .recording import gradients_of

        gradients = gradients_of(model)
        record.step = self._step
        self.shared.post(record, (self._step, self._rank))
        if self._rank == 0:
            self.shared.post(Tensors(gradients), ("gradients", self._step))
        self._step += 1

    def _finish(self) -> None:
        if not self._step:
            raise _refusal("no Trainer took a step. Is there a whole batch for each rank?")


@dataclasses.dataclass
class SingleRun(ParallelRun):
    """Repeats each stored step on the whole batch, and stores how the two compare."""

    def __post_init__(self) -> None:
        self._verdicts = Comparison()

    def _settle_batches(self, trainer: Trainer, run: int) -> None:
        trainer.args.per_device_train_batch_size = self.shared.get(int, run)
        setattr(trainer.args, GPU_COUNT, min(trainer.args.n_gpu, 1))  # no nn.DataParallel

    def _before_step(self, model: PreTrainedModel) -> None:
        """Start from the parallel run's weights, or Adam would magnify rounding errors."""
        from .recording import load_weights

        if (weights := self.shared.get(Tensors, ("weights", self._step))) is None:
            raise _refusal(f"the parallel run took {self._step} steps, and one process takes more")
        load_weights(model, weights)

    def _after_backward(self, model: PreTrainedModel, record: "StepRecord") -> None:
        from .recording import StepRecord, batch_norm_in
        from .samples import Samples

        parts = [part for part in self.shared.read(StepRecord) if part.step == self._step]
        samples = Samples()
        for part in parts:
            samples.join(part.samples)
        loss = math.fsum(part.loss for part in parts) / self.ranks
        actual = _Results(loss, self.shared.get(Tensors, ("gradients", self._step)) or {})
        expected = _Results.of(record.loss, model)
        problems = self._differences(actual, expected)
        has_other_features = problems and samples.has_other_features(record.samples)
        if samples.tokens != record.samples.tokens or has_other_features:
            raise _refusal(_OTHER_SAMPLES.format(self._step + 1))
        if problems and not any(earlier for _, earlier in self._verdicts):
            self._refuse_a_random_step(model, actual, expected)
            if (layer := batch_norm_in(model)) is not None:
                problems.append(_BATCH_NORM.format(layer))
        losses = f"loss {loss:.6f} on {self.ranks} ranks, {record.loss:.6f} on one"
        self._verdicts.append((losses, problems))
        self._step += 1

    def _refuse_a_random_step(
        self, model: PreTrainedModel, actual: _Results, expected: _Results
    ) -> None:
        """A difference proves nothing if one process differs about as much from itself."""
        again = _Results.of(self._recorder.repeat(model), model)
        is_as_far = _MARGIN * again.distance_to(expected) >= actual.distance_to(expected)
        if is_as_far and self._differences(again, expected):
            raise _refusal(_RANDOM_STEP.format(self._step + 1))

    def _differences(self, actual: _Results, expected: _Results) -> list[str]:
        import torch

        from trainer_plugins.alignment._tensors import difference

        compare = functools.partial(difference, rtol=self.rtol, atol=self.atol)
        problems = [compare("loss", torch.tensor(actual.loss), torch.tensor(expected.loss))]
        got, wanted = actual.gradients, expected.gradients
        differences = (
            compare(f"gradient of {name}", got.get(name), wanted.get(name), is_gradient=True)
            for name in wanted | got
        )
        gradients = list(filter(None, differences))
        problems += gradients[:_MAX_GRADIENTS_SHOWN]
        if len(gradients) > _MAX_GRADIENTS_SHOWN:
            problems.append(f"{len(gradients)} of {len(wanted)} gradients differ")
        return list(filter(None, problems))

    def _finish(self) -> None:
        super()._finish()
        self.shared.post(self._verdicts)
