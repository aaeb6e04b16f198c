"""Extends the two moves that a trainer makes on each batch: the loader's, then its own."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .._frames import is_stock
from .._kept import is_dispatching
from .._patching import Patches
from .._placement import HIDDEN, ORDINARY, Placer, kept_patterns, place, with_items
from .._repair.explain import Explanation, describe
from .._repair.mode import run_under
from .._repair.repairer import Repairer
from .._repair.source import Site
from .loaders import Parcel, deliver


def _collate(collate: Callable[..., Any], patterns: tuple[str, ...], examples: Any) -> Any:
    batch = collate(examples)
    if not isinstance(batch, Parcel):
        return deliver(batch, None, patterns)
    batch.patterns += patterns
    return batch


@functools.lru_cache(maxsize=8)
def _are_stock(*methods: Any) -> bool:
    return all(map(is_stock, methods))


class Batches:
    def __init__(self, trainer: Any, repairer: Repairer) -> None:
        self._trainer, self._repairer = trainer, repairer

    @property
    def _patterns(self) -> tuple[str, ...]:
        return tuple(self._repairer.config.keep_on_host)

    def keep_in(self, loader: Any, patches: Patches) -> None:
        """Keep keys on the host in a loader that the user iterates outside any run."""
        device = getattr(loader, "device", None)
        if device is not None and kept_patterns(device, self._patterns):
            base = getattr(loader, "base_dataloader", loader)
            patches.set(
                base, "collate_fn", functools.partial(_collate, base.collate_fn, self._patterns)
            )

    def from_loader(
        self, original: Callable[..., Any], batch: Any, device: Any, options: dict[str, Any]
    ) -> Any:
        """Stands in for the loader's `send_to_device`, which moves kept keys and misses others."""
        # A dispatcher broadcasts on the device, so there kept keys are copied back later.
        if not self._repairer.is_on or is_dispatching():
            return original(batch, device, **options)
        non_blocking = options.get("non_blocking", False)
        if isinstance(batch, Parcel):
            batch.patterns += self._patterns
            return batch.to(device, non_blocking)
        # A trainer with its own preparation may place the hidden tensors itself.
        cls = type(self._trainer)
        methods = getattr(cls, "_prepare_input", None), getattr(cls, "_prepare_inputs", None)
        zones = (ORDINARY, HIDDEN) if _are_stock(*methods) else (ORDINARY,)
        return self._place(batch, device, zones, non_blocking)

    def generate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Legacy PPO moves a list of queries itself, and a single query not."""
        home = self._repairer.home
        query = args[0] if args else kwargs.get("query_tensor")
        if not isinstance(query, torch.Tensor) or query.device == home or not is_stock(original):
            return original(*args, **kwargs)
        site = Site.of_caller()

        def explanation() -> Explanation:
            _, argument = site.first_argument(("generate",)) or (None, "query")
            fix = f"move it first: {argument}.to(trainer.accelerator.device)"
            problem = "generate() got a query that is not on the model's device"
            return Explanation(problem, [describe("query", query, home)], fix)

        self._repairer.record("batch", "generate", site, explanation)
        kwargs.pop("query_tensor", None)
        return original(query.to(home), *args[1:], **kwargs)

    def prepare_inputs(
        self, original: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        device = self._repairer.home
        if kept_patterns(device, self._patterns):
            inputs = self._place(inputs, device, ())
        prepared = original(inputs, *args, **kwargs)
        if type(prepared) is dict and set(map(type, prepared.values())) == {torch.Tensor}:
            return prepared
        return self._place(prepared, device, (HIDDEN,), only_if_needed=True)

    def _place(
        self,
        batch: Any,
        device: Any,
        zones: tuple[int, ...],
        non_blocking: bool = False,
        only_if_needed: bool = False,
    ) -> Any:
        placer = Placer(
            device, self._patterns, zones=zones, non_blocking=non_blocking, protect=True
        )
        placed = run_under(None, placer.place, batch)
        if placer.left_behind:
            containers = ", ".join(dict.fromkeys(placer.hiding_places))
            self._record(
                f"Trainer leaves the tensors inside {containers} on the host", placer.left_behind
            )
        return batch if only_if_needed and not placer.left_behind else placed

    def prepare_input(self, original: Callable[..., Any], data: Any) -> Any:
        """Trainer rebuilds containers in a way that raises TypeError for these."""
        is_namedtuple = isinstance(data, tuple) and hasattr(data, "_fields")
        if not (is_namedtuple or isinstance(data, defaultdict)) or not is_stock(original):
            return original(data)
        self._record(f"Trainer cannot rebuild a {type(data).__name__}", [], wrapping_helps=False)
        prepare = self._trainer._prepare_input
        if isinstance(data, torch.nn.utils.rnn.PackedSequence):
            return place(data._replace(data=prepare(data.data)), self._repairer.home)
        if is_namedtuple:
            return with_items(data, map(prepare, data))
        return with_items(data, {key: prepare(value) for key, value in data.items()})

    def _record(
        self, problem: str, tensors: list[torch.Tensor], wrapping_helps: bool = True
    ) -> None:
        collator = self._trainer.data_collator
        if not wrapping_helps and type(collator).__name__ == "DeviceCollator":
            return  # the user has asked for placement by name
        fix = "return plain dicts, lists and tuples from the collator"
        if wrapping_helps:
            fix = f"wrap the collator, DeviceCollator(collator), or {fix}"

        def explanation() -> Explanation:
            home = self._repairer.home
            return Explanation(problem, [describe("tensor", t, home) for t in tensors[:6]], fix)

        self._repairer.record("batch", "collate", Site.of_definition(collator), explanation)
