"""Takes a trainer to the later steps that the user's code waits for, and to its last."""

import functools
import math

from trainer_plugins._core import peers
from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.frames import is_stock, is_stock_class

from ....cut.evaluation import evaluation_strategy
from ...messages import Departure
from . import checkpoints, log_history
from .comparisons import TRAINER, Site
from .loop import Loop, LoopSite
from .steering import Steering

_EPOCH_EVENTS = ("on_epoch_begin", "on_epoch_end")
_NOISE = 1e-6  # of a quotient of floats, which must not tip its rounding
_MAX_EPOCHS = 10  # whose ends a callback gets to see, besides the last one's


class Jumps:
    """The steering sees a trainer's run as one loop, whose iteration is `state.global_step`."""

    def __init__(self, steering: Steering, trainer: Trainer, planned: int) -> None:
        self._steering, self._trainer = steering, trainer
        self.loop = Loop(steering, LoopSite(f"{type(trainer).__name__}.train()", 0, 0), None)
        self.loop.end, self._steps_per_epoch = planned, 1
        steering.train(self.loop)
        assert self.loop.pace is not None
        self.loop.pace.index.at = {self.loop.site: 0}  # The job can read the step.
        callbacks = trainer.callback_handler.callbacks
        self._callbacks = [each for each in callbacks if not is_stock_class(type(each))]
        methods = (getattr(each, name, None) for each in self._callbacks for name in _EPOCH_EVENTS)
        self._hears_epochs = not all(map(is_stock, methods))
        saves = trainer.args.save_strategy != "no"
        self._named_checkpoints = sorted(steering.named_checkpoints) if saves else []

    @functools.cached_property
    def _is_wanted(self) -> bool:
        """Whether the first steps ran code of the user's. A library's own supports any step."""
        trainer, steering = self._trainer, self._steering
        schedule = getattr(trainer.lr_scheduler, "lr_lambdas", None)
        is_own = not (is_stock_class(type(trainer)) and is_stock_class(type(trainer.model)))
        is_own |= bool(self._callbacks) or not (schedule and all(map(is_stock, schedule)))
        is_own |= steering.comparisons.move_with(self.loop.site)  # as in a reward function
        is_own |= bool(self._named_checkpoints)
        is_own &= steering.departures.allows(Departure.JUMP)
        return any(peers.share(peers.new_key("jumps"), is_own, with_all=True))

    @property
    def has_more(self) -> bool:
        return self._is_wanted and self._trainer.state.global_step < self.loop.end

    def begin_step(self, *, may_jump: bool) -> None:
        loop, state = self.loop, self._trainer.state
        loop.iteration, may_jump = state.global_step, may_jump and self.has_more
        if not self._steering.begin_iteration(loop, must_steer=may_jump):
            self._is_wanted = False
        if loop.iteration > state.global_step:
            state.global_step, state.max_steps = loop.iteration, int(loop.end)

    def end_step(self) -> None:
        """Asks what the trainer itself does, since a callback may wait for one of its events."""
        args, state, self.loop.has_stepped = self._trainer.args, self._trainer.state, True
        self._steering.counting.raise_attribute(state, "num_input_tokens_seen")
        if self.loop.ahead:
            state.epoch = state.global_step / self._steps_per_epoch
        elif args.max_steps <= 0 and self.loop.end:  # The trainer has rounded its steps up.
            self._steps_per_epoch = max(
                math.floor(self.loop.end / args.num_train_epochs + _NOISE), 1
            )
        elif state.epoch:
            self._steps_per_epoch = math.ceil(state.global_step / state.epoch - _NOISE)
        strategies = {
            "logging_steps": args.logging_strategy,
            "eval_steps": evaluation_strategy(args),
            "save_steps": args.save_strategy,
        }
        for name, strategy in strategies.items():
            if strategy == "steps" and self._callbacks:
                self._ask(f"v[0] % {max(int(getattr(state, name, getattr(args, name))), 1)} == 0")
        for step in self._named_checkpoints:  # The job may load one of them after it has trained.
            self._ask(f"v[0] == {step}")
        ends_an_epoch = self.loop.ahead and state.global_step % self._steps_per_epoch == 0
        if ends_an_epoch and (self._hears_epochs or state.global_step in self._named_checkpoints):
            self._trainer.control.should_epoch_stop = True
        if self._hears_epochs:
            self._ask_for_epochs()

    def complete_the_history(self) -> None:
        """A callback of the user's may log and evaluate on any schedule, so it rules this out.

        So does a checkpoint whose number the job computes, for it may take that from an entry.
        """
        is_known = not self._callbacks and checkpoints.COMPUTED not in self._named_checkpoints
        if is_known and self.loop.end:
            log_history.complete(self._trainer, int(self.loop.end), self._steps_per_epoch)

    def _ask_for_epochs(self) -> None:
        """Comes to the start of the last epoch and the ends of two, or more for a branch's sake."""
        step, steps_per_epoch = self._trainer.state.global_step, self._steps_per_epoch
        epoch = step // steps_per_epoch + 1
        if epoch <= (_MAX_EPOCHS if self._steering.branches.not_taken else 2):
            self._ask(f"v[0] == {epoch * steps_per_epoch}")
        self._ask(f"v[0] == {(self.loop.end - 1) // steps_per_epoch * steps_per_epoch}")

    def _ask(self, formula: str) -> None:
        site = Site(TRAINER, None, formula, ("state.global_step",))
        self._steering.ask(site, [self._trainer.state.global_step])
