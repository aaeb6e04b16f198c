"""A checkpoint that loads nothing, and trained weights that no checkpoint holds."""

import collections
import os
import re
import struct
import sys
import weakref
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._findings.finding import listed
from .._findings.site import Site
from .subject import Run, Subject, parameters_of, plain

_LONGEST_INDEX = 2**27  # bytes of a file's list of names


class Files(Subject):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.trained: set[int] = set()
        self.may_have_saved_all = False  # into a stream, whose names cannot be read
        self._indexes: set[bytes] = set()  # the part of each saved file that holds its names
        self._unsaved: tuple[list[str], Site] | None = None
        self._empty_loads: weakref.WeakKeyDictionary[nn.Module, tuple[Site, str, str]]
        self._empty_loads = weakref.WeakKeyDictionary()
        self._unloaded: list[tuple[Site, str, str]] = []

    def on_load(self, model: nn.Module, given: Collection[str], missing: Collection[str]) -> None:
        """`given` are a checkpoint's unexpected keys, and `missing` the model's that it lacks."""
        if (earlier := self._empty_loads.pop(model, None)) is not None:  # the script tries again
            self._unloaded.remove(earlier)
        own = set(model.state_dict()) if given and missing else set()
        adapters = {name for name in own if _adapter_in(model, name)}
        wanted = adapters if adapters and all("lora_" in key for key in given) else own
        # Libraries do not report a tied weight or a buffer as missing.
        lacks_all = (
            (wanted & dict(model.named_parameters()).keys()) <= set(missing) if wanted else False
        )
        if lacks_all and (prefixes := _prefixes(set(given), wanted)):
            theirs, ours = prefixes
            problem = f"the checkpoint loads none of its {len(given):,} weights: its keys " + (
                f"start with {theirs!r}" if theirs else f"lack the model's prefix {ours!r}"
            )
            fix = "save from the unwrapped model, or rename the keys"
            fix += f" with key.removeprefix({theirs!r})" * (not ours)
            self._unloaded.append(entry := (Site.of_caller(), problem, f"{fix}, and load strictly"))
            self._empty_loads[model] = entry

    def judge_loads(self) -> None:
        for site, problem, fix in self._unloaded:
            self.run.find(site, f"load at {site.place}", problem, fix)

    def after_step(self, optimizer: Optimizer) -> None:
        self.trained.update(id(p) for p in parameters_of(optimizer) if p.grad is not None)

    def on_file(self, path: object) -> None:
        """One that has just been written. Its names matter only beside a PEFT adapter."""
        if "peft" in sys.modules and isinstance(path, str | os.PathLike) and os.path.isfile(path):
            self._indexes.add(_index_of(Path(path)))

    def on_adapter_saved(self, model: Any, site: Site) -> None:
        """PEFT saves its adapters, and never the base model's weights, even trained ones."""
        trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
        has_masters = self.trained and not any(id(p) in self.trained for _, p in trained)
        names = [plain(n) for n, p in trained if has_masters or id(p) in self.trained]
        names = [n for n in names if n.startswith("base_model.") and not _adapter_in(model, n)]
        self._unsaved = self._unsaved or (names and (names, site)) or None

    def judge_saves(self) -> None:
        names, site = self._unsaved or ([], None)
        tails = {name: name.removeprefix("base_model.").removeprefix("model.") for name in names}
        lost = [name for name, tail in tails.items() if not self._is_saved(tail)]
        if lost and site is not None and not self.may_have_saved_all:
            modules = sorted(
                {tails[name].replace(".base_layer", "").split(".")[-2:][0] for name in lost}
            )
            self.run.find(
                site,
                "not saved",
                f"{listed(tails[name] for name in lost)} is trained and in no saved file: PEFT "
                "saves its adapters alone",
                f"add modules_to_save={modules} to the adapter's config, in place of unfreezing",
                f"parameter {tails[lost[0]]}",
            )

    def _is_saved(self, name: str) -> bool:
        """A model that is pickled whole names each module by itself."""
        spellings = map(re.escape, (name, name.replace(".base_layer", "")))
        pattern = "|".join((*spellings, r"(?<![a-z])_parameters")).encode()
        return any(re.search(pattern, index) for index in self._indexes)


def _adapter_in(model: object, name: str) -> bool:
    return not set(getattr(model, "peft_config", None) or ()).isdisjoint(name.split("."))


def _prefixes(given: Collection[str], own: Collection[str]) -> tuple[str, str] | None:
    """The checkpoint's and the model's, if most of the checkpoint's keys differ by those alone."""
    pairs = collections.Counter(
        (p, "") for key in given for p in _heads(key) if key[len(p) :] in own
    )
    pairs.update(("", p) for name in own for p in _heads(name) if name[len(p) :] in given)
    pair, count = next(iter(pairs.most_common(1)), (None, 0))
    return pair if count > len(given) / 2 else None


def _heads(name: str) -> list[str]:
    return [name[: place + 1] for place, letter in enumerate(name) if letter == "."]


def _index_of(path: Path) -> bytes:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(archive.read(n) for n in archive.namelist() if n.endswith("data.pkl"))
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            return file.read(min(struct.unpack("<Q", file.read(8))[0], _LONGEST_INDEX))
        return file.read(_LONGEST_INDEX) if path.name == ".metadata" else b""
