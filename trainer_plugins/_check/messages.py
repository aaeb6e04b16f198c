"""All that passes between the command and the job. Each message is a file in the run's folder.

The job gets `Settings`. It posts `Coverage`, `Found`, `Waiting` and, under --gpu, a `Measurement`.
As any launched job does, it also posts `Process`, `Note` and `Failure`, and its containment posts
`Withheld`, `Denied` and `Download`.
"""

import dataclasses
from typing import NamedTuple

from .._base.cards import Card
from .._base.options import DevicePlacementConfig
from .._findings.finding import Finding

DEFAULT_DEVICES = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to check. None for `ranks` and `devices` means that the user has not said."""

    steps: int = 3
    ranks: int | None = None
    devices: int | None = None
    shrink: bool = False
    keep_width: bool = False
    config: DevicePlacementConfig | None = None
    card: Card | None = None
    is_full_size: bool = False


@dataclasses.dataclass(frozen=True)
class Coverage:
    """How much has run: of one process, or of the whole job."""

    steps: int = 0
    planned_steps: int = 0  # of the real run, or 0 if that is not known
    ranks: int = 1
    used_device: bool = False
    shrunk: bool = False
    evaluated: bool = False
    resumed: bool = False
    cut: bool = False  # a loop ended early, and the script went on
    stopped: bool = False  # an endless loop was ended, and the script with it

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
