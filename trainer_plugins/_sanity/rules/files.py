"""Finds a checkpoint that loads nothing, and trained weights that no checkpoint holds."""

import collections
import mmap
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer_plugins._core.findings.finding import listed
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.torch_compat import parameters_of

from .rule import Rule, Run, plain
from .values import inspecting, is_readable, own_part

_SOUGHT_ELEMENTS = 16  # of a weight, whose bytes are looked for in the saved files
_MAX_SOUGHT = 4  # weights. The first and the last two stand for all.


class _EmptyLoad(NamedTuple):
    """A load that has given the model none of its weights."""

    site: Site
    problem: str
    fix: str
    model: weakref.ref[nn.Module]
    was_trained: bool


class Files(Rule):
    """Follows the job's loads and saves.

    A weight counts as saved if its bytes are in a file, whatever the file's name and format.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.trained: set[int] = set()
        self.may_have_saved_all = False  # in a way that we cannot read, such as into a stream
        self._files: set[Path] = set()
        self._left_out: list[str] = []  # the trained weights that are no adapter's
        self._sought: dict[str, Tensor] = {}  # some of those, until a file is seen to hold them
        self._site: Site | None = None  # of the first save of an adapter
        self._empty_loads: list[_EmptyLoad] = []

    def on_load(self, model: nn.Module, given: Collection[str], missing: Collection[str]) -> None:
        """`given` are a checkpoint's unexpected keys, and `missing` the model's that it lacks."""
        self._empty_loads = [x for x in self._empty_loads if not self._is_tried_again(x, model)]
        own = set(model.state_dict()) if given and missing else set()
        adapters = {name for name in own if _adapter_in(model, name)}
        wanted = adapters if adapters and all("lora_" in key for key in given) else own
        # Libraries do not report a tied weight or a buffer as missing.
        lacks_all = wanted and (wanted & dict(model.named_parameters()).keys()) <= set(missing)
        if lacks_all and (prefixes := _prefixes(set(given), wanted)):
            theirs, ours = prefixes
            cause = f"start with {theirs!r}" if theirs else f"lack the model's prefix {ours!r}"
            problem = f"the checkpoint loads none of its {len(given):,} weights: its keys {cause}"
            fix = "save from the unwrapped model, or rename the keys"
            if not ours:
                fix += f" with key.removeprefix({theirs!r})"
            words = Site.of_caller(), problem, f"{fix}, and load strictly"
            self._empty_loads.append(
                _EmptyLoad(*words, weakref.ref(model), self._has_trained(model))
            )

    def _is_tried_again(self, earlier: _EmptyLoad, model: nn.Module) -> bool:
        """A second try may go through a wrapper or a part. After training, it comes too late."""
        first = earlier.model()
        if first is None or (self._has_trained(first) and not earlier.was_trained):
            return False
        return not set(map(id, first.parameters())).isdisjoint(map(id, model.parameters()))

    def _has_trained(self, model: nn.Module) -> bool:
        return not self.trained.isdisjoint(map(id, model.parameters()))

    def judge_loads(self) -> None:
        for site, problem, fix, *_ in self._empty_loads:
            self.run.find(site, f"load at {site.place}", problem, fix)

    def after_update(self, optimizer: Optimizer) -> None:
        self.trained.update(id(p) for p in parameters_of(optimizer) if p.grad is not None)

    def on_file(self, path: Path) -> None:
        """The job has just written that file."""
        self._files.add(path)
        self._search(path)

    def on_adapter_saved(self, model: Any, site: Site) -> None:
        """PEFT saves its adapters, and never the base model's weights, even trained ones."""
        trainable = {plain(n): p for n, p in model.named_parameters() if p.requires_grad}
        has_masters = self.trained and self.trained.isdisjoint(map(id, trainable.values()))
        weights = {
            name.removeprefix("base_model.").removeprefix("model."): weight
            for name, weight in trainable.items()
            if name.startswith("base_model.") and not _adapter_in(model, name)
            if has_masters or id(weight) in self.trained
        }
        if self._site is None and weights and self.run.context.has_values():
            self._site, self._left_out = site, list(weights)
            some = self._left_out[: _MAX_SOUGHT // 2] + self._left_out[-_MAX_SOUGHT // 2 :]
            self._sought = {name: weights[name] for name in some if is_readable(weights[name])}
        for path in self._files:
            self._search(path)

    def _search(self, path: Path) -> None:
        if not (self._sought and path.is_file() and path.stat().st_size):
            return
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for name, weight in list(self._sought.items()):
                if any(data.find(encoded) >= 0 for encoded in _encodings(weight)):
                    del self._sought[name]
                    self._left_out.remove(name)

    def judge_saves(self, where: str = "no saved file") -> None:
        if not self._sought or self._site is None or self.may_have_saved_all:
            return
        paths = (name.replace(".base_layer", "").split(".") for name in self._left_out)
        modules = sorted({path[-2:][0] for path in paths})
        self.run.find(
            self._site,
            "not saved",
            f"{listed(self._left_out)} is trained and in {where}: PEFT saves its adapters alone",
            f"add modules_to_save={modules} to the adapter's config, in place of unfreezing",
            f"parameter {self._left_out[0]}",
        )


def _encodings(weight: Tensor) -> set[bytes]:
    """The bytes of its first elements, in each dtype that it is likely to be saved in."""
    with inspecting():
        first = own_part(weight).flatten()[:_SOUGHT_ELEMENTS].cpu()
        dtypes = (first.dtype, torch.float32, torch.float16, torch.bfloat16)
        return {bytes(first.to(dtype).view(torch.uint8).tolist()) for dtype in dtypes}


def _adapter_in(model: object, name: str) -> bool:
    return not set(getattr(model, "peft_config", None) or ()).isdisjoint(name.split("."))


def _prefixes(given: Collection[str], own: Collection[str]) -> tuple[str, str] | None:
    """Returns the checkpoint's prefix and the model's, if most keys differ by those alone."""
    pairs = collections.Counter[tuple[str, str]]()
    pairs.update((p, "") for key in given for p in _heads(key) if key[len(p) :] in own)
    pairs.update(("", p) for name in own for p in _heads(name) if name[len(p) :] in given)
    pair, count = next(iter(pairs.most_common(1)), (None, 0))
    return pair if count > len(given) / 2 else None


def _heads(name: str) -> list[str]:
    return [name[: place + 1] for place, letter in enumerate(name) if letter == "."]
