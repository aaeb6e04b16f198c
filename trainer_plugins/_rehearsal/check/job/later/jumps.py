"""Takes a trainer to the later steps that the user's code waits for, and to its last."""

from trainer_plugins._core import peers
from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.frames import is_stock, is_stock_class

from ....cut.evaluation import evaluation_strategy
from ...messages import Departure
from .loop import Loop, LoopSite
from .steering import Steering


class Jumps:
    """The steering sees a trainer's run as one loop, whose iteration is `state.global_step`."""

    def __init__(self, steering: Steering, trainer: Trainer, planned: int) -> None:
        self._steering, self._trainer = steering, trainer
        self.loop = Loop(steering, LoopSite(f"{type(trainer).__name__}.train()", 0, 0), None)
        self.loop.end, self._epochs_per_step = planned, 0.0
        steering.train(self.loop)
        assert self.loop.pace is not None
        self.loop.pace.index.at = {self.loop.site: 0}  # The job can read the step.
        callbacks = trainer.callback_handler.callbacks
        self._has_callbacks = not all(is_stock_class(type(each)) for each in callbacks)
        # A library's own code and schedules support any step, so there is nothing to look for.
        schedule = getattr(trainer.lr_scheduler, "lr_lambdas", None)
        is_own = not (is_stock_class(type(trainer)) and is_stock_class(type(trainer.model)))
        is_own |= self._has_callbacks or not (schedule and all(map(is_stock, schedule)))
        is_own &= steering.departures.allows(Departure.JUMP)
        self._is_wanted = any(peers.share(peers.new_key("jumps"), is_own, with_all=True))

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
        if self.loop.ahead:
            state.epoch = state.global_step * self._epochs_per_step
        elif args.max_steps <= 0 and self.loop.end:
            self._epochs_per_step = args.num_train_epochs / self.loop.end
        else:
            self._epochs_per_step = (state.epoch or 0) / state.global_step
        strategies = {
            "logging_steps": args.logging_strategy,
            "eval_steps": evaluation_strategy(args),
            "save_steps": args.save_strategy,
        }
        for name, strategy in strategies.items():
            if strategy == "steps" and self._has_callbacks:
                period = max(int(getattr(state, name, getattr(args, name))), 1)
                site = name, f"v[0] % {period} == 0", ("state.global_step",), None
                self._steering.ask(site, [state.global_step])
