"""Finds weights that a step has made NaN or infinite."""

import gc
import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer_plugins._core.findings.finding import NOT_FINITE, UNTRACED
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.torch_compat import parameters_of

from .rule import Rule, Run
from .values import is_readable, not_finite

if TYPE_CHECKING:
    from .tracer import Tracer

_FIND_IT = "find the operation with torch.autograd.set_detect_anomaly(True)"


class _Divergence(NamedTuple):
    """The update that has made these weights NaN."""

    weights: list[weakref.ref[Tensor]]
    optimizer: weakref.ref[Optimizer]
    rate: float


def _rate_of(optimizer: Optimizer, *, at_its_peak: bool = False) -> float:
    groups, names = optimizer.param_groups, ["lr"]
    if at_its_peak:  # A warm-up starts below it.
        groups, names = [*groups, optimizer.defaults], ["lr", "initial_lr", "max_lr"]
    return max(float(group.get(name) or 0) for group in groups for name in names)


class NotFinite(Rule):
    """An update raises a suspicion, which must still hold when the step is over.

    So a job that puts a bad step right by itself is left alone. A loop that is no trainer's may
    also do so later, and its finding is then withdrawn. `check` may set a `tracer`.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._was_finite: dict[int, bool] = {}  # by id, at first sight: a mask of -inf never was
        self._suspects: list[Tensor] = []
        self._had_finite_gradients = False
        self._site: Site | None = None
        self._divergence: _Divergence | None = None
        self._compared: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # with that divergence
        self.tracer: Tracer | None = None

    @property
    def _is_on(self) -> bool:
        has_reported = any(map(self.run.has_found, (NOT_FINITE, UNTRACED)))
        return self.run.context.has_real_values() and not has_reported

    def _meet(self, weights: list[Tensor]) -> None:
        if self._is_on:
            new = [w for w in weights if id(w) not in self._was_finite and is_readable(w)]
            self._was_finite |= dict.fromkeys(map(id, new), True)
            self._was_finite |= dict.fromkeys(map(id, not_finite(new)), False)

    def _newly_not_finite(self, weights: list[Tensor]) -> list[Tensor]:
        return not_finite(w for w in weights if self._was_finite.get(id(w))) if self._is_on else []

    def begin(self) -> None:
        self._meet(self.run.trained_weights())

    def before_update(self, optimizer: Optimizer) -> None:
        if self._divergence and self._is_put_right(self._divergence, optimizer):
            self._divergence = None
            self.run.withdraw(NOT_FINITE, UNTRACED)
        self._meet(parameters_of(optimizer))

    def _is_put_right(self, divergence: _Divergence, optimizer: Optimizer) -> bool:
        """Whether the job trains on from sound weights, as after a rollback or a rate finder.

        A new optimizer at the same rate is the next fold or seed, which does not mend the last.
        """
        if optimizer is not divergence.optimizer():
            is_slower = _rate_of(optimizer, at_its_peak=True) < divergence.rate
            if optimizer in self._compared or not is_slower:
                return False
            self._compared.add(optimizer)
            gc.collect()  # A scheduler's cycle may still hold a copy that the job has dropped.
        return not not_finite(weight() for weight in divergence.weights)

    def after_update(self, optimizer: Optimizer) -> None:
        if broken := self._newly_not_finite(parameters_of(optimizer)):
            self._suspects += broken
            gradients = [weight.grad for weight in broken if weight.grad is not None]
            self._had_finite_gradients = bool(gradients) and not not_finite(gradients)
            self._site = Site.of_caller()
            if self.run.trainer is None:
                weights = [weakref.ref(weight) for weight in broken]
                self._divergence = _Divergence(weights, weakref.ref(optimizer), _rate_of(optimizer))

    def after_step(self) -> None:
        # The model's weights come first, since an optimizer's copies of them have no names.
        suspects, self._suspects = self._suspects, []
        if broken := self._newly_not_finite(self.run.trained_weights()) or self._newly_not_finite(
            suspects
        ):
            self._report(broken)
        elif self.tracer is not None:
            self.tracer.origin = None

    def _report(self, broken: list[Tensor]) -> None:
        site, test = self._site or Site.of_caller(), NOT_FINITE
        if self.tracer is not None and (origin := self.tracer.origin):
            site, cause, fix = origin.site, f": {origin.words}", origin.fix
        elif not self._had_finite_gradients:
            test, cause, fix = UNTRACED, "", _FIND_IT
        elif broken[0].dtype == torch.float16:
            cause = ": the gradients were finite, and the optimizer's arithmetic in float16 was not"
            fix = "keep the trained weights in float32, or use bfloat16"
        else:
            cause, fix = ": the gradients were finite, and the update was not", "lower the rate"
        problem = f"after a step, NaN or infinity is in {self.run.name_some(broken)}{cause}"
        subject = f"parameter {self.run.names_of(broken[:1])[0]}"
        self.run.find(site, test, problem, fix, subject)
        self.run.confirm(test, "a weight is no longer finite")
