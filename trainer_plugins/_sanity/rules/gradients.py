"""Finds gradients that are cleared before a step uses them, or are never cleared."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.frames import frames, package_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import parameters_of, version_of

from .rule import Rule, Run
from .values import is_readable, own_part

_MAX_EVENTS = 4096
_TWICE = 2  # steps in a row, which no single mishap explains


class Backward(NamedTuple):
    stack: object
    batch: int


class Clear(NamedTuple):
    parameters: frozenset[int]
    site: Site


class Step(NamedTuple):
    parameters: frozenset[int]
    had_gradients: bool


class _Leftover:
    """One gradient that an optimizer has used, and whether each later pass has added to it."""

    def __init__(self) -> None:
        self.parameter: Callable[[], Tensor | None] = lambda: None
        self.version = self.steps = 0
        self.is_as_used = False  # whether no pass has come since the update
        self.is_ever_cleared = self.has_grown = False
        self.site = Site.of_caller()


class Gradients(Rule):
    """Logs each backward pass, `zero_grad()` and step, and judges their order at the end."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._events: list[Backward | Clear | Step] = []
        self._leftovers: dict[int, _Leftover] = {}  # by the optimizer's id
        self._had_gradients = False
        self._reads = 0  # of any `.grad`, when the last pass ended
        self._takes_gradients = False  # before it clears them, as to clip each row's

    def watch_passes(self, patches: Patches) -> None:
        patches.wrap(Optimizer, "zero_grad", functools.partial(self._clear, parameters_of))
        patches.wrap(nn.Module, "zero_grad", functools.partial(self._clear, nn.Module.parameters))

    def _add(self, event: Backward | Clear | Step) -> None:
        if len(self._events) < _MAX_EVENTS:
            self._events.append(event)

    def _clear(
        self, parameters: Method, original: Method, owner: object, *args: object, **kwargs: object
    ) -> object:
        self.run.guarded(self._notice_a_clear)(parameters, owner)
        return original(owner, *args, **kwargs)

    def _notice_a_clear(self, parameters: Method, owner: object) -> None:
        if self._events and isinstance(self._events[-1], Backward):
            self._takes_gradients |= self.run.context.gradient_reads() > self._reads
        if self._events and isinstance(self._events[-1], Backward | Clear):
            self._add(Clear(frozenset(map(id, parameters(owner))), Site.of_caller()))

    def before_backward(self, roots: list[Tensor]) -> None:
        lines = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
        stack = [(file, line) for file, line in lines if package_of(file) is None]
        self._add(Backward(stack, self.run.batches))
        for leftover in self._leftovers.values():
            gradient = getattr(leftover.parameter(), "grad", None)
            if not leftover.is_ever_cleared:
                version = 0 if gradient is None else version_of(gradient)
                is_decayed = leftover.is_as_used and version != leftover.version
                leftover.is_ever_cleared = is_decayed or not _is_set(gradient)
                leftover.version, leftover.is_as_used = version, False

    def after_backward(self) -> None:
        self._reads = self.run.context.gradient_reads()
        for leftover in self._leftovers.values():
            if (gradient := getattr(leftover.parameter(), "grad", None)) is not None:
                leftover.has_grown |= version_of(gradient) != leftover.version

    def before_update(self, optimizer: Optimizer) -> None:
        if isinstance(next(reversed(self._events), None), Clear):
            self._had_gradients = _with_a_gradient(optimizer) is not None

    def after_update(self, optimizer: Optimizer) -> None:
        follows_a_clear = isinstance(next(reversed(self._events), None), Clear)
        trained = frozenset(id(p) for p in parameters_of(optimizer) if p.requires_grad)
        self._add(Step(trained, self._had_gradients or not follows_a_clear))
        self._had_gradients = False
        if (leftover := self._leftovers.get(id(optimizer))) is not None:
            leftover.steps, leftover.has_grown = leftover.steps + leftover.has_grown, False
        elif self.run.context.has_values() and (used := _with_a_gradient(optimizer)) is not None:
            self._leftovers[id(optimizer)] = leftover = _Leftover()
            # The gradient of a master weight, as in ZeRO, is overwritten and not added to.
            if self.run.paths_of([used]):
                leftover.parameter = weakref.ref(used)
        if leftover and (gradient := getattr(leftover.parameter(), "grad", None)) is not None:
            leftover.version, leftover.is_as_used = version_of(gradient), True

    def judge(self) -> None:
        self._judge_early_clears()
        for leftover in self._leftovers.values():
            parameter = leftover.parameter()
            if leftover.steps >= _TWICE and not leftover.is_ever_cleared and parameter is not None:
                name = self.run.names_of([parameter])[0]
                self.run.find(
                    leftover.site,
                    "never cleared",
                    f"gradients are never cleared: that of {name} was still there after each of "
                    f"{leftover.steps} steps, so every step adds all earlier batches again",
                    "call optimizer.zero_grad() after each step",
                    f"parameter {name}",
                )

    def _judge_early_clears(self) -> None:
        cycles = _cycles(self._events)
        first = cycles[:_TWICE]  # an epoch's last step has fewer passes
        if len(first) < _TWICE or not all(cycle.lost for cycle in first):
            return
        site, count = cycles[0].lost[0][1], len(cycles[0].lost)
        is_regular = all(_loses_batches(cycle) and len(cycle.lost) == count for cycle in first)
        if all(not cycle.used and not cycle.had_gradients for cycle in cycles):
            problem = "zero_grad() runs between backward() and step(), so no step has a gradient"
            self.run.find(site, "zero_grad", problem, "call zero_grad() after step()")
        elif is_regular and not self._takes_gradients:
            total = count + len(cycles[0].used)
            self.run.find(
                site,
                "zero_grad",
                f"zero_grad() throws away {count} of every {total} batches' gradients before a "
                "step has used them",
                "call zero_grad() right after step(), and nowhere between the passes of one step",
            )


class _Cycle(NamedTuple):
    """The passes that lead up to a step: each that was lost, with the line that cleared it."""

    lost: list[tuple[Backward, Site]]
    used: list[Backward]
    had_gradients: bool


def _cycles(events: list[Backward | Clear | Step]) -> list[_Cycle]:
    """A pass is lost once the gradients of all that any optimizer trains have been cleared."""
    trained = frozenset[int]().union(*(e.parameters for e in events if isinstance(e, Step)))
    cycles: list[_Cycle] = []
    lost: list[tuple[Backward, Site]] = []
    pending: list[tuple[Backward, frozenset[int]]] = []  # each with the gradients that are left
    if trained:
        for event in events:
            if isinstance(event, Backward):
                pending.append((event, trained))
            elif isinstance(event, Clear):
                pending = [(backward, left - event.parameters) for backward, left in pending]
                lost += [(backward, event.site) for backward, left in pending if not left]
                pending = [(backward, left) for backward, left in pending if left]
            elif lost or pending:
                cycles.append(
                    _Cycle(lost, [backward for backward, _ in pending], event.had_gradients)
                )
                lost, pending = [], []
    return cycles


def _loses_batches(cycle: _Cycle) -> bool:
    """A pass of another line, or on the same batch, may be there for its gradients alone."""
    return bool(cycle.used) and all(
        lost.stack == cycle.used[-1].stack and lost.batch != cycle.used[-1].batch
        for lost, _ in cycle.lost
    )


def _with_a_gradient(optimizer: Optimizer) -> Tensor | None:
    """Returns a parameter whose gradient is not all zeros. The last layers get one first."""
    return next((p for p in reversed(parameters_of(optimizer)) if _is_set(p.grad)), None)


def _is_set(gradient: Tensor | None) -> bool:
    return gradient is not None and is_readable(gradient) and bool(own_part(gradient).any())
