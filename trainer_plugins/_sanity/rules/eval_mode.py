"""Finds a model that trains in `eval()` mode, in which `from_pretrained` leaves it."""

from torch import nn

from trainer_plugins._core.findings.site import Site

from .rule import Rule, Run


class EvalMode(Rule):
    """Follows the trained modules that are in `eval()` mode at every backward pass."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._site: Site | None = None
        self._with_checkpointing: list[nn.Module] = []
        self._dropouts: list[nn.Module] = []

    def after_backward(self) -> None:
        if self._site is None:
            self._site = Site.of_caller()
            self._find_idle_modules()
        for modules in (self._with_checkpointing, self._dropouts):
            if any(module.training for module in modules):
                modules.clear()

    def _find_idle_modules(self) -> None:
        trained = [m for m in self.run.modules() if not m.training and _has_a_gradient(m)]
        self._with_checkpointing = [m for m in trained if vars(m).get("gradient_checkpointing")]
        parts = {part for module in trained for part in module.children()}
        self._dropouts = [part for part in parts if isinstance(part, nn.Dropout) and part.p]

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


def _has_a_gradient(module: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in module.parameters())
