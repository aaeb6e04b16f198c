"""Defines all that passes between the command and the job, as files in the run's folder.

The job gets `Settings`. It posts `Coverage`, `Branches`, `Found`, `Waiting`, `Departed`,
`Spared`, `Error` and `Passed`, under --gpu a `Measurement`, under --fix `Numbers`, and under
--resume `Saved` and `Paused`. As any launched job does, it also posts `Process`, `Note`, `Refusal`
and `Failure`, and its containment posts `Withheld`, `Denied` and `Download`.
"""

import dataclasses
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainer_plugins._core.cards import Card
from trainer_plugins._core.findings.finding import Finding
from trainer_plugins._core.options import DevicePlacementConfig

DEFAULT_DEVICES = 2
STEPS_FOR_MEMORY = 2  # the first makes the optimizer's state
# How far a job has come: the number of an outermost training loop, and each loop's iteration.
Moment = tuple[int, ...]


class Departure(enum.Enum):
    """A way in which a run differs from the real one. Each value is how the user gets rid of it."""

    EVALUATION = "a higher --settle SECONDS, for whole evaluations"
    JUMP = "a higher --settle SECONDS, for a run with no jumps"
    STEPS = "a higher --settle SECONDS, for every step"
    BATCH = "a higher --settle SECONDS, for the real batch size"
    WIDTH = "--keep-width, or no --shrink"
    WEIGHTS = "no --shrink"
    VALUES = "no --gpu"
    TEXT = "a run that generates without vLLM"
    SKIPPED_LINE = "the notebook without that line, after doing its work yourself"
    TRACKER = "a run in which your own code does not use that tracker"
    CONTAINMENT = "--allow-host or --allow-writes"


# The departures that a rerun can do without, the cheapest first.
CUTS = (Departure.EVALUATION, Departure.JUMP, Departure.STEPS)


class Spared(NamedTuple):
    """About the time that a process has saved by cutting slow evaluations."""

    seconds: float


class Place(NamedTuple):
    """The user's line at which an error arose, and how far the loops around it had come."""

    file: str = ""
    line: int = 0
    moment: Moment = ()
    is_in_a_cut: bool = False  # One of those loops reads a loader, or is a trainer's.
    is_relaunched: bool = False  # It arose in the second launch of --resume.
    needs_an_optimizer: bool = False  # That launch began from a checkpoint with one's state.


class Rerun(NamedTuple):
    """A run that makes fewer departures, to see whether it gets past these places."""

    without: frozenset[Departure] = frozenset()
    places: tuple[Place, ...] = ()


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to check. None for `ranks` and `devices` means that the user has not said."""

    steps: int = 3
    ranks: int | None = None
    devices: int | None = None
    shrink: bool = False
    keep_width: bool = False
    keeps_batches: bool = False  # A shrunk run leaves the trainer's batch size as it is.
    config: DevicePlacementConfig | None = None
    card: Card | None = None
    is_full_size: bool = False
    rows: float | None = None  # of each data set to go through. None goes by the time.
    takes_cheap_steps: bool = True  # past `steps`, in a user's loop
    is_shallow: bool = False  # shrunk models have a few layers
    shrinks_own_configs: bool = True  # and not only what `from_pretrained` loads
    evens_loaders: bool = False  # Before the last epoch, all ranks stop with the shortest.
    keeps_numbers: bool = False
    drafts: Mapping[Path, Path] = dataclasses.field(default_factory=dict)  # of edited sources
    traces_nans: bool = False  # in a loop that is no trainer's, which is slow
    rerun: Rerun = dataclasses.field(default_factory=Rerun)
    settle_seconds: float = 60  # of CPU time, for all reruns
    resumes: bool = False
    earlier_files: Path | None = None  # in a second launch: what the first had written


@dataclasses.dataclass(frozen=True)
class Coverage:
    """How much has run: of one process, or of the whole job."""

    steps: int = 0
    planned_steps: int = 0  # of the real run, or 0 if that is not known
    ranks: int = 1
    used_device: bool = False
    trained: bool = False  # a backward pass has run
    shrunk: bool = False
    evaluated: bool = False
    saved: bool = False
    resumed: bool = False
    relaunched: bool = False  # by --resume
    cut: bool = False  # a loop ended early, and the script went on
    stopped: bool = False  # an endless loop was ended, and the script with it
    is_shallow: bool = False  # a model has lost layers
    is_uneven: bool = False  # the ranks' loaders differ in length, and a run may even them out
    is_apart: bool = False  # ranks that meet in a loop have skipped different parts of it
    later_steps: int = 0  # on unusual batches, or to reach later code
    rows: int = 0  # that were gone through
    total_rows: int = 0  # that the real run reads, or 0 if that is not known
    rows_being_read: int = 0
    checkpoint_bytes: int = 0
    checkpoints_kept: int = 0  # at most, or 0 if that is not known

    @property
    def all_steps(self) -> int:
        return self.steps + self.later_steps

    @property
    def has_unseen_rows(self) -> bool:
        return self.rows != self.total_rows

    @property
    def is_short(self) -> bool:
        return self.cut or 0 < self.steps < self.planned_steps

    @classmethod
    def of_all(cls, parts: list["Coverage"]) -> "Coverage":
        return cls(*map(max, zip(*map(dataclasses.astuple, [cls(), *parts]), strict=True)))


class Found(NamedTuple):
    """`order` is the rank, the process, and the finding's number in it."""

    order: tuple[int, int, int]
    finding: Finding


class Waiting(NamedTuple):
    """A rank waits for others. It withdraws this when it goes on."""

    since: float
    ranks: int  # how many the job has
    finding: Finding  # which says where, should they all wait for good


class Part(NamedTuple):
    """What one rank has seen, for a test of learning that needs all ranks' word."""

    key: str
    value: Any


SOME_ITEMS = "some items of "  # opens the name of a branch that stands for a series' skipped items


class Branches(NamedTuple):
    """The branches whose tests the job has come to while it trained, and all that it has taken."""

    reached: dict[str, int]  # each with the depth of the call stack there
    taken: set[str]

    @property
    def not_taken(self) -> set[str]:
        return self.reached.keys() - self.taken

    @staticmethod
    def place_of(name: str) -> str:
        return name.rpartition("` at ")[2]

    @classmethod
    def of_all(cls, parts: list["Branches"]) -> "Branches":
        reached = {branch: depth for part in parts for branch, depth in part.reached.items()}
        return cls(reached, {branch for part in parts for branch in part.taken})


class Departed(NamedTuple):
    """The first departure of a kind, after so many steps. `words` complete "we had ..."."""

    time: float
    steps: int
    kind: Departure
    words: str


class Error(NamedTuple):
    """Describes the error behind the `Failure` of that `time`, with the finding to make of it."""

    time: float
    finding: Finding
    place: Place
    suspects: frozenset[Departure]  # the departures that could cause it
    may_be_a_crash: bool  # not before the job trains or reads a batch, nor from the network
    is_likely: bool = False  # It is the job's unless a rerun clears it.


class Passed(NamedTuple):
    """A rerun has got past the place with this number."""

    place: int


class Saved(NamedTuple):
    """The job's first checkpoint with or without an optimizer's state, after so many steps."""

    steps: int
    has_an_optimizer: bool


class Paused(NamedTuple):
    """A process waits until the command has copied the files, and has withdrawn this."""

    process: int
    ranks: int  # that will pause
    since: float
    is_final: bool  # No later checkpoint will be wanted.


Line = tuple[str, int]
LOSSES: Line = "", 0  # in the place of a line, for what each backward pass starts from


class Sample(NamedTuple):
    """Sums up one result: a weighted sum of its values, and the same sum of their magnitudes."""

    moment: int
    total: float
    size: float


class Numbers(NamedTuple):
    """What the calls under each line of the user's gave, by line, rank and operation."""

    samples: dict[tuple[Line, int, str], list[Sample]]
