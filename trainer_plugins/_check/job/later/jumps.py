"""Sets a trainer's step counter to the later steps that the user's code waits for."""

from .... import _peers
from ...._base.foreign import Trainer, TrainerControl
from ...._base.notes import note
from ...._cut.evaluation import evaluation_strategy
from .questions import Questions
from .tallies import Tallies

_MOST_JUMPS = 8


class Jumps:
    """`steps` are those that are yet to be taken, of the `planned` ones of the real run."""

    def __init__(self, trainer: Trainer, planned: int) -> None:
        self._trainer, self._planned = trainer, planned
        self._questions, self._tallies = Questions(), Tallies(())
        self._has_caught_up = False
        self.steps, self._beyond = list[int](), list[int]()

    def listen(self) -> None:
        trainer = self._trainer
        trainer.state.global_step = self._questions.counter(trainer.state.global_step)
        self._tallies = Tallies([trainer, *trainer.callback_handler.callbacks])

    def listen_to_tallies(self) -> None:
        self._tallies.listen(int(self._trainer.state.global_step))

    def on_event(self, event: str) -> None:
        is_before_the_count = event in ("on_step_begin", "on_substep_end") or "optimizer" in event
        self._questions.phase = "on_step_begin" if is_before_the_count else event

    def choose(self, steps_ahead: int, key: str) -> None:
        """Among those after the ones that run anyway. All ranks take the same."""
        state, questions = self._trainer.state, self._questions
        after = int(state.global_step) + steps_ahead
        self._tallies.settle()
        own = questions.steps_that_differ(after, self._planned, self._periods())
        own |= self._tallies.steps_that_differ(after, self._planned)
        own |= {state.max_steps} if questions.mention(state.max_steps) else set()
        every = set[int]().union(*_peers.share(f"{key}/jumps", own, with_all=True))
        self.steps, self._beyond = sorted(every)[:_MOST_JUMPS], sorted(every)[_MOST_JUMPS:]

    def catch_up(self, control: TrainerControl) -> None:
        """Evaluate and save once, if the real run has done either before the next jump's step."""
        if not self.steps or self._has_caught_up:
            return
        periods = {event: steps for event, steps in self._periods().items() if event != "on_log"}
        if any(period < self.steps[0] for period in periods.values()):
            self._has_caught_up = True
            control.should_evaluate |= "on_evaluate" in periods
            control.should_save |= "on_save" in periods

    def take(self) -> None:
        """As a step begins."""
        state = self._trainer.state
        step = max(self.steps.pop(0), int(state.global_step) + 1)
        note(f"the step counter jumps to {step:,}, which the job's code waits for")
        self._tallies.skip(step - 1 - int(state.global_step))
        state.global_step = self._questions.counter(step - 1)

    def finish(self) -> None:
        state = self._trainer.state
        state.global_step = now = int(state.global_step)
        self._tallies.settle()
        left = self._questions.steps_that_differ(now, self._planned, self._periods())
        if left := left | {*self.steps, *self._beyond}:
            note(f"what the job does at step {min(left):,} is not reached")

    def _periods(self) -> dict[str, int]:
        """The steps between two of each event that comes by steps."""
        args, state = self._trainer.args, self._trainer.state
        settings = {
            "on_log": ("steps", "logging_steps"),
            "on_evaluate": (evaluation_strategy(args), "eval_steps"),
            "on_save": (args.save_strategy, "save_steps"),
        }
        return {
            event: max(int(getattr(state, name, getattr(args, name))), 1)
            for event, (strategy, name) in settings.items()
            if strategy == "steps"
        }
