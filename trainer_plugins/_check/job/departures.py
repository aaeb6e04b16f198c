"""What we have done differently from the real run, and whether an error shows that it matters."""

import dataclasses
import re
import traceback

from ..messages import Departure
from . import marks

_ABOUT_COUNTS = (IndexError, ValueError, AssertionError, RuntimeError, ZeroDivisionError)
_ABOUT_SHAPES = re.compile("(?i)shape|size|dimension|divisible|heads|broadcast")
_ABOUT_TEXT = (ValueError, IndexError, AttributeError, SyntaxError)


@dataclasses.dataclass
class Departures:
    """A count is of the rows or batches of a loop that we cut. A size is one that we shrank."""

    keeps_width: bool
    has_started: bool = False  # to train or to read batches
    has_learnt: bool = False  # a backward pass has run
    steps: int = 0  # of the user's own loops
    has_jumped: bool = False
    has_cut_training: bool = False
    has_made_up_text: bool = False
    has_repeated_rows: bool = False
    evaluation_counts: set[int] = dataclasses.field(default_factory=set)
    training_counts: set[int] = dataclasses.field(default_factory=set)
    sizes: set[int] = dataclasses.field(default_factory=set)
    counters: set[str] = dataclasses.field(default_factory=set)  # the names of those that we set
    steps_taken: set[int] = dataclasses.field(default_factory=set)  # by a trainer, at its jumps

    def on_jump(self, variable: str) -> None:
        self.has_jumped = True
        self.counters.update(re.findall(r"\w+", variable)[-1:])

    def behind(self, error: BaseException, *, is_in_a_batch: bool) -> Departure | None:
        """The departure that `error` bears the marks of."""
        if marks.arose_in_our_reader(error):
            reason = "it arose as we read the job's source: please report it"
            return Departure(reason, is_avoidable=True)
        text, frame = str(error), marks.users_frame(error)
        numbers = {int(n) for n in re.findall(r"(?<![\w.])\d+(?![\w.]\d)", text[:2000])}
        if numbers & self.sizes and _ABOUT_SHAPES.search(text):
            wider = "" if self.keeps_width else "--keep-width, or "
            size = min(numbers & self.sizes)
            return Departure(
                f"it names the size {size}, which --shrink changes: try {wider}without it"
            )
        if self.has_jumped and self._misses_a_step(error, frame):
            return Departure("it may come from the steps that were skipped", is_avoidable=True)
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        if self.has_repeated_rows and "_metrics" in functions and isinstance(error, _ABOUT_COUNTS):
            return Departure("compute_metrics got repeated rows", is_avoidable=True)
        if self.has_made_up_text and isinstance(error, _ABOUT_TEXT) and marks.reads_text(frame):
            return Departure("it arose where the job reads generated text, which here is random")
        if is_in_a_batch:
            return None
        if isinstance(error, _ABOUT_COUNTS):
            numbers |= set(marks.counts_on_the_line(frame))
            steps = {self.steps} - {0, 1, 2} if self.has_cut_training else set()
            for counts in (self.evaluation_counts, self.training_counts | steps):
                if numbers & counts:
                    reason = (
                        f"it involves the count {min(numbers & counts)}, of a loop that was cut"
                    )
                    return Departure(f"{reason}: raise --steps", is_avoidable=True)
        if self.has_cut_training and marks.names_a_later_file(error):
            return Departure("it names a file that a longer run may have written: raise --steps")
        if self.has_cut_training and self.steps and (name := marks.left_to_a_branch(error, frame)):
            return Departure(f"it reads {name}, which a longer run may have made: raise --steps")
        if (self.has_cut_training or self.sizes) and marks.tests_a_figure(error, frame):
            return Departure("it tests a figure that a short run does not reach: raise --steps")
        return None

    def _misses_a_step(self, error: BaseException, entry: marks.Entry) -> bool:
        """Whether it looks for what another step leaves: an entry, a file or a better loss."""
        if isinstance(error, KeyError) and re.search(r"\d", str(error)):
            words = marks.words_on_the_line(entry)
            return any(word.rpartition(".")[2] in self.counters for word in words)
        if isinstance(error, _ABOUT_COUNTS) and self.steps_taken & {
            *marks.counts_on_the_line(entry)
        }:
            return True
        return (
            isinstance(error, IndexError | ZeroDivisionError)
            or marks.misses_one_of_a_series(error)
            or marks.is_left_to_an_event(error, entry)
            or marks.tests_a_figure(error, entry)
        )
