"""Stands in for ZeRO-3's contexts: the ranks meet wherever DeepSpeed would gather a weight."""

import contextlib
import enum
import itertools
import os
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer_plugins._core.groups import is_distributed
from trainer_plugins._core.ranks import local_rank
from trainer_plugins.simulator._state import machine

from .config import Config, read, weights_dtype

_PERSISTENT = 1e5  # elements, up to which a weight stays whole on every rank by default
_numbers = itertools.count()


class ZeroParamStatus(enum.Enum):
    AVAILABLE, NOT_AVAILABLE, INFLIGHT = 1, 2, 3


def init_distributed(*args: object, **kwargs: object) -> None:
    if not is_distributed():
        torch.cuda.set_device(local_rank() or 0)
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("nccl", **({} if "MASTER_ADDR" in os.environ else alone))  # type: ignore[arg-type]


def mark_as_sharded(module: nn.Module) -> None:
    """With the attributes by which libraries and scripts know ZeRO-3's parameters."""
    for parameter in module.parameters():
        if not hasattr(parameter, "ds_id"):
            vars(parameter).update(
                ds_id=next(_numbers),
                ds_numel=parameter.numel(),
                ds_shape=parameter.shape,
                ds_status=ZeroParamStatus.NOT_AVAILABLE,
                ds_active_sub_modules=set(),
            )


def meet_the_other_ranks(*ignored: object) -> None:
    if is_distributed():
        dist.all_reduce(torch.zeros(1, device="cuda"))


@contextlib.contextmanager
def Init(
    module: nn.Module | None = None,
    *args: object,
    config_dict_or_path: Config | str | None = None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Iterator[None]:
    """A module that is built inside it is on the GPU, and in the config's dtype."""
    built: dict[int, nn.Module] = {}

    def notice(owner: nn.Module, name: str, parameter: object) -> None:
        built[id(owner)] = owner

    if enabled:
        init_distributed()
        config = read(config_dict_or_path or {"fp16": {"enabled": True}})
        dtype = dtype or weights_dtype(config) or torch.float32
    with register_module_parameter_registration_hook(notice):
        yield
    if enabled:
        for owner in built.values():
            if not any(parameter.is_meta for parameter in owner.parameters()):
                cast_weights(owner, dtype)
                if not machine.full_size:  # there the engine moves it, and counts one rank's part
                    owner.cuda()
            mark_as_sharded(owner)


def cast_weights(module: nn.Module, dtype: torch.dtype | None) -> None:
    if dtype:
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)


@contextlib.contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: object = None,
    enabled: bool = True,
) -> Iterator[None]:
    listed = [params] if isinstance(params, Tensor) or params is None else params
    sharded = [p for p in listed if p is not None and hasattr(p, "ds_id")] if enabled else []
    absent = [p for p in sharded if vars(p)["ds_status"] is ZeroParamStatus.NOT_AVAILABLE]
    if absent:
        meet_the_other_ranks()
    _set_status(absent, ZeroParamStatus.AVAILABLE)
    try:
        yield
    finally:
        _set_status(absent, ZeroParamStatus.NOT_AVAILABLE)
    if modifier_rank is not None:
        for parameter in sharded:
            if not (parameter.is_cpu or parameter.is_meta):
                dist.broadcast(parameter.data, modifier_rank)


def _set_status(parameters: list[Tensor], status: ZeroParamStatus) -> None:
    for parameter in parameters:
        vars(parameter)["ds_status"] = status


class Gathering:
    """ZeRO-3 gathers weights in each forward pass. TRL takes these hooks off while it generates."""

    def __init__(self, module: nn.Module, options: Config) -> None:
        given = (v for k, v in options.items() if k.endswith("param_persistence_threshold"))
        kept = next((float(value) for value in given if value != "auto"), _PERSISTENT)
        self._gathers = any(parameter.numel() > kept for parameter in module.parameters())
        self.module, self.backward_hooks = module, list[object]()
        vars(module)["ds_external_parameters"] = tuple
        mark_as_sharded(module)
        self._register_deepspeed_module(module)

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        gathered = [module] if self._gathers else []
        self.forward_hooks = [m.register_forward_pre_hook(meet_the_other_ranks) for m in gathered]
