"""Finds a model that trains in `eval()` mode, as `from_pretrained` or an evaluation leaves it."""

import weakref

from torch import nn
from torch.optim import Optimizer

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.torch_compat import parameters_of

from .rule import Rule, Run


class EvalMode(Rule):
    """Follows the trained modules that are in `eval()` mode at every backward pass.

    It also follows the models that began in training mode, in case an evaluation leaves one so.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._site: Site | None = None
        self._with_checkpointing: list[nn.Module] = []
        self._dropouts: list[nn.Module] = []
        self._began_training = weakref.WeakSet[nn.Module]()
        self._has_lapsed = False  # whether one of those was in `eval()` mode at the latest pass

    def after_backward(self) -> None:
        if self._site is None:
            self._site = Site.of_caller()
            self._find_idle_modules()
            self._find_training_models()
        self._has_lapsed = any(not model.training for model in self._began_training)
        for modules in (self._with_checkpointing, self._dropouts):
            if any(module.training for module in modules):
                modules.clear()

    def _find_idle_modules(self) -> None:
        trained = [m for m in self.run.modules() if not m.training and _has_a_gradient(m)]
        self._with_checkpointing = [m for m in trained if vars(m).get("gradient_checkpointing")]
        parts = {part for module in trained for part in module.children()}
        self._dropouts = [part for part in parts if isinstance(part, nn.Dropout) and part.p]

    def _find_training_models(self) -> None:
        """Takes whole models alone, since a job may freeze one of their parts on purpose."""
        modules = self.run.modules()
        for model in set(modules) - {part for module in modules for part in module.children()}:
            has_a_mode = any(map(_depends_on_the_mode, model.modules()))
            if model.training and has_a_mode and _has_a_gradient(model):
                self._began_training.add(model)

    def before_update(self, optimizer: Optimizer) -> None:
        """A pass in `eval()` mode is harmless unless it trains, as a saliency map's does not."""
        for model in list(self._began_training) if self._has_lapsed else ():
            weights = set(map(id, model.parameters()))
            if not (model.training or weights.isdisjoint(map(id, parameters_of(optimizer)))):
                self._began_training.remove(model)
                self.run.context.note(
                    f"{type(model).__name__} has gone into eval() mode and trains on in it, at "
                    f"{Site.of_caller().place}, so its dropout and batch statistics stop. Unless "
                    "that is meant, call model.train() after each evaluation"
                )

    def judge(self) -> None:
        if self._site is not None and self._with_checkpointing and self.run.steps:
            self.run.find(
                self._site,
                "eval mode",
                "the model trains in eval() mode, so the gradient checkpointing that the job has "
                "asked for never acts, and neither does dropout",
                "call model.train() before the loop, and again after each evaluation",
            )
        elif self._dropouts and self.run.steps:
            self.run.context.note(
                "the model trains in eval() mode, so its dropout never acts. Unless that is meant, "
                "call model.train() before the loop"
            )
        self._with_checkpointing, self._dropouts = [], []


def _depends_on_the_mode(module: nn.Module) -> bool:
    is_a_dropout = isinstance(module, nn.Dropout) and module.p > 0
    return is_a_dropout or vars(module).get("track_running_stats", False)


def _has_a_gradient(module: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in module.parameters())
