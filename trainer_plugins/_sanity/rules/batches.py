"""Finds data-parallel ranks that all read the same batches."""

import hashlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer_plugins._core import peers
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames, owner_of
from trainer_plugins._core.torch_compat import tensors_in

from .replicas import is_sharded
from .rule import Rule, Run
from .values import inspecting, own_part

_BATCHES = 3  # that are compared


class SameBatches(Rule):
    """Compares a trainer's first batches, or else the first inputs of a data-parallel wrapper."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._digests: list[bytes] = []
        self._in_any_order: set[bytes] = set()
        self._root: Callable[[], object] | None = None  # the module that gets the batches
        self._site: Site | None = None
        self._drawn = 0  # random numbers before the last batch
        self._is_noise = False

    def on_batch(self, batch: object, loader: Any) -> None:
        if self.run.trainer is not None and _is_data_parallel(self.run.trainer):
            self._add(dict(batch) if isinstance(batch, Mapping) else batch)

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        if self.run.trainer is not None or not (peers.has_peers() and torch.is_grad_enabled()):
            return
        is_root = self._root is None or self._root() is module
        if is_root and _spans_all_ranks(module) and not _is_inside_a_module(module):
            self._root = weakref.ref(module)
            with inspecting():
                self._add((args, kwargs))

    def _add(self, inputs: object) -> None:
        is_wanted = len(self._digests) < _BATCHES and self.run.context.has_values()
        if not (is_wanted and peers.has_peers()):
            return
        tensors = [own_part(t).flatten().cpu() for t in tensors_in(inputs) if not t.is_nested]
        if not tensors:
            return
        self._site = self._site or Site.of_caller()
        self._digests.append(_digest(tensors))
        self._in_any_order.add(_digest([tensor.double().sort().values for tensor in tensors]))
        # A demo that draws its inputs, as in `model(torch.randn(8, 4))`, has no data to share out.
        before, self._drawn = self._drawn, self.run.context.random_numbers()
        if not self.run.batches:
            self._is_noise = self._drawn - before >= max(map(len, tensors))

    def judge(self) -> None:
        """Batches that never change, as in a benchmark, say nothing."""
        ranks = self.run.post("batches", self._digests)
        is_data = len(self._in_any_order) > 1 and not self._is_noise
        if ranks and is_data and self._site and all(theirs == self._digests for theirs in ranks):
            self.run.find(
                self._site,
                "same batches",
                f"every rank gets the same batches: the first {len(self._digests)} are equal on "
                f"all {len(ranks)} ranks, so the others only repeat the first one's work",
                "give the DataLoader a DistributedSampler, or pass it to accelerator.prepare(). "
                "Split a stream by rank, and add the rank to the seed of a sampler of your own",
            )


def _spans_all_ranks(module: nn.Module) -> bool:
    """Whether it is a wrapper in which every rank works on a batch of its own."""
    if isinstance(module, DistributedDataParallel):
        return module.process_group.size() == dist.get_world_size()
    meshes = (getattr(p, "device_mesh", None) for p in module.parameters())
    is_flat = (m is None or (m.ndim, m.size()) == (1, dist.get_world_size()) for m in meshes)
    return is_sharded(module) and all(is_flat)


def _is_inside_a_module(module: nn.Module) -> bool:
    owners = (owner_of(frame) for frame in frames())
    return any(isinstance(owner, nn.Module) and owner is not module for owner in owners)


def _is_data_parallel(trainer: Any) -> bool:
    """Ranks that split a model or a sequence between them rightly share their batches."""
    # A trainer has had an accelerator since transformers 4.30.
    config = getattr(getattr(trainer, "accelerator", None), "parallelism_config", None)
    sizes = [getattr(config, f"{kind}_size", 1) or 1 for kind in ("tp", "cp", "sp")]
    return max(*sizes, getattr(trainer, "get_tp_size", lambda: 1)()) == 1


def _digest(tensors: list[Tensor]) -> bytes:
    parts = (t.contiguous().view(torch.uint8).numpy().tobytes() for t in tensors if t.numel())
    return hashlib.sha256(b"".join(parts)).digest()
