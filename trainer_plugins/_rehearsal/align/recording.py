"""Records the loss, gradients and samples of each training step, for `align`."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.foreign import Function, Method, Trainer, TrainingArguments
from trainer_plugins._core.notes import note
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import map_tensors, plain_name
from trainer_plugins._core.upstream import TRAIN_SAMPLER
from trainer_plugins._placement.repair.modules import named_tensors_of
from trainer_plugins.alignment._tensors import whole
from trainer_plugins.alignment._trace import gradient_of, unwrapped

from .samples import Samples

_RANDOMNESS = re.compile(
    "dropout|pdrop|drop_prob|drop_path|layerdrop|jitter|mask_(time|feature)_prob"
)
_WIDENED = (
    "weights in half precision are float32, since their rounding is above the tolerance. "
    "To keep them as they are, pass --rtol 0.1"
)


@dataclasses.dataclass
class StepRecord:
    """One rank's part of one optimizer step."""

    step: int = 0
    loss: float = 0.0
    samples: Samples = dataclasses.field(default_factory=Samples)


class Recorder:
    """Calls `before_step(model)` ahead of each step, and `after_backward(model, record)` in it.

    Weights and inputs whose dtype rounds by more than `rtol` become float32.
    """

    def __init__(
        self,
        before_step: Callable[[nn.Module], None],
        after_backward: Callable[[nn.Module, StepRecord], None],
        rtol: float,
    ) -> None:
        self._before_step, self._after_backward = before_step, after_backward
        self._too_coarse = [
            x for x in (torch.bfloat16, torch.half) if torch.finfo(x).eps * 8 > rtol
        ]
        self._record: StepRecord | None = None
        self._passes: list[Callable[[], Tensor]] = []  # of the current step, to be run again

    def install(self, patches: Patches, trainer: Trainer, handler: object) -> None:
        patches.wrap(trainer, "training_step", functools.partial(self._training_step, trainer))
        patches.wrap(trainer.accelerator, "clip_grad_norm_", functools.partial(self._clip, trainer))
        # The strategies stay as they are, since early stopping and some schedules insist on one.
        for event in ("on_step_end", "on_epoch_end"):
            patches.wrap(handler, event, _only_log)
        for name in ("prepare", "prepare_model"):
            patches.wrap(trainer.accelerator, name, self._prepare)
        if getattr(type(trainer), TRAIN_SAMPLER).__module__ == "transformers.trainer":
            patches.wrap(trainer, TRAIN_SAMPLER, functools.partial(_fixed_order, trainer))

    def _prepare(self, original: Function, *args: object, **kwargs: object) -> object:
        """DDP and FSDP keep the dtype that a model has when they wrap it."""
        for model in args:
            if isinstance(model, nn.Module):
                self._widen_weights(model)
        return original(*args, **kwargs)

    def _widen_weights(self, model: nn.Module) -> None:
        for _, tensor in named_tensors_of(model):
            # A subclass, such as a quantised weight, may store other values in that dtype.
            if tensor.dtype in self._too_coarse and type(tensor) in (Tensor, nn.Parameter):
                note(_WIDENED)
                tensor.data = tensor.data.float()

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in self._too_coarse else tensor

    def _training_step(
        self, trainer: Trainer, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> object:
        if self._record is None:
            self._record, self._passes = StepRecord(), []
            for value in vars(trainer).values():
                if isinstance(value, nn.Module):
                    _turn_dropout_off(value)
                    self._widen_weights(value)
            self._before_step(unwrapped(trainer.model))
        self._record.samples.add(inputs)
        if isinstance(inputs, MutableMapping):
            inputs.update(map_tensors(self._widened, dict(inputs)))
        # A loss may take the labels out of its batch, or change a tensor in place.
        kept = map_tensors(torch.clone, copy.copy(inputs))
        self._passes.append(functools.partial(original, model, kept, *args, **kwargs))
        loss = original(model, inputs, *args, **kwargs)
        self._record.loss += loss.item()
        return loss

    def repeat(self, model: nn.Module) -> float:
        """Runs the step's passes again, with the next random numbers, and returns the loss."""
        model.zero_grad()
        return sum(run().item() for run in self._passes)

    def _clip(
        self, trainer: Trainer, original: Function, *args: object, **kwargs: object
    ) -> object:
        """Gradients are read before clipping, which would hide a wrong scale."""
        if self._record is not None:
            self._after_backward(unwrapped(trainer.model), self._record)
            self._record = None
        return original(*args, **kwargs)


def _only_log(original: Function, *args: object, **kwargs: object) -> object:
    control: Any = original(*args, **kwargs)
    control.should_evaluate = control.should_save = False
    return control


def comparable_arguments(args: TrainingArguments) -> None:
    """Take out of the arguments whatever makes two correct runs differ, or is not compared."""
    if args.bf16 or args.bf16 is None or args.fp16 or args.tf32:
        note("mixed precision is off, since its rounding is above the tolerance")
    args.bf16 = args.fp16 = args.bf16_full_eval = args.fp16_full_eval = args.torch_compile = False
    args.tf32 = args.neftune_noise_alpha = None
    args.dataloader_drop_last = True  # accelerate would fill a short batch with repeats
    args.max_grad_norm = args.max_grad_norm or float("inf")
    args.eval_on_start = args.auto_find_batch_size = False


def without_functional_dropout(patches: Patches) -> None:
    def identity(original: Function, input: Tensor, *args: object, **kwargs: object) -> Tensor:
        return input

    def attention(original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        return original(*args, **kwargs | {"dropout_p": 0.0})

    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"):
        patches.wrap(nn.functional, name, identity)
    patches.wrap(nn.functional, "scaled_dot_product_attention", attention)
    patches.set(torch.backends.cudnn, "allow_tf32", False)


def _turn_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        for holder in (module, vars(module).get("config")):
            for name, value in getattr(holder, "__dict__", {}).items():
                if type(value) is float and _RANDOMNESS.search(name):
                    setattr(holder, name, 0.0)


def _fixed_order(
    trainer: Trainer, original: Function, dataset: Any = None, **kwargs: object
) -> object:
    """One shuffle for both runs. Trainer's own may depend on the batch size."""
    dataset = kwargs.get("train_dataset", dataset) or trainer.train_dataset
    if not hasattr(dataset, "__len__"):
        return None
    return torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()


def _on_host(tensor: Tensor) -> Tensor:
    return whole(tensor).cpu()


def weights_of(model: nn.Module, *, trainable_only: bool) -> dict[str, object]:
    tensors = named_tensors_of(model)
    return {plain_name(n): _on_host(t) for n, t in tensors if t.requires_grad or not trainable_only}


def gradients_of(model: nn.Module) -> dict[str, Any]:
    named = model.named_parameters()
    return {plain_name(name): _on_host(gradient_of(p)) for name, p in named if p.requires_grad}


def batch_norm_in(model: nn.Module) -> str | None:
    """The name of a layer that normalises by the statistics of its own rank's batch."""
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
    return next((n for n, m in model.named_modules() if isinstance(m, kinds) and m.training), None)


@torch.no_grad()
def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, tensor in named_tensors_of(model):
        if plain_name(name) in weights:
            tensor.copy_(weights[plain_name(name)])
