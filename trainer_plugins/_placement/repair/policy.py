"""Says how repairers behave under a command, such as `check`, that runs the whole script."""

import dataclasses
from collections.abc import Callable, Mapping

import torch

from trainer_plugins._core.findings.ledger import Ledger


@dataclasses.dataclass(frozen=True)
class Policy:
    """The defaults are those of a real run. A trainer takes the policy of the watch around it.

    Attributes:
        ledger: Gets every repairer's findings too, and the trainers then report nothing themselves.
        raises: Whether a refusal or `strict` raises. If not, the run goes on to the next fault.
        steps_aside: Whether library code, backward and other threads may run unwatched.
        device_names: Device types to show under another name.
        usable_device: Gives this rank's device for one that is known to be another rank's.
    """

    ledger: Ledger | None = None
    raises: bool = True
    steps_aside: bool = True
    device_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    usable_device: Callable[[torch.device], torch.device] | None = None
