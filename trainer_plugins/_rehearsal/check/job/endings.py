"""Says why a script ended: at a fault, at a limit or an error of ours, or at some other error."""

import dataclasses
import functools
import importlib
import itertools
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainer_plugins._core.findings.finding import RANK_GONE, Finding, Kind, short_path
from trainer_plugins._core.findings.ledger import AS_CUDA, rename_devices
from trainer_plugins._core.frames import locals_of, package_of
from trainer_plugins._core.notes import detail, note
from trainer_plugins._core.patching import is_a_wrappers_error
from trainer_plugins._core.syntax import nodes_around

from ...cut import trackers
from ...failures import Cause, Failure, failure_of
from ...folder import RunFolder
from ..messages import CUTS, Branches, Coverage, Departed, Departure, Error, Place
from . import crashes
from .coverage import has_capped
from .fault_log import FaultLog
from .faults.evidence import Evidence
from .later.items import ITERATING
from .later.reading import is_in_a_model, is_in_a_trainer
from .later.steering import Steering
from .shrink import BATCH_SIZE

if TYPE_CHECKING:
    from .rows.passes import Stack
    from .rows.reader import Rows

# These modules wrap nothing of the job's, so an error that passes through them is our own.
_OBSERVERS = (
    *(f"{__package__}.later", f"{__package__}.hand_updates"),
    *("trainer_plugins._sanity.rules.rule", "trainer_plugins._sanity.rules.values"),
)


class Endings:
    """Sorts the error that ends a script: a known fault, a gap of ours, or one to be settled.

    For the last kind it posts an `Error` with the departures that could have caused it. The command
    then decides whose it is.
    """

    def __init__(self, folder: RunFolder, log: FaultLog, steering: Steering) -> None:
        self._folder, self._log, self._steering = folder, log, steering
        self.rows: Rows | None = None

    def explain(self, error: BaseException) -> Failure:
        failure = failure_of(error)
        if "torch" not in sys.modules and not isinstance(error, ImportError):
            return failure
        importlib.import_module("torch")  # first, since that sets the simulator up
        from trainer_plugins.simulator import _interface as simulator

        stack, departures = list(traceback.walk_tb(error.__traceback__)), self._steering.departures
        details = "".join(
            line if line.startswith(" ") else rename_devices(line, AS_CUDA)  # not source
            for line in failure.details.splitlines(keepends=True)
        )
        message = rename_devices(failure.message, AS_CUDA)
        failure = dataclasses.replace(failure, message=message, details=details)
        if has_capped():
            departures.record(Departure.BATCH, "capped the trainer's batches")
        if fatal := self._log.explain_fatal(error):
            suspects, is_consequence = self._blame_a_row(fatal, stack), fatal.operation == RANK_GONE
            is_likely = suspects is not None or is_in_a_model(frame for frame, _ in stack)
            is_likely &= not any(loop.holds(stack) for loop in self._steering.shortened.values())
            if suspects is None:
                suspects = _suspects_at(stack).intersection(CUTS)
                if shrunk := self._sizes_that_may_be_missed(fatal, stack):
                    suspects, is_likely = suspects | shrunk, False
            made = departures.made
            if is_a_hang := fatal.kind == Kind.HANG:  # Any rank's cut may have upset the counts.
                made = {departed.kind for departed in self._folder.read(Departed)}
                is_likely = not Coverage.of_all(self._folder.read(Coverage)).is_apart
                suspects = frozenset([Departure.EVALUATION] if is_likely else CUTS)
            if made & suspects and (is_a_hang or _may_lack_results(fatal)):
                self._log.withdraw(fatal)
                failure = dataclasses.replace(failure, is_consequence=is_consequence)
                return self._post(failure, fatal, stack, suspects, is_likely=is_likely)
            self._log.store(fatal)
            message = "the run stopped at one that cannot be repaired, so there may be more"
            return Failure(Cause.FAULT, message, is_consequence=is_consequence)
        if limit := simulator.as_simulator_error(error):
            return Failure(Cause.SIMULATOR, str(limit))
        if simulator.is_a_gap(error) or is_a_wrappers_error(error) or _is_an_observers_error(stack):
            message = (
                f"our simulator failed with {type(error).__name__} at the last line above. "
                "That says nothing about the script on a GPU: please report it"
            )
            return Failure(Cause.SIMULATOR, message, details)
        is_local = crashes.is_about_this_machine(error, has_learnt=departures.has_learnt)
        if failure.is_consequence or is_local or isinstance(error, SystemExit | KeyboardInterrupt):
            return failure
        finding = crashes.as_finding(Evidence(error, rename_devices(str(error), AS_CUDA), None))
        if crashes.came_from_a_client(error):  # The Hub's also tells of a missing local folder.
            return self._post(failure, finding, stack, frozenset(CUTS), may_be_a_crash=False)
        if simulator.has_made_up_text():
            departures.record(Departure.TEXT, "made up the generated text")
        users = (f for f, _ in stack if package_of(f.f_code.co_filename) is None)
        if missed := trackers.missed_by(f.f_globals | locals_of(f) for f in users):
            departures.record(Departure.TRACKER, f"turned {' and '.join(missed)} off")
        if (suspects := self._blame_a_row(finding, stack)) is not None:
            return self._post(failure, finding, stack, suspects, is_likely=True)
        return self._post(failure, finding, stack, _suspects_at(stack))

    def _sizes_that_may_be_missed(self, finding: Finding, stack: "Stack") -> set[Departure]:
        """The job's own index may be meant for the real width, or for the real batch size.

        A library sizes its indices by the tensors at hand, and a loss or an embedding has a table
        that we leave as it is.
        """
        inner_first = (frame for frame, _ in reversed(stack))
        called = list(itertools.takewhile(lambda f: package_of(f.f_code.co_filename), inner_first))
        is_own = package_of(finding.file) is None and not is_in_a_model(called)
        if not (finding.kind == Kind.INDEX and finding.operands and is_own):
            return set()
        departures, shape = self._steering.departures, finding.operands[0].shape
        is_suspect = {
            Departure.WIDTH: not {*departures.narrow_widths.values()}.isdisjoint(shape),
            Departure.BATCH: BATCH_SIZE in shape,
        }
        return {kind for kind in departures.made if is_suspect.get(kind)}

    def settles_later(self, finding: Finding) -> Callable[[], None] | None:
        """Posts weights that have just become NaN as an error, if a cut may be the cause.

        A cut leaves a job's counts and tables unfilled, and it may divide by them. The job goes on.
        If an error is posted, this returns the function that takes it back.
        """
        from .rows.blame import picking_pass

        stack = list(traceback.walk_stack(sys._getframe()))[::-1]
        current = picking_pass(self.rows, stack) if self.rows else None
        suspects = _suspects_at(stack).intersection(CUTS)
        is_a_rows = current is not None and not current.plan.follows_a_cut
        if is_a_rows or not self._steering.departures.made & suspects:
            return None
        message = f"a weight was NaN or infinite after the step at {finding._place}"
        failure = Failure(Cause.ERROR, message)
        detail(f"{message}, which our cuts may have caused")
        failure = self._post(failure, finding, stack, suspects, is_likely=current is not None)
        self._folder.post(failure, key := (os.getpid(), failure.time))
        return functools.partial(self._folder.withdraw, Failure, key)

    def _blame_a_row(self, finding: Finding, stack: "Stack") -> frozenset[Departure] | None:
        """If a picked batch is the cause, returns the departures that could still excuse it."""
        from .rows.blame import blame, failing_batch

        if self.rows is None or finding.subject:
            return None
        if (batch := failing_batch(self.rows, stack)) is None:
            return None
        if batch[0].plan.is_training and self._has_a_count_led_to(stack):
            return None
        try:
            if not blame(self.rows, finding, *batch):
                return None
        except Exception as failure:  # the finding must not be lost with it
            note(f"the search for the row behind a fault failed with {failure!r}")
            return None
        if (plan := batch[0].plan).is_training:
            return _suspects_at(stack).intersection(CUTS if plan.follows_a_cut else ())
        # An evaluation may store each batch at an offset, which a cut makes wrong for a short one.
        is_short = plan.is_own and finding.subject == "the last batch"
        return frozenset({Departure.EVALUATION} if is_short else ())

    def _has_a_count_led_to(self, stack: "Stack") -> bool:
        """Whether an error lies in a branch that a count has just opened, so no batch passed it."""
        if (before := self._steering.taken_at_the_turn) is None:
            return False
        opened = set(map(Branches.place_of, self._steering.branches.taken - before))
        places = (
            f"{short_path(frame.f_code.co_filename)}:{getattr(node, 'test', node).lineno}"
            for frame, line in stack
            if package_of(frame.f_code.co_filename) is None
            for node in nodes_around(frame, line)
        )
        return is_in_a_trainer(stack) or not opened.isdisjoint(places)

    def _post(
        self,
        failure: Failure,
        finding: Finding,
        stack: "Stack",
        suspects: frozenset[Departure],
        *,
        is_likely: bool = False,
        may_be_a_crash: bool = True,
    ) -> Failure:
        steering, place = self._steering, Place()
        nest = [(loop, iteration) for loop, iteration in steering.latest if loop.holds(stack)]
        is_fed = any(loop.feed for loop, _ in nest)
        is_in_a_cut = is_fed or steering.is_in_a_cut(stack) or is_in_a_trainer(stack)
        for frame, line in stack:
            code = frame.f_code
            # The statement around a lambda has run long before the lambda does.
            is_deferred = code.co_name in ("<lambda>", "<genexpr>")
            if package_of(code.co_filename) is None and not is_deferred:
                place = Place(code.co_filename, line, steering.moment(nest), is_in_a_cut)
        place = place._replace(is_relaunched=steering.departures.is_relaunched)
        failure = dataclasses.replace(failure, time=time.time())  # after all its departures
        may_be_a_crash &= steering.departures.has_started
        error = Error(failure.time, finding, place, suspects, may_be_a_crash, is_likely)
        self._folder.post(error, (os.getpid(), failure.time))
        return failure


def _suspects_at(stack: "Stack") -> frozenset[Departure]:
    """The departures that could cause an error with this traceback."""
    suspects = frozenset(Departure)
    # A trainer supports any length, but a callback at its end may count on the real one.
    if is_in_a_trainer(stack) and all(f.f_code.co_name != "on_train_end" for f, _ in stack):
        suspects -= {Departure.STEPS}
    # A model reads nothing of a tracker's, or of a notebook's line.
    if is_in_a_model(frame for frame, _ in stack):
        suspects -= {Departure.SKIPPED_LINE, Departure.TRACKER}
    return suspects


def _may_lack_results(finding: Finding) -> bool:
    """A cut leaves fewer results, so an index may miss them. An empty list becomes float32."""
    is_empty = any(0 in operand.shape for operand in finding.operands)
    return finding.kind == Kind.INDEX or (finding.kind == Kind.DTYPE and is_empty)


def _is_an_observers_error(stack: "Stack") -> bool:
    """Whether code has raised that only follows the job. It runs none but a `for`'s iterator."""
    ours = [f for f, _ in stack if f.f_globals.get("__name__", "").startswith(_OBSERVERS)]
    return bool(ours) and ours[-1].f_code not in ITERATING
