"""Takes a trainer past its first steps: to its unusual batches, and to its later step numbers."""

import dataclasses
import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from trainer_plugins._core import peers
from trainer_plugins._core.foreign import Trainer, TrainerControl, TrainerState
from trainer_plugins._core.ranks import launched_ranks, real_ranks

from ...cut.evaluation import WHOLE_UP_TO, FirstBatches, evaluation_strategy
from ...cut.trainers import Progress
from ..messages import Departure, Settings
from .coverage import CoverageLog, as_written, cap, real_steps, real_value
from .later import checkpoints
from .later.jumps import Jumps
from .later.steering import Steering
from .resuming import Resuming
from .rows.passes import Pass, PassPlan, Stack, length_of
from .rows.reader import Rows

if TYPE_CHECKING:
    from .learning import Learning
    from .sizing.growth import Growth

# From the second on, each batch runs beside what the one before has left in memory.
EVALUATED_AT_FULL_SIZE = 2
_ENDS_A_BATCH = ("on_substep_end", "on_step_end")


@dataclasses.dataclass
class _Run:
    """One call of `train()`. It first takes `steps` steps, where the real run takes `planned`."""

    trainer: Trainer
    steps: int
    planned: int
    jumps: Jumps
    key: int = dataclasses.field(default_factory=itertools.count().__next__)  # alike on all ranks
    current: Pass | None = None
    taken: int = 0  # steps of the run
    consumed: int = 0  # batches of the epoch
    head: int = 0  # batches of the epoch after which the first steps are done
    has_epochs: bool = False  # PPO's loop fires no such event, and is left as it is.
    growth: "Growth | None" = None
    skipped: list[int] = dataclasses.field(default_factory=list)  # as `_stretches_left` gives them
    later: list[bool] | None = None  # for each batch after the head: whether it is unusual


class TrainerRehearsal(Progress):
    """Follows a trainer's events, and keeps it going until all that is worth running has run.

    A run has three parts: the first `--steps` steps, the unusual batches that `Rows` has picked,
    and the later steps that the user's code waits for. `watch_growth` is given only in the
    full-size run, which leaves the third part out.
    """

    def __init__(
        self,
        settings: Settings,
        rows: Rows,
        coverage: CoverageLog,
        steering: Steering,
        watch_growth: "Callable[[], Growth] | None",
        resuming: Resuming,
    ) -> None:
        self._resuming = resuming
        self._settings, self._rows, self._coverage = settings, rows, coverage
        self._steering, self._departures = steering, steering.departures
        self._watch_growth = watch_growth
        self._run: _Run | None = None
        self._evaluation = Departure.EVALUATION  # what a cut of the current one counts as
        # The data set of the next pass, that pass's plan, and the batches that run before its cut.
        self._expected: tuple[object, PassPlan, float] | None = None
        self._heads: weakref.WeakKeyDictionary[Pass, float] = weakref.WeakKeyDictionary()
        self._evaluated = 0  # batches of the current evaluation
        self.learning: Learning | None = None
        self.limits_length = False  # whether the trainer has a max_length, as TRL's do

    def before_train(self) -> None:
        self._departures.has_started = True

    def on_train(self, trainer: Trainer, rows: object, steps: int, last: int) -> None:
        planned = real_steps(trainer.args, rows, steps)
        self._coverage.on_train(planned, is_cut=last < steps)
        jumps = Jumps(self._steering, trainer, 0 if self._watch_growth else planned)
        self._run = run = _Run(trainer, last - trainer.state.global_step, planned, jumps)
        if self._watch_growth is not None:
            run.growth = self._watch_growth()
            run.growth.tick()
        if self.learning is not None:
            self.learning.begin_training(trainer, planned)

    def after_train(self) -> None:
        if (run := self._run) is not None:
            self._steering.leave(run.jumps.loop)
            if not run.has_epochs:
                self._departures.record(Departure.STEPS, "stopped the trainer early")
            elif not self.is_whole(run.trainer.state):
                run.jumps.complete_the_history()
        self._run = self._expected = None
        if self.learning is not None:
            self.learning.end_training()
        self._rows.forget(self.owns)  # a collator may hold the model
        self._resuming.pause_if_saved()

    def has_written(self, checkpoint: str) -> bool:
        return self._resuming.is_from_the_first_launch(f"{checkpoint}/trainer_state.json")

    def on_resume(self) -> None:
        self._coverage.update(resumed=True)

    def on_event(self, event: str, state: TrainerState) -> None:
        if event == "on_prediction_step":  # A subclass may have an `evaluation_loop` of its own.
            self._evaluated += 1
            self._coverage.update(evaluated=True)
        if event == "on_step_end":
            is_later = self._run is not None and self._run.taken >= self._run.steps
            self._coverage.on_step(is_later=is_later)
            if self.learning is not None:
                self.learning.end_step()
        if (run := self._run) is None:
            return
        if event in _ENDS_A_BATCH:
            run.consumed += 1
            if run.growth:
                run.growth.tick()
        if run.growth and run.skipped and event in ("on_epoch_end", "on_train_end"):
            run.growth.extend(run.skipped.pop(0))
        if event == "on_epoch_begin":
            self._begin_epoch(run)
        elif event == "on_step_begin":
            run.jumps.begin_step(may_jump=self._is_past_the_picks(run))
        elif event == "on_step_end":
            run.taken += 1
            run.jumps.end_step()
        elif event == "on_save":
            self._weigh_checkpoint(run, state)
            self._resuming.on_save(has_an_optimizer=True)

    def _begin_epoch(self, run: _Run) -> None:
        args, loader = run.trainer.args, run.trainer.callback_handler.train_dataloader
        run.current, run.consumed, run.has_epochs = None, 0, True
        run.head = max(run.steps - run.taken, 0) * args.gradient_accumulation_steps
        run.later = None if run.later is None else []
        plan = _plan_for(run.trainer, loader, is_training=True)
        plan = dataclasses.replace(plan, ends_steps=self._settings.is_full_size)
        if args.max_steps > 0 or args.num_train_epochs < 1:
            steps = run.planned or run.trainer.state.max_steps
            plan = dataclasses.replace(plan, reach=math.ceil(steps * plan.per_step))
        # After a whole epoch, every row has run.
        self._expect(run.trainer, loader, plan, math.inf if run.taken else run.head)

    def _expect(self, trainer: Trainer, loader: object, plan: PassPlan, batches: float) -> None:
        self._expected = getattr(loader, "dataset", None), plan, batches * _dealt_to(loader)
        self.limits_length = any(hasattr(trainer.args, n) for n in ("max_length", "max_seq_length"))

    def shorten(self, trainer: Trainer, loader: object, batches: int, *, for_all: bool) -> object:
        self._coverage.update(evaluated=True)
        self._departures.has_started, self._evaluated = True, 0
        # In training and with no metric, only the mean loss shows that rows were left out.
        is_unseen = self._run is not None and not (for_all or trainer.compute_metrics)
        self._evaluation = Departure.STEPS if is_unseen else Departure.EVALUATION
        if not self._departures.allows(self._evaluation):
            batches = sys.maxsize
        if self._settings.is_full_size:
            batches, for_all = EVALUATED_AT_FULL_SIZE, False
        if for_all:
            batches = max(batches, WHOLE_UP_TO)
        if isinstance(loader, DataLoader) and not getattr(loader, "use_stateful_dataloader", False):
            self._expect(trainer, loader, _plan_for(trainer, loader, is_training=False), batches)
            return loader
        if (length_of(loader) or math.inf) > batches:
            self._departures.record(self._evaluation, "cut an evaluation short")
        return FirstBatches(loader, batches)

    def on_metric_error(self, error: Exception) -> None:
        raise error

    def owns(self, current: Pass) -> bool:
        return current in self._heads

    def begin(self, current: Pass) -> None:
        if self._expected is None or self._expected[0] is not current.loader.dataset:
            return
        (_, plan, self._heads[current]), self._expected = self._expected, None
        current.follow(plan, functools.partial(self._running, plan))
        if current.plan.is_training and self._run:
            self._run.current = current

    def _running(self, plan: PassPlan, stack: Stack) -> int | None:
        method = "training_step" if plan.is_training else "prediction_step"
        if not any(frame.f_code.co_name == method for frame, _ in stack):
            return None
        done = self._run.consumed if plan.is_training and self._run else self._evaluated
        return done * (plan.copies if plan.is_dealt_out else 1)

    def before_a_batch(self, current: Pass) -> None:
        head = self._heads.get(current, math.inf)
        kind = Departure.STEPS if current.plan.is_training else self._evaluation
        is_due = current.tail is None and head <= current.count < current.length
        if is_due and self._departures.allows(kind):
            role = "an epoch" if current.plan.is_training else "an evaluation"
            self._departures.record(kind, f"cut {role} of the trainer's short")
            self._rows.cut(current)

    def goes_on(self, state: TrainerState, control: TrainerControl) -> bool:
        if (run := self._run) is None:
            return False
        if not self._departures.allows(Departure.STEPS):
            run.head = run.consumed
            return state.global_step < state.max_steps
        if run.taken == min(max(run.steps - 1, 1), 2) and run.has_epochs:
            self._save_early(run, control)
        if run.taken < run.steps:
            return False
        if run.later is None:
            run.later = self._later_batches(run)
        if state.global_step < state.max_steps:
            self._departures.record(Departure.STEPS, "stopped the trainer early")
        if any(run.later[run.consumed - run.head :]) or (run.jumps.has_more and run.has_epochs):
            return True
        if run.growth:
            first, *later = stretches = _stretches_left(run, state)
            if sum(stretches) and (run.taken == run.steps or run.growth.needs_more(sum(stretches))):
                return True
            run.growth.extend(first)
            run.skipped = later
        return False

    def is_whole(self, state: TrainerState) -> bool:
        return super().is_whole(state) and not (self._run and self._run.jumps.loop.ahead)

    def _save_early(self, run: _Run, control: TrainerControl) -> None:
        """Saves once more, so that the last save has one to delete and --resume has steps left."""
        args = run.trainer.args
        limit = real_value(args, "save_total_limit")
        saves = checkpoints.saves_in(args, run.planned)
        if deletes := not self._watch_growth and limit and saves > limit:
            cap(args, "save_total_limit", 1)
        saves_midway = args.save_strategy != "no" and saves != 1
        if deletes or (self._resuming.wants_a_checkpoint and saves_midway):
            control.should_save, control.should_evaluate = True, evaluation_strategy(args) != "no"

    def _later_batches(self, run: _Run) -> list[bool]:
        current, later = run.current, []
        if current is not None:
            self.before_a_batch(current)  # a loader that does not read ahead has not been cut yet
            ranks = current.plan.copies if current.plan.is_dealt_out else 1
            later = [position is not None for position in (current.tail or [])[::ranks]]
        return max(peers.share(f"run {run.key}/later", later, with_all=True), key=len)

    def _is_past_the_picks(self, run: _Run) -> bool:
        return run.later is not None and not any(run.later[run.consumed - run.head :])

    def _weigh_checkpoint(self, run: _Run, state: TrainerState) -> None:
        args = run.trainer.args
        if args.should_save and not self._coverage.now.shrunk:
            limit = real_value(args, "save_total_limit")
            kept = checkpoints.most_kept(args, checkpoints.saves_in(args, run.planned), limit)
            size = checkpoints.size_of(Path(args.output_dir, f"checkpoint-{state.global_step}"))
            self._coverage.update(checkpoint_bytes=size, checkpoints_kept=kept)


def _stretches_left(run: _Run, state: TrainerState) -> list[int]:
    """The real run's further batches: to its first log, to its first epoch's end, and the rest.

    A trainer may empty its lists at either. The cut run ends with both, and so shows if it does.
    """
    args, loader = run.trainer.args, run.trainer.callback_handler.train_dataloader
    passes = real_value(args, "gradient_accumulation_steps")
    last = (run.planned or state.max_steps) * passes
    epoch = min(length_of(loader) or last, last) if run.has_epochs else last
    log = min(state.logging_steps * passes, epoch) if args.logging_strategy == "steps" else epoch
    done = run.taken * args.gradient_accumulation_steps
    ends = [max(end, done) for end in (done, log, epoch, last)]
    return [after - before for before, after in itertools.pairwise(ends)]


def _dealt_to(loader: object) -> int:
    """Returns how many ranks this loader reads for. accelerate's rank 0 reads a stream for all."""
    is_dealing = hasattr(loader, "slice_fn") and not getattr(loader, "split_batches", False)
    return launched_ranks() if is_dealing else 1


def _plan_for(trainer: Trainer, loader: object, *, is_training: bool) -> PassPlan:
    args, written, ranks = trainer.args, as_written(trainer.args), _dealt_to(loader)
    option = f"per_device_{'train' if is_training else 'eval'}_batch_size"
    is_dealing = hasattr(loader, "slice_fn") and peers.has_peers()
    # GRPO and its kin read a batch at each pass, and generate from only every Nth.
    generations = getattr(args, "steps_per_generation", None) or 0
    repeats = generations * getattr(args, "num_iterations", 1)
    is_capped = option in written and not repeats
    plan = PassPlan(
        is_training,
        real_size=written[option] * max(args.n_gpu, 1) if is_capped else None,
        copies=ranks,
        is_in_lockstep=not is_dealing,
        is_dealt_out=is_dealing or ranks > 1,
    )
    if not is_training:
        return plan
    passes = args.gradient_accumulation_steps
    per_step = written.get("gradient_accumulation_steps", passes) * ranks
    per_step *= max(real_ranks() / launched_ranks(), 1)
    if option in written and (repeats or length_of(loader) is None):  # It is read at the cap.
        per_step *= written[option] / getattr(args, option)
    return dataclasses.replace(
        plan, ends=False, step_size=passes * ranks, copies=(repeats or 1) * ranks, per_step=per_step
    )
