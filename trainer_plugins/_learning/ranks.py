"""Data-parallel ranks whose weights drift apart, or that all read the same batches."""

import hashlib
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _peers
from .._base.frames import frames, owner_of
from .._base.patching import Patches
from .._findings.finding import listed
from .._findings.site import Site, source_line
from .._torch_compat import tensors_in
from .subject import Run, Subject, looking, own_part, parameters_of

_SAMPLE = 2**12  # elements of each tensor that are compared
_BATCHES, _COMPARED_STEPS = 3, 2
_BY_HAND = (  # source that keeps replicas equal by its own means
    r"LocalSGD|[Aa]verager|"
    r"(all_reduce|broadcast|all_gather|reduce_scatter|send).*(param|grad|weight|\bp\.)"
)
_SHARDING_SAMPLERS = ("DistributedSampler", "BatchSamplerShard")


class Ranks(Subject):
    """Each rank posts what it has, and whichever comes last compares. No rank waits."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wrapper: Any = lambda: None  # DDP's
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._inputs: list[tuple[bytes, bytes]] = []  # each batch's digest, and one in any order
        self._steps = self._posted = 0
        self._has_synced = self._reads_a_shard = self._is_sharded = False
        self._start: dict[str, bytes] = {}
        self._drift: list[str] = []  # the weights that differ
        self._is_inside = False  # whether the wrapper holds those
        self._root: Callable[[], object] = lambda: None  # the module that gets the batches
        self._sites: dict[str, Site] = {}
        model = getattr(run.trainer, "model_wrapped", None)
        for module in model.modules() if model is not None else ():
            self._notice(module)

    def _notice(self, module: nn.Module) -> bool:
        """Whether it makes its ranks replicas of one model."""
        if isinstance(module, DistributedDataParallel):
            self._wrapper = weakref.ref(module)
            return module.process_group.size() == dist.get_world_size()
        if not any(
            c.__name__ in ("FSDPModule", "FullyShardedDataParallel") for c in type(module).__mro__
        ):
            return False
        self._is_sharded = True
        meshes = (getattr(p, "device_mesh", None) for p in module.parameters())
        return all(m is None or (m.ndim, m.size()) == (1, dist.get_world_size()) for m in meshes)

    def meet(self, wrapper: DistributedDataParallel) -> None:
        """One that may never be called."""
        self._notice(wrapper)

    def on_batch(self, batch: object, loader: Any) -> None:
        samplers = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
        self._reads_a_shard |= any(type(s).__name__ in _SHARDING_SAMPLERS for s in samplers)
        if self.run.trainer is not None and _is_data_parallel(self.run.trainer):
            self._add_inputs(dict(batch) if hasattr(batch, "keys") else batch)  # type: ignore[call-overload]

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        if self.run.trainer is None and _peers.has_peers() and torch.is_grad_enabled():
            is_outermost = "root" not in self._sites or self._root() is module
            if self._notice(module) and is_outermost and not _is_inside_a_wrapper(module):
                self._root, self._sites["root"] = weakref.ref(module), Site.of_caller()
                with looking():
                    self._add_inputs((args, kwargs))

    def _add_inputs(self, inputs: object) -> None:
        if (
            len(self._inputs) >= _BATCHES
            or not _peers.has_peers()
            or not self.run.setting.has_values()
        ):
            return
        tensors = [own_part(t).flatten().cpu() for t in tensors_in(inputs) if not t.is_nested]
        if tensors:
            in_any_order = (tensor.double().sort().values for tensor in tensors)
            self._inputs.append((_digest(*tensors), _digest(*in_any_order)))
            self._sites.setdefault("root", Site.of_caller())
            self._compare_inputs()

    def _compare_inputs(self) -> None:
        """Batches that never change, as in a benchmark, say nothing."""
        if len(self._inputs) < 2 or (len(self._inputs) < _BATCHES and not self._steps):
            return
        posted = _peers.post(f"{self.run.key}/inputs/{len(self._inputs)}", self._inputs)
        is_varied = len({in_any_order for _, in_any_order in self._inputs}) > 1
        is_the_same = posted and all(inputs == self._inputs for inputs in posted)
        if posted and is_varied and is_the_same and not self._is_fed_noise():
            self.run.find(
                self._sites["root"],
                "same batches",
                f"every rank gets the same batches: the first {len(self._inputs)} are equal on all "
                f"{len(posted)} ranks, so the others only repeat the first one's work",
                "give the DataLoader a DistributedSampler, or pass it to accelerator.prepare(). "
                "Split a stream by rank, and add the rank to the seed of a sampler of your own",
            )

    def _is_fed_noise(self) -> bool:
        """As in a demo, which has no data to share out: `x = torch.randn(...)`, then `model(x)`."""
        stack = self.run.users_stack()
        line = source_line(*stack[0]) if stack and not self.run.batches else ""
        names = "|".join(re.findall(r"\w+", line.partition("(")[2]))
        is_drawn = names and self.run.source_has(rf"\b({names})\s*=\s*torch\.rand")
        return bool(is_drawn) or "torch.rand" in line

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._steps and _peers.has_peers():
            self._optimizers.add(optimizer)
            self._start = self._digests()

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        self._sites.setdefault("step", Site.of_caller())

    def before_backward(self, roots: list[Tensor]) -> None:
        """An optimizer may send its weights after the step, so they are compared only now."""
        self.run.users_stack()
        if self._posted < self._steps <= _COMPARED_STEPS and not self._is_sharded:
            self._posted = self._steps
            self._compare_weights()
        self._has_synced |= getattr(self._wrapper(), "require_backward_grad_sync", True)

    def watch_passes(self, patches: Patches) -> None:
        """In a real run, a hook goes on the model only once its weights have drifted."""
        if self._drift and (wrapper := self._wrapper()) is not None:
            patches.enter(wrapper.module.register_forward_pre_hook(self.notice_a_call))

    def notice_a_call(self, module: nn.Module, args: object) -> None:
        """Of the model inside the wrapper."""
        wrapper = self._wrapper()
        is_its_model = wrapper is not None and module is wrapper.module and torch.is_grad_enabled()
        if is_its_model and not any(owner_of(frame) is wrapper for frame in frames()):
            self._sites.setdefault("call", Site.of_caller())

    def _digests(self) -> dict[str, bytes]:
        parameters = [p for o in self._optimizers for p in parameters_of(o) if p.requires_grad]
        wrapper = self._wrapper()
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        plain = [p for p in parameters if not hasattr(p, "device_mesh") and not _is_a_shard(p)]
        pairs = zip(self.run.names_of(plain), plain, strict=True)
        return {name: _digest(_sample(p)) for name, p in pairs if name not in ignored}

    def _compare_weights(self) -> None:
        if not (self._start and self.run.setting.has_values()):
            return
        # The rank that has found a drift goes on to name its line, so no other looks again.
        wrapper = self._wrapper()
        own: Any = None if self._drift else (self._start, self._digests())
        group = dist.get_process_group_ranks(wrapper.process_group) if wrapper is not None else None
        posted = _peers.post(f"{self.run.key}/weights/{self._steps}", own, group)
        is_replicated = wrapper is not None or self._is_unwrapped_data_parallel()
        if not (posted and all(posted) and is_replicated):
            return
        inside = set(self.run.names_of(wrapper.parameters())) if wrapper is not None else set()
        # Outside the wrapper, only weights that all began equal are meant to be replicas.
        outside = [name for name in self._start if name not in inside]
        began_equal = all(start.get(n) == self._start[n] for start, _ in posted for n in outside)
        replicas = [name for name in self._start if name in inside or began_equal]
        self._drift = [n for n in replicas if len({now.get(n) for _, now in posted}) > 1]
        self._is_inside = bool(inside.intersection(self._drift))

    def _is_unwrapped_data_parallel(self) -> bool:
        has_an_engine = any(type(model).__name__ == "DeepSpeedEngine" for model in self.run.models)
        return self._reads_a_shard and self.run.trainer is None and not has_an_engine

    def judge(self) -> None:
        if not self._drift or self.run.source_has(_BY_HAND):
            return
        site = self._sites.get("call", self._sites["step"])
        if "call" in self._sites:
            cause = "this line calls the model inside DDP's wrapper, so no gradient is averaged"
            fix = "call the wrapped model: the one that Trainer passes, or that prepare() returns"
        elif not self._is_inside:
            cause = "they are outside any DistributedDataParallel, so no gradient is averaged"
            fix = "make them a part of the model, and wrap that with DDP or accelerator.prepare()"
        elif not self._has_synced:
            cause, fix = "every pass ran under no_sync()", "leave it for each step's last pass"
        else:
            cause = "DDP has not averaged their gradients, or the ranks update them differently"
            fix = (
                "add or unfreeze weights before the model is wrapped, run forward() through the "
                "wrapper, and give each rank the same rate and clipping"
            )
        problem = f"after a step the ranks hold different {listed(self._drift)}: {cause}"
        self.run.find(site, "replicas", problem, fix, f"parameter {self._drift[0]}")

    @property
    def awaits_a_call(self) -> bool:
        return bool(self._drift) and self._steps <= self._posted + 1 and "call" not in self._sites


def _is_a_shard(parameter: Tensor) -> bool:
    return any(getattr(parameter, mark, False) for mark in ("tensor_model_parallel", "ds_id"))


def _is_inside_a_wrapper(module: nn.Module) -> bool:
    owners = (owner_of(frame) for frame in frames())
    return any(isinstance(owner, nn.Module) and owner is not module for owner in owners)


def _is_data_parallel(trainer: Any) -> bool:
    """Ranks that split a model or a sequence between them rightly share their batches."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    sizes = [getattr(config, f"{kind}_size", 1) or 1 for kind in ("tp", "cp", "sp")]
    return max(*sizes, getattr(trainer, "get_tp_size", lambda: 1)()) == 1


def _sample(parameter: Tensor) -> Tensor:
    flat = parameter.detach().flatten()
    return flat[:: len(flat) // _SAMPLE + 1].cpu()


def _digest(*tensors: Tensor) -> bytes:
    parts = (
        tensor.contiguous().view(torch.uint8).numpy().tobytes()
        for tensor in tensors
        if tensor.numel()
    )
    return hashlib.sha256(b"".join(parts)).digest()
