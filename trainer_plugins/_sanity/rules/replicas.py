"""Finds data-parallel ranks whose weights drift apart, and never come together again."""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainer_plugins._core import peers
from trainer_plugins._core.findings.finding import listed
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import frames, owner_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import communication_hooks_of, parameters_of

from .rule import Rule, Run, is_compiled
from .values import fingerprints

_SHARDING_SAMPLERS = ("DistributedSampler", "BatchSamplerShard")
_START, _END = -1, 2**62  # as moments, beside the counts of steps
_SMALL = 2**12  # elements of a weight that keeps its values when a shrunk run drops the others'


class _History(NamedTuple):
    """One rank's weights: a fingerprint of all at each moment, and of each at the end.

    `small` has the small weights alone, and goes on after the others have lost their values.
    The keys of all three begin with whether DDP holds the weights.
    """

    group: tuple[int, ...]  # the ranks that should hold the same
    moments: dict[bool, dict[int, int]]
    small: dict[bool, dict[int, int]]
    last: dict[tuple[bool, str], int]


class Replicas(Rule):
    """Each rank keeps a history, and the last rank to finish compares them all.

    Local SGD and its kin let replicas differ for some steps. So weights count as drifting only if
    they are apart at the end, and nothing but DDP has ever brought them together.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wrapper: Any = lambda: None  # DDP's
        self._weights: dict[tuple[bool, str], Tensor] = {}  # by whether DDP holds them, and name
        self._group: tuple[int, ...] = ()
        self._moments: dict[bool, dict[int, int]] = {True: {}, False: {}}
        self._small: dict[bool, dict[int, int]] = {True: {}, False: {}}
        self._last: dict[tuple[bool, str], int] = {}
        self._met: set[int] = set()  # the ids of the weights that have been seen to train
        self._reads_a_shard = self._is_sharded = self._has_synced = self._has_own_hook = False
        self._update_site: Site | None = None
        self._bypass: Site | None = None  # the line that calls the model inside the wrapper

    def begin(self) -> None:
        for module in self.run.trainer.model_wrapped.modules():
            self.meet(module)

    def meet(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            self._wrapper = weakref.ref(module)
        self._is_sharded |= is_sharded(module) or type(module).__name__ == "DeepSpeedEngine"

    def on_batch(self, batch: object, loader: Any) -> None:
        samplers = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
        self._reads_a_shard |= any(type(s).__name__ in _SHARDING_SAMPLERS for s in samplers)

    def watch_passes(self, patches: Patches) -> None:
        """A hook names a line that leaves DDP's wrapper out. It stays for one step alone."""
        wrapper, trainer = self._wrapper(), self.run.trainer
        if wrapper is not None and trainer and self.run.steps == 1 and not is_compiled(trainer):
            notice = self.run.guarded(self._notice_a_call)
            patches.enter(wrapper.module.register_forward_pre_hook(notice))

    def after_call(self, module: nn.Module, args: tuple[object, ...], kwargs: Any) -> None:
        if peers.has_peers():
            self.meet(module)
            self._notice_a_call(module, args)

    def _notice_a_call(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        wrapper = self._wrapper()
        is_its_model = wrapper is not None and module is wrapper.module and torch.is_grad_enabled()
        if is_its_model and not any(owner_of(frame) is wrapper for frame in frames()):
            self._bypass = self._bypass or Site.of_caller()

    def before_update(self, optimizer: Optimizer) -> None:
        self._update_site = self._update_site or Site.of_caller()
        if not self._has_replicas():
            return
        new = [p for p in parameters_of(optimizer) if p.requires_grad and id(p) not in self._met]
        if new:
            self._met.update(map(id, new))
            self._follow(new)
            if not self.run.steps:
                self._look(_START)

    def _has_replicas(self) -> bool:
        is_unwrapped = self._reads_a_shard and self.run.trainer is None
        is_parallel = peers.has_peers() and (self._wrapper() is not None or is_unwrapped)
        return is_parallel and not self._is_sharded and self.run.context.has_values()

    def _follow(self, parameters: list[Tensor]) -> None:
        inside, ignored, group = set[int](), (), dist.group.WORLD
        if (wrapper := self._wrapper()) is not None:
            inside, ignored = set(map(id, wrapper.parameters())), wrapper.parameters_to_ignore
            group, self._has_own_hook = wrapper.process_group, bool(communication_hooks_of(wrapper))
        self._group = tuple(dist.get_process_group_ranks(group))
        whole = [p for p in parameters if not _is_a_shard(p)]
        for name, weight in zip(self.run.names_of(whole), whole, strict=True):
            # Outside DDP, only the start shows whether a weight is meant as a replica.
            if name not in ignored and (id(weight) in inside or not self.run.steps):
                self._weights[id(weight) in inside, name] = weight

    def before_backward(self, roots: list[Tensor]) -> None:
        """An optimizer may send its weights after the step, so they are looked at only now."""
        if (wrapper := self._wrapper()) is not None:
            self._has_synced |= wrapper.require_backward_grad_sync
        if self.run.steps and self._weights and self.run.steps not in self._small[True]:
            self._look(self.run.steps)

    def _look(self, moment: int) -> None:
        has_values = self.run.context.has_values()
        small = {key: weight for key, weight in self._weights.items() if weight.numel() <= _SMALL}
        weights = self._weights if has_values else small
        by_id = fingerprints(weights.values())
        numbers = {key: by_id.get(id(weight), 0) for key, weight in weights.items()}
        for is_inside in (True, False):
            keys = [key for key in numbers if key[0] is is_inside]
            self._small[is_inside][moment] = hash(tuple(numbers[k] for k in keys if k in small))
            if has_values:
                self._moments[is_inside][moment] = hash(tuple(numbers[key] for key in keys))
        if has_values:
            self._last = numbers

    def finish(self) -> None:
        # The best checkpoint would make the replicas equal, and so hide their drift.
        is_reloaded = self.run.trainer is not None and self.run.trainer.args.load_best_model_at_end
        if not is_reloaded:
            self._look(_END)
        own = _History(self._group, self._moments, self._small, self._last)
        groups = defaultdict(list)
        for history in self.run.post("replicas", own) or ():
            groups[history.group].append(history)
        for histories in groups.values():
            for is_inside in (True, False):
                if names := self._drifting(histories, is_inside):
                    return self._report(names, is_inside)

    def _drifting(self, histories: list[_History], is_inside: bool) -> list[str]:
        moments = [history.moments[is_inside] for history in histories]
        apart = _apart_by_moment(moments)
        common = list(apart)
        if _meet_again([history.small[is_inside] for history in histories], seen=common):
            return []
        start, was_apart = moments[0].get(_START), False
        is_averaged = is_inside and self._has_synced
        for moment, is_apart in apart.items():
            if is_apart and moment == _START and not is_inside:
                return []  # Outside DDP, only weights that began equal are meant as replicas.
            has_moved = moments[0][moment] != start
            if not is_apart and (was_apart or (has_moved and not is_averaged)):
                return []
            if moment == _END and not was_apart and common[-2:-1] != [_START]:
                return []  # One rank may load other weights to save them, such as an average.
            was_apart = is_apart
        # A rank that has lost its values stops looking, so its last weights are older ones.
        keys = (key for key in histories[0].last if key[0] is is_inside and was_apart)
        return [key[1] for key in keys if len({h.last.get(key) for h in histories}) > 1]

    def _report(self, names: list[str], is_inside: bool) -> None:
        if self.run.context.has_an_averager:
            return self.run.context.note("the replicas differ, but no step led to their averager")
        is_asked_for = False
        if not is_inside:
            cause = "they are outside any DistributedDataParallel, so no gradient is averaged"
            fix = "make them a part of the model, and wrap that with DDP or accelerator.prepare()"
        elif self._bypass:
            cause = "this line calls the model inside DDP's wrapper, so no gradient is averaged"
            fix = "call the wrapped model: the one that Trainer passes, or that prepare() returns"
        elif not self._has_synced:
            cause, fix = "every pass ran under no_sync()", "leave it for each step's last pass"
            is_asked_for = True
        else:
            cause = "DDP has not averaged their gradients, or the ranks update them differently"
            fix = (
                "add or unfreeze weights before the model is wrapped, run forward() through the "
                "wrapper, and give each rank the same rate and clipping"
            )
            is_asked_for = self._has_own_hook
        site = (is_inside and self._bypass) or self._update_site or Site.of_caller()
        problem = f"after a step the ranks hold different {listed(names)}: {cause}"
        self.run.find(site, "replicas", problem, fix, f"parameter {names[0]}")
        # A job that turns DDP's averaging off may average by itself, after our window.
        if is_inside and not is_asked_for:
            self.run.confirm("replicas", "the replicas' weights differ")


def _apart_by_moment(moments: list[dict[int, int]]) -> dict[int, bool]:
    """Whether the ranks' fingerprints differ, in order, at each moment that all have recorded."""
    common = sorted(set.intersection(*map(set, moments)))
    return {moment: len({theirs[moment] for theirs in moments}) > 1 for moment in common}


def _meet_again(moments: list[dict[int, int]], seen: list[int]) -> bool:
    """Whether weights that were apart are equal at a moment when the others could not be seen."""
    was_apart = False
    for moment, is_apart in _apart_by_moment(moments).items():
        if was_apart and not is_apart and moment not in seen:
            return True
        was_apart = is_apart
    return False


def is_sharded(module: nn.Module) -> bool:
    classes = type(module).__mro__
    return any(cls.__name__ in ("FSDPModule", "FullyShardedDataParallel") for cls in classes)


def _is_a_shard(parameter: Tensor) -> bool:
    marks = ("tensor_model_parallel", "ds_id")
    return hasattr(parameter, "device_mesh") or any(getattr(parameter, m, False) for m in marks)
