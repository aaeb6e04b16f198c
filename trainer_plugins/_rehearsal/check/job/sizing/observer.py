"""Tells the memory tracker what the job is doing, through torch's hooks."""

import collections
import dataclasses
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from trainer_plugins._core import torch_compat
from trainer_plugins._core.patching import Patches
from trainer_plugins.simulator._interface import Tracker, Use, allocation_on_device

OUTSIDE_LOOPS = "the script"


@dataclasses.dataclass(frozen=True)
class Stage:
    """A part of the job with one batch size, which `option` sets."""

    name: str
    option: str = "batch_size"
    batch_size: int = 0  # 0 if unknown


class Observer:
    """Labels memory by its use, and divides the run into stages such as training and evaluation.

    `stages` holds, for each GPU, the moment at which each past stage ended.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self.stage = tracker, Stage(OUTSIDE_LOOPS)
        self.stages: dict[int, list[tuple[int, Stage]]] = collections.defaultdict(list)
        # For each GPU, what layers have made and still held at their end.
        self.recomputable: dict[int, set[int]] = collections.defaultdict(set)
        self.layer_count, self.checkpoints, self.trains_a_small_part = 0, False, False
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._layer_start: dict[int, int] = {}

    def install(self, patches: Patches) -> None:
        patches.enter(modules.register_module_forward_pre_hook(self._before_forward))
        patches.enter(modules.register_module_forward_hook(self._after_forward))
        patches.enter(optimizers.register_optimizer_step_pre_hook(self._before_step))
        patches.enter(optimizers.register_optimizer_step_post_hook(self._after_step))

    def begin(self, stage: Stage) -> None:
        for index in list(self._tracker.gpus):
            self.stages[index].append((len(self._tracker.gpu(index).events), self.stage))
        self.stage, self._tracker.default_use = stage, Use.ACTIVATIONS

    def stretches(self, index: int) -> Iterator[tuple[int, int, Stage]]:
        """The moments at which each stage began and ended on that GPU."""
        start = 0
        for end, stage in (*self.stages[index], (len(self._tracker.gpu(index).events), self.stage)):
            yield start, end, stage
            start = end

    def _before_forward(self, module: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if module not in self._seen:
            self._meet(module)
        if not self.stage.batch_size and args and getattr(args[0], "ndim", 0) > 1:
            self.begin(Stage(OUTSIDE_LOOPS, batch_size=len(args[0])))
        if isinstance(module, nn.Embedding) and args:
            self._tracker.notice_tokens(module.num_embeddings, args[0].shape)
        if module in self._layers:
            self.checkpoints |= torch_compat.running_backward_node() is not None
            self._layer_start = {i: len(gpu.events) for i, gpu in self._tracker.gpus.items()}

    def _meet(self, model: nn.Module) -> None:
        if self._tracker.default_use is Use.OTHER:
            self._tracker.default_use = Use.ACTIVATIONS
        for part in model.modules():
            self._seen.add(part)
            for table in torch_compat.tensor_tables_of(part):
                self._tracker.label(table.values(), Use.WEIGHTS)
        sized = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
        sizes = [(p.numel(), p.requires_grad) for p in sized]
        trained = sum(size for size, is_trained in sizes if is_trained)
        self.trains_a_small_part |= 0 < trained < sum(size for size, _ in sizes) / 5
        layers = list(_layers_of(model))
        self._layers.update(layers)
        self.layer_count = max(self.layer_count, len(layers))

    def _after_forward(self, module: nn.Module, args: object, output: object) -> None:
        if module in self._layers and torch.is_grad_enabled():
            with torch_compat.without_modes():
                outputs = list(map(allocation_on_device, torch_compat.tensors_in(output)))
            for index, start in self._layer_start.items():
                gpu = self._tracker.gpu(index)
                kept = {made.number for made in outputs if made and made.gpu is gpu}
                self.recomputable[index] |= gpu.held(start) - kept

    def _before_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        parameters = torch_compat.parameters_of(optimizer)
        self._tracker.label(parameters, Use.WEIGHTS)
        self._tracker.label((parameter.grad for parameter in parameters), Use.GRADIENTS)
        state = torch_compat.tensors_in(list(optimizer.state.values()))
        self._tracker.label(state, Use.OPTIMIZER_STATE)
        self._tracker.default_use = Use.OPTIMIZER_STATE

    def _after_step(self, optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        self._tracker.default_use = Use.ACTIVATIONS


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The blocks that checkpointing would wrap: those of the outermost lists of modules."""
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
    if is_list and all(any(True for _ in child.children()) for child in children):
        yield from children
    else:
        for child in children:
            yield from _layers_of(child)
