"""What we have done differently from the real run, and whether an error shows that it matters."""

import ast
import dataclasses
import glob
import os
import re
import traceback
from collections.abc import Iterator, Sized
from pathlib import Path
from types import FrameType

import executing

from ..._base.frames import locals_of, package_of
from ..._findings.site import source_line
from ..messages import Departure
from . import later
from .later import questions
from .later.expressions import sources_in, value_in

_ABOUT_COUNTS = (IndexError, ValueError, AssertionError, RuntimeError, ZeroDivisionError)
_ABOUT_SHAPES = re.compile("(?i)shape|size|dimension|divisible|heads|broadcast")
_ABOUT_TEXT = (ValueError, IndexError, AttributeError, SyntaxError)
_A_LATER_FILE = re.compile(r"(?i)(checkpoint|ckpt|step|epoch|iter)\w*?[-_=]?\d+|\bbest|_best")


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

    def on_jump(self, variable: str) -> None:
        self.has_jumped = True
        self.counters.update(re.findall(r"\w+", variable)[-1:])

    def behind(self, error: BaseException, *, is_in_a_batch: bool) -> Departure | None:
        """The departure that `error` bears the marks of."""
        if _arose_in_our_reader(error):
            reason = "it arose as we read the job's source: please report it"
            return Departure(reason, is_avoidable=True)
        text, frame = str(error), _users_frame(error)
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
        if self.has_made_up_text and isinstance(error, _ABOUT_TEXT) and _reads_text(frame):
            return Departure("it arose where the job reads generated text, which here is random")
        if is_in_a_batch:
            return None
        if isinstance(error, _ABOUT_COUNTS):
            numbers |= set(_counts_on_the_line(frame))
            steps = {self.steps} - {0, 1, 2} if self.has_cut_training else set()
            for counts in (self.evaluation_counts, self.training_counts | steps):
                if numbers & counts:
                    reason = (
                        f"it involves the count {min(numbers & counts)}, of a loop that was cut"
                    )
                    return Departure(f"{reason}: raise --steps", is_avoidable=True)
        if self.has_cut_training and _names_a_later_file(error):
            return Departure("it names a file that a longer run may have written: raise --steps")
        if self.has_cut_training and self.steps and (name := _left_unset(error, frame)):
            return Departure(f"it reads {name}, which a longer run may have set: raise --steps")
        if (self.has_cut_training or self.sizes) and _tests_a_figure(error, frame):
            return Departure("it tests a figure that a short run does not reach: raise --steps")
        return None

    def _misses_a_step(self, error: BaseException, entry: tuple[FrameType, int] | None) -> bool:
        """Whether it looks for what another step leaves: an entry, a file or a better loss."""
        if isinstance(error, KeyError) and entry and re.search(r"\d", str(error)):
            line = source_line(entry[0].f_code.co_filename, entry[1])
            return not self.counters.isdisjoint(re.findall(r"\w+", line))
        return (
            isinstance(error, IndexError | ZeroDivisionError)
            or any(_is_one_of_a_series(path) for path, _ in _missing(error))
            or _tests_a_figure(error, entry)
        )


def _users_frame(error: BaseException) -> tuple[FrameType, int] | None:
    stack = list(traceback.walk_tb(error.__traceback__))
    return next((e for e in stack[::-1] if package_of(e[0].f_code.co_filename) is None), None)


def _arose_in_our_reader(error: BaseException) -> bool:
    """What reads and steers loops runs no code of the job's. A step counter computes for it."""
    names = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith(later.__name__) and name != questions.__name__ for name in names)


def _counts_on_the_line(entry: tuple[FrameType, int] | None) -> Iterator[int]:
    if entry is not None:
        names = entry[0].f_globals | locals_of(entry[0])
        for name in re.findall(r"\w+", source_line(entry[0].f_code.co_filename, entry[1])):
            value = names.get(name)
            if type(value) is int:
                yield value
            elif isinstance(value, list) or (
                isinstance(value, Sized) and getattr(value, "shape", None)
            ):
                yield len(value)


def _reads_text(entry: tuple[FrameType, int] | None) -> bool:
    words = "completion|response|generat|decoded|answer|pred"
    return entry is not None and any(re.search(words, name) for name in locals_of(entry[0]))


def _is_one_of_a_series(path: Path) -> bool:
    """Whether there is a file whose name differs from it only in a number."""
    pattern = re.sub(r"\d+", "[0-9]*", path.name)
    return pattern != path.name and bool(glob.glob(pattern, root_dir=path.parent))


def _missing(error: BaseException) -> Iterator[tuple[Path, Path]]:
    """Each path that it did not find, with the first part of it that is not there."""
    text = str(error)
    if isinstance(error, OSError) or re.search("(?i)find|found|repo id", text):
        for path in map(Path, re.findall(r"[^\s'\"`]*(?:/|\.\w|-\d)[^\s'\"`]*", text[:2000])):
            parts = (part for part in (*reversed(path.parents), path) if not os.path.exists(part))
            if first := next(parts, None):
                yield path, first


def _names_a_later_file(error: BaseException) -> bool:
    """Whether what is missing has a name such as checkpoint-500."""
    return any(_A_LATER_FILE.search(first.name) for _, first in _missing(error))


def _left_unset(error: BaseException, entry: tuple[FrameType, int] | None) -> str | None:
    """A variable on the error's line with no value, which an `if` on some figure would give one."""
    if entry is None or not (isinstance(error, NameError) or "None" in str(error)):
        return None
    (frame, line), source = entry, executing.Source.for_frame(entry[0])
    if source.tree is None:
        return None
    read = {n for node in source.statements_at_line(line) for n in sources_in(node)}
    tests = (node for node in ast.walk(source.tree) if isinstance(node, ast.If))
    branches = (node for node in tests if re.search(r"[<>%]|== \d", ast.unparse(node.test)))
    inside = (node for branch in branches for node in ast.walk(branch))
    variables = (node for node in inside if isinstance(node, ast.Name | ast.Attribute))
    stored = (v for v in variables if type(v.ctx) is ast.Store and ast.unparse(v) in read)
    return next((ast.unparse(v) for v in stored if value_in(frame, v) is None), None)


def _tests_a_figure(error: BaseException, entry: tuple[FrameType, int] | None) -> bool:
    """As in `assert accuracy > 0.9`, and in `if loss > 1: raise ...`."""
    if entry is None or list(traceback.walk_tb(error.__traceback__))[-1][0] is not entry[0]:
        return False
    line, before = (source_line(entry[0].f_code.co_filename, entry[1] - n) for n in (0, 1))
    if line.startswith("raise"):
        line = before
    elif not re.match(r"assert\b|if\b.*:\s*raise\b", line):
        return False
    figures = r"(?i)acc|loss|score|metric|f1|perplexity|ppl|reward|bleu|rouge|step|epoch"
    return bool(re.search(r"[<>]|==", line) and re.search(figures, line) and "%" not in line)
