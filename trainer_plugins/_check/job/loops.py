"""Cuts the loops that are not a `Trainer`'s."""

import dataclasses
import dis
import time
import weakref
from collections.abc import Callable

from ..._base.foreign import Function
from ..._base.frames import PLUMBING, frames, package_of
from ..._base.notes import note
from ..._base.patching import Patches
from ..._base.stand_ins import StandIn, install
from ..._base.upstream import BATCHES_YIELDED, LOADER_NEXT
from ..._cut.evaluation import WHOLE_UP_TO
from .coverage import CoverageLog

GRACE_SECONDS = 10  # in which a loop that we cannot end may end by itself
_LONGEST_ACCUMULATION = 256  # backward passes, after which we take it that no optimizer will step
_TRAINERS = ("transformers", "trl")


@dataclasses.dataclass
class _Pass:
    """The counts at which a pass over a loader began."""

    steps: int
    backwards: int
    kernels: int
    forwards: int


class Loops:
    """Ends a pass over a DataLoader early. Calls `stop` for a loop that goes on regardless."""

    def __init__(self, steps: int, coverage: CoverageLog, stop: Callable[[], None]) -> None:
        self._limit, self._coverage, self._stop = steps, coverage, stop
        self._steps = self._backwards = 0
        self._by_optimizer: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._deadline: float | None = None

    def install(self, patches: Patches) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from ..._torch_compat import RUN_BACKWARD
        from .evaluations import Evaluations

        self._evaluations = Evaluations(patches, self._on_evaluate)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(*RUN_BACKWARD, self._backward)
        install(patches, [StandIn(LOADER_NEXT, self._next_batch)])

    def _on_evaluate(self) -> None:
        if not (self._coverage.now.evaluated or _is_in_a_trainer()):  # which says so itself
            self._coverage.on_evaluate()

    def restart(self) -> None:
        self._steps = self._backwards = 0
        self._deadline = None
        self._by_optimizer.clear()

    def _after_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if _is_in_a_trainer():
            return
        self._by_optimizer[optimizer] = self._by_optimizer.get(optimizer, 0) + 1
        # Of two optimizers that take turns, as in a GAN, one counts.
        if optimizer is next(iter(self._by_optimizer)) or self._by_optimizer[optimizer] > max(
            count for other, count in self._by_optimizer.items() if other is not optimizer
        ):
            self._steps += 1
            self._coverage.on_step()

    def _backward(self, original: Function, *args: object, **kwargs: object) -> object:
        if not _is_in_a_trainer():
            self._backwards += 1
            if self._steps >= self._limit or self._backwards > _LONGEST_ACCUMULATION * self._limit:
                self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
                if time.monotonic() > self._deadline:
                    self._stop()
        return original(*args, **kwargs)

    def _next_batch(self, original: Callable[[object], object], iterator: object) -> object:
        from ...simulator import counts

        batches = getattr(iterator, BATCHES_YIELDED)
        if batches == 0 or "_trainer_plugins_pass" not in vars(iterator):
            vars(iterator)["_trainer_plugins_pass"] = _Pass(
                self._steps, self._backwards, counts.kernels, self._evaluations.forwards
            )
            return original(iterator)
        start: _Pass = vars(iterator)["_trainer_plugins_pass"]
        if self._steps > start.steps:  # a later pass, as in a second epoch, takes one step
            is_done = self._steps >= self._limit
        elif self._backwards > start.backwards:
            is_done = batches >= _LONGEST_ACCUMULATION
        else:  # an evaluation, unless it never uses the device
            if self._evaluations.forwards > start.forwards:
                self._on_evaluate()
            is_done = batches >= max(WHOLE_UP_TO, self._limit) and counts.kernels > start.kernels
        batch = original(iterator)  # a loop that ends here anyway is not cut
        if is_done and _is_a_for_loop():
            note("a loop over a DataLoader ends early")
            self._coverage.update(cut=True)
            raise StopIteration
        return batch


def _is_in_a_trainer() -> bool:
    codes = (frame.f_code for frame in frames())
    return any(c.co_name == "train" and package_of(c.co_filename) in _TRAINERS for c in codes)


def _is_a_for_loop() -> bool:
    """Whether the caller is ready for the end: `next(batches)` is not, nor is a trainer."""
    for frame in frames():
        package = package_of(frame.f_code.co_filename)
        if package is None:
            return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("FOR_ITER", "SEND")
        if package not in (*PLUMBING, "tqdm", "rich"):
            return package not in _TRAINERS
    return False
