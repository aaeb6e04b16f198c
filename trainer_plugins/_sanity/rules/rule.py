"""Defines what the rules of learning share: the run that they watch, and the events they hear.

A finding describes a mechanism that usually does harm, such as shifted labels. A sound run may have
any mechanism, so a real run stops only once an outcome confirms the harm, as weights of NaN do.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer_plugins._core import peers
from trainer_plugins._core.findings.finding import Finding, Kind, listed
from trainer_plugins._core.findings.ledger import Explanation, finding_at
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import COMPILED_CHILD, plain_name

from .tokens import AllRows


class Context:
    """Answers what differs between a real run and a rehearsal. These defaults are a real run's."""

    may_call_the_job = False  # whether we may call a collator or a schedule's function ourselves
    has_an_averager = False  # of torch's for replicas, which goes by a count that no jump raises

    def has_values(self) -> bool:
        """Whether tensors hold values at all."""
        return True

    def has_real_values(self) -> bool:
        """Whether tensors hold the values of the real run."""
        return True

    def has_real_attention(self) -> bool:
        return True

    def planned_steps(self) -> int:
        """The real run takes at least so many steps. 0 means that this is not known."""
        return 0

    def has_jumped(self) -> bool:
        """Whether a loop that is running has skipped steps."""
        return False

    def may_end_sooner(self) -> bool:
        """Whether a loop that has skipped steps may have passed its real end, as by patience."""
        return False

    def accumulation_steps(self, trainer: Trainer) -> int:
        """Returns the real run's value, where a rehearsal may have capped the trainer's."""
        return trainer.args.gradient_accumulation_steps

    def random_numbers(self) -> int:
        """How many the job has drawn so far, where that is counted."""
        return 0

    def gradient_reads(self) -> int:
        """How often the job has read a tensor's `.grad` so far, where that is counted."""
        return 0

    def read_again(self, loader: object) -> AllRows | None:
        """Returns all rows of a loader, where we may call the job's collator to read them."""
        return None

    def post(self, key: str, own: peers.Shared) -> list[peers.Shared] | None:
        """Waits for nobody. The last rank to come gets what each rank has given."""
        return peers.post(key, own)

    def report(self, finding: Finding) -> None:
        raise NotImplementedError

    def confirm(self, finding: Finding, outcome: str) -> None:
        """The harm of a reported finding has been seen, and `outcome` says what was."""

    def withdraw(self, finding: Finding) -> None:
        """The job has put a reported fault right. A real run never comes here."""
        raise NotImplementedError

    def note(self, message: str) -> None:
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        """Called once, if a test raises an error of its own."""
        raise error


@dataclasses.dataclass
class Run:
    """One training run. `batches` and `steps` count what it has done since we began to look."""

    context: Context
    key: str  # the same on each rank
    trainer: Trainer = None
    models: weakref.WeakSet[nn.Module] = dataclasses.field(default_factory=weakref.WeakSet)
    batches: int = 0
    steps: int = 0
    has_failed: bool = False  # a test has raised an error, so all tests are off
    _found: dict[str, Finding] = dataclasses.field(default_factory=dict)  # by the test

    def guarded(self, function: Callable[..., object]) -> Callable[..., None]:
        """All our code that the job calls goes through this, so that it cannot end the job."""

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> None:
            try:
                if not self.has_failed:
                    function(*args, **kwargs)
            except Exception as error:
                self.has_failed = True
                self.context.fail(error)

        return call

    def find(
        self, site: Site, test: str, problem: str, fix: str, subject: str | None = None
    ) -> None:
        """Reports a finding, unless that test has reported one already."""
        if test not in self._found:
            words = Explanation(problem, [], fix, subject=subject)
            self._found[test] = finding_at(site, Kind.LEARNING, test, words, repaired=False)
            self.context.report(self._found[test])

    def confirm(self, test: str, outcome: str) -> None:
        self.context.confirm(self._found[test], outcome)

    def withdraw(self, *tests: str) -> None:
        """Takes back what these tests have found. They may then report again."""
        for test in self._found.keys() & tests:
            self.context.withdraw(self._found.pop(test))

    def has_found(self, test: str) -> bool:
        return test in self._found

    def post(self, name: str, own: peers.Shared) -> list[peers.Shared] | None:
        return self.context.post(f"{self.key}/{name}", own)

    def option(self, name: str, loader: object) -> Any:
        """Looks a setting up in the collator, tokenizer, trainer's arguments and configs."""
        collator = getattr(loader, "collate_fn", None)
        collator = getattr(collator, "data_collator", collator)
        holders = (
            collator,
            getattr(collator, "tokenizer", None),
            vars(self.trainer or self).get("processing_class"),
            getattr(self.trainer, "args", None),
            *(vars(model).get("config") for model in self.models),
        )
        values = (getattr(holder, name, None) for holder in holders)
        return next((value for value in values if value is not None), None)

    def modules(self) -> list[nn.Module]:
        """Returns the trainer's modules, or else those that have been seen to run."""
        return list(self.trainer.model.modules() if self.trainer is not None else self.models)

    def trained_weights(self) -> list[Tensor]:
        """Returns the trainable weights of the trainer's model. Its optimizer may hold copies."""
        weights = self.trainer.model.parameters() if self.trainer is not None else ()
        return [weight for weight in weights if weight.requires_grad]

    def paths_of(self, parameters: Iterable[Tensor]) -> dict[int, str]:
        """By its id, each parameter's path in the outermost model that holds it, if any does."""
        wanted, paths = set(map(id, parameters)), dict[int, str]()
        for model in list(self.models):
            for name, parameter in model.named_parameters():
                if id(parameter) in wanted and len(name) > len(paths.get(id(parameter), "")):
                    paths[id(parameter)] = name
        return {key: plain(path) for key, path in paths.items()}

    def names_of(self, parameters: list[Tensor]) -> list[str]:
        paths = self.paths_of(parameters)
        return [paths.get(id(p), "a parameter outside the model") for p in parameters]

    def name_some(self, parameters: list[Tensor]) -> str:
        return listed(dict.fromkeys(self.names_of(parameters)))


class Rule:
    """One rule of learning. It hears of a run's events, and reports through `run.find`."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def begin(self) -> None:
        """A trainer is about to take its first step."""

    def watch_passes(self, patches: Patches) -> None:
        """Install what has to be there while a forward and a backward pass run."""

    def on_count_of_items(self, patches: Patches, items: object) -> None:
        """A trainer's `num_items_in_batch`, before a pass. `patches` last as long as that does."""

    def on_batch(self, batch: object, loader: object) -> None: ...

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        """Under `check` for each module. In a real run, only where a rule has asked."""

    def before_backward(self, roots: list[Tensor]) -> None: ...

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """Any optimizer's `step()`. ZeRO makes several such calls in one step of the run."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def after_step(self) -> None:
        """A step of the run is over."""

    def judge(self) -> None:
        """Called once: when the window is over, or the run is."""

    def finish(self) -> None:
        """Called once, after `judge`: no more of the run will be seen."""


def is_compiled(trainer: Trainer) -> bool:
    """A hook on such a trainer's model would make Dynamo compile it again."""
    modules = trainer.model_wrapped.modules()
    return trainer.args.torch_compile or any(hasattr(m, COMPILED_CHILD) for m in modules)


def is_a_causal_lm(model: object) -> bool:
    return type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def base_model_of(trainer: Trainer) -> Any:
    """Returns the trainer's model, without PEFT's wrapper."""
    return getattr(trainer.model, "get_base_model", lambda: trainer.model)()


def plain(name: str) -> str:
    """Returns a parameter's path without the parts that any wrapper adds, DDP's too."""
    return plain_name(name).removeprefix("module.")
