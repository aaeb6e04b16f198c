"""What the tests share: the run that they look at, and the moments at which they do."""

import contextlib
import dataclasses
import linecache
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.foreign import Trainer
from .._base.frames import frames, package_of
from .._base.patching import Patches
from .._findings.finding import Finding, Kind, listed
from .._findings.ledger import Explanation, finding_at
from .._findings.site import Site
from .._torch_compat import WRAPPED_CHILDREN, without_modes


class Setting:
    """What only the caller knows. These answers are those of a real run."""

    sees_the_whole_job = False  # and so what the script does before and after it trains

    def has_values(self) -> bool:
        """Whether tensors hold values at all."""
        return True

    def has_real_values(self) -> bool:
        """Whether they are those of the real run."""
        return True

    def has_real_attention(self) -> bool:
        return True

    def planned_steps(self) -> int:
        """At least so many, or 0 if that is not known."""
        return 0

    def report(self, finding: Finding) -> None:
        raise NotImplementedError

    def note(self, message: str) -> None:
        raise NotImplementedError


@dataclasses.dataclass
class Run:
    """One training run. `batches` counts those that it has read."""

    setting: Setting
    key: str  # the same on each rank
    trainer: Trainer = None
    models: weakref.WeakSet[nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)
    files: set[str] = dataclasses.field(default_factory=set)  # the user's, on the stack so far
    batches: int = 0
    _found: set[str] = dataclasses.field(default_factory=set)

    def find(
        self, site: Site, test: str, problem: str, fix: str, subject: str | None = None
    ) -> None:
        """Each test reports once."""
        if test not in self._found:
            self._found.add(test)
            words = Explanation(problem, [], fix, subject=subject)
            self.setting.report(finding_at(site, Kind.LEARNING, test, words, repaired=False))

    def has_found(self, test: str) -> bool:
        return test in self._found

    def names_of(self, parameters: Iterable[Tensor]) -> list[str]:
        """Each by its path in the outermost model that holds it."""
        wanted, names = dict.fromkeys(map(id, parameters), ""), dict[int, str]()
        for model in list(self.models):
            for name, parameter in model.named_parameters():
                if id(parameter) in wanted and len(name) > len(names.get(id(parameter), "")):
                    names[id(parameter)] = name
        return [plain(names.get(key, "a parameter outside the model")) for key in wanted]

    def name_some(self, parameters: Iterable[Tensor]) -> str:
        return listed(self.names_of(parameters))

    def users_stack(self) -> tuple[tuple[str, int], ...]:
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
        stack = tuple((file, line) for file, line in lines if package_of(file) is None)
        self.files.update(file for file, _ in stack)
        return stack

    def source_has(self, pattern: str) -> bool:
        """In the user's files. Code that a short run has not reached may still do something."""
        lines = (line for file in self.files for line in linecache.getlines(file))
        return any(re.search(pattern, line.partition("#")[0]) for line in lines)


class Subject:
    """Hears of a run's events. It changes nothing, and reports through `run.find`."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def watch_passes(self, patches: Patches) -> None:
        """Install what has to be there while a forward and a backward pass run."""

    def on_batch(self, batch: object, loader: object) -> None: ...

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        """Under `check` for each module. In a real run, only where a subject has asked."""

    def before_backward(self, roots: list[Tensor]) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Optimizer) -> None: ...

    def after_step(self, optimizer: Optimizer) -> None: ...

    def judge(self) -> None:
        """A few steps have run, or all that will."""


def plain(name: str) -> str:
    parts = [part for part in name.split(".") if part not in WRAPPED_CHILDREN]
    return ".".join(parts[parts[:1] == ["module"] :])


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def own_part(tensor: Tensor) -> Tensor:
    """This rank's elements, outside autograd."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


@contextlib.contextmanager
def looking() -> Iterator[None]:
    """Our own tensor operations are none of the run's, nor a repair's business."""
    with without_modes(), torch.no_grad():
        yield
