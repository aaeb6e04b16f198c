"""Implements the two runs of `align`: the parallel one records, and the single one follows."""

import dataclasses
import functools
import itertools
import math
import os
import random
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
_DEEPSPEED = (
    "DeepSpeed steps inside backward() and keeps the gradients to itself. Compare the script "
    "without its DeepSpeed config"
)


class Tensors(dict[str, Any]):
    """A message: one step's weights or gradients, by name."""


class Comparison(list[tuple[str, list[str]]]):
    """A message: each step's two losses in words, and what differs."""


def _refusal(message: str) -> JobError:
    return JobError(Failure(Cause.DEPARTURE, message))


@dataclasses.dataclass
class ParallelRun:
    """Stores each step's weights, gradients and loss in `shared`."""

    script: Script
    steps: int
    ranks: int
    on_cpu: bool
    shared: RunFolder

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

        from . import recording
        from .ranks import RanksWatch

        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(0)  # for what a script draws before its trainer seeds
        self._rank, self._step, self._runs = rank, 0, itertools.count()
        recorder = recording.Recorder(self._before_step, self._after_backward)
        short_run = ShortRun(self.steps, directory, self._adjust_arguments, RanksWatch(self.shared))
        stand_ins.install(patches, short_run.stand_ins())
        recording.without_functional_dropout(patches)
        # Only on request: the script is to be compared as it is.
        if self.script.config_path and self.script.config:
            attach_to_every_trainer(patches, self.script.config)
        on_every_trainer(patches, lambda trainer, _: self._follow(trainer, recorder, patches))

    def _adjust_arguments(self, args: TrainingArguments) -> None:
        from .recording import comparable_arguments

        if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise _refusal(_DEEPSPEED)
        comparable_arguments(args)
        args.use_cpu = self.on_cpu

    def _follow(self, trainer: Trainer, recorder: Any, patches: Patches) -> None:
        if not hasattr(trainer, "training_step"):
            raise _refusal(f"{type(trainer).__name__} is not a transformers Trainer")
        if getattr(trainer, "is_deepspeed_enabled", False):  # through an accelerate plugin
            raise _refusal(_DEEPSPEED)
        recorder.install(patches, trainer)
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

    rtol: float
    atol: float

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
        import torch

        from trainer_plugins.alignment._tensors import difference

        from .recording import StepRecord, add_samples, gradients_of

        parts = [part for part in self.shared.read(StepRecord) if part.step == self._step]
        samples: dict[str, tuple[int, int]] = {}
        for part in parts:
            add_samples(samples, part.samples)
        if samples != record.samples:
            raise _refusal(
                f"the two runs got different samples in step {self._step + 1}: the collator, "
                "sampler or dataset is random, or depends on the batch size"
            )
        loss = math.fsum(part.loss for part in parts) / self.ranks
        compare = functools.partial(difference, rtol=self.rtol, atol=self.atol)
        problems = [compare("loss", torch.tensor(loss), torch.tensor(record.loss))]
        actual = self.shared.get(Tensors, ("gradients", self._step)) or Tensors()
        expected = gradients_of(model)
        differences = (
            compare(f"gradient of {n}", actual.get(n), expected.get(n), is_gradient=True)
            for n in expected | actual
        )
        gradients = list(filter(None, differences))
        problems += gradients[:_MAX_GRADIENTS_SHOWN]
        if len(gradients) > _MAX_GRADIENTS_SHOWN:
            problems.append(f"{len(gradients)} of {len(expected)} gradients differ")
        losses = f"loss {loss:.6f} on {self.ranks} ranks, {record.loss:.6f} on one"
        self._verdicts.append((losses, list(filter(None, problems))))
        self._step += 1

    def _finish(self) -> None:
        super()._finish()
        self.shared.post(self._verdicts)
