"""Extends the two moves that a trainer makes on each batch: the loader's, then its own."""

import functools
import warnings
from collections import defaultdict
from typing import Any

import torch

from trainer_plugins._core.findings.finding import MAX_OPERANDS, Kind, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Method, Trainer
from trainer_plugins._core.frames import is_stock
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.upstream import ATTENTION, PREPARE_INPUT, PREPARE_INPUTS
from trainer_plugins._core.weak import weak

from ..batch.kept import is_dispatching
from ..batch.placement import HIDDEN, ORDINARY, Placer, keeps, kept_patterns, place, with_items
from ..repair.explain import fix_text, users_line
from ..repair.repairer import Repairer
from ..repair.watching.mode import run_under
from .loaders import DeferredBatch, deliver


def _collate(collate: Method, patterns: tuple[str, ...], examples: Any) -> Any:
    batch = collate(examples)
    if not isinstance(batch, DeferredBatch):
        return deliver(batch, None, patterns)
    batch.patterns += patterns
    return batch


@functools.lru_cache(maxsize=8)
def _are_stock(*methods: Any) -> bool:
    return all(map(is_stock, methods))


class Batches:
    """Places one trainer's batches. Each public method wraps one of the trainer's or loader's."""

    def __init__(self, trainer: Trainer, repairer: Repairer) -> None:
        self._trainer, self._repairer = weak(trainer), repairer

    @property
    def _patterns(self) -> tuple[str, ...]:
        return tuple(self._repairer.config.keep_on_host)

    def warn_of_conflicts(self) -> None:
        trainer = self._trainer()
        if getattr(getattr(trainer, "args", None), "n_gpu", 1) > 1:
            warnings.warn(
                "nn.DataParallel scatters all of a model's inputs to the GPUs, keep_on_host keys "
                "too. Launch with torchrun, or show the process one GPU.",
                stacklevel=2,
            )
        config = getattr(getattr(trainer, "model", None), "config", None)
        is_flash = "flash" in str(getattr(config, ATTENTION, ""))
        is_kept = any(keeps(self._patterns, f"cu_seq_lens_{side}") for side in "qk")
        if is_flash and is_kept and self._repairer.device.type not in ("npu", "cpu"):
            warnings.warn(
                "keep_on_host matches cu_seq_lens_q or cu_seq_lens_k, which flash attention needs "
                "on the GPU. Remove that pattern: on an NPU they stay on the host without it.",
                stacklevel=2,
            )

    def keep_in(self, loader: Any, patches: Patches) -> None:
        """Keep keys on the host in a loader that the user iterates outside any run."""
        device = getattr(loader, "device", None)
        if device is not None and kept_patterns(device, self._patterns):
            base = getattr(loader, "base_dataloader", loader)
            collate = functools.partial(_collate, base.collate_fn, self._patterns)
            patches.set(base, "collate_fn", collate)

    def from_loader(
        self, original: Method, batch: Any, device: Any, options: dict[str, Any]
    ) -> Any:
        """Stands in for the loader's `send_to_device`, which moves kept keys and misses others."""
        # A dispatcher broadcasts on the device, so there kept keys are copied back later.
        if not self._repairer.is_on or is_dispatching():
            return original(batch, device, **options)
        non_blocking = options.get("non_blocking", False)
        if isinstance(batch, DeferredBatch):
            batch.patterns += self._patterns
            return batch.to(device, non_blocking)
        # A trainer with its own preparation may place the hidden tensors itself.
        cls = type(self._trainer())
        methods = getattr(cls, PREPARE_INPUT, None), getattr(cls, PREPARE_INPUTS, None)
        zones = (ORDINARY, HIDDEN) if _are_stock(*methods) else (ORDINARY,)
        return self._place(batch, device, zones, non_blocking)

    def generate(self, original: Method, /, *args: object, **kwargs: object) -> Any:
        """TRL's PPOTrainer up to 0.11 moves a list of queries itself, but not a single query."""
        own_device = self._repairer.device
        query = args[0] if args else kwargs.get("query_tensor")
        if not (
            isinstance(query, torch.Tensor) and query.device != own_device and is_stock(original)
        ):
            return original(*args, **kwargs)
        site = Site.of_caller()

        def explanation() -> Explanation:
            edits = users_line().for_first_argument(("generate",), query, own_device)
            fix = fix_text("move it first", edits, site, "move it to the model's device first")
            problem = "generate() got a query that is not on the model's device"
            return Explanation(problem, [describe("query", query, own_device)], fix, edits)

        self._repairer.record(Kind.BATCH, "generate", site, explanation)
        kwargs.pop("query_tensor", None)
        return original(query.to(own_device), *args[1:], **kwargs)

    def prepare_inputs(self, original: Method, inputs: Any, *args: object, **kwargs: object) -> Any:
        device = self._repairer.device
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
            problem = f"Trainer leaves the tensors inside {containers} on the host"
            self._record(problem, placer.left_behind)
        return batch if only_if_needed and not placer.left_behind else placed

    def prepare_input(self, original: Method, data: Any) -> Any:
        """Rebuilds a namedtuple or a defaultdict, on which Trainer raises TypeError."""
        is_namedtuple = isinstance(data, tuple) and hasattr(data, "_fields")
        if not (is_namedtuple or isinstance(data, defaultdict)) or not is_stock(original):
            return original(data)
        self._record(f"Trainer cannot rebuild a {type(data).__name__}", [], wrapping_helps=False)
        prepare = getattr(self._trainer(), PREPARE_INPUT)
        if isinstance(data, torch.nn.utils.rnn.PackedSequence):
            return place(data._replace(data=prepare(data.data)), self._repairer.device)
        if is_namedtuple:
            return with_items(data, map(prepare, data))
        return with_items(data, {key: prepare(value) for key, value in data.items()})

    def _record(
        self, problem: str, tensors: list[torch.Tensor], wrapping_helps: bool = True
    ) -> None:
        collator = self._trainer().data_collator
        if not wrapping_helps and type(collator).__name__ == "DeviceCollator":
            return  # the user has asked for placement by name
        fix = "return plain dicts, lists and tuples from the collator"
        if wrapping_helps:
            fix = f"wrap the collator, DeviceCollator(collator), or {fix}"

        def explanation() -> Explanation:
            shown = [describe("tensor", t, self._repairer.device) for t in tensors[:MAX_OPERANDS]]
            return Explanation(problem, shown, fix)

        site, error_type = Site.of_definition(collator), RuntimeError if tensors else TypeError
        self._repairer.record(Kind.BATCH, "collate", site, explanation, error_type=error_type)
