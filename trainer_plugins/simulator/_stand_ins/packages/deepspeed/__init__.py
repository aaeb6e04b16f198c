"""Stands in for DeepSpeed, and shards nothing. All its names are in this one namespace."""

# ruff: noqa: F401
import argparse
import logging
import types
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed import (
    ReduceOp,
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    get_rank,
    get_world_size,
    is_initialized,
)

from trainer_plugins._core.ranks import local_rank, rank

from .engine import DeepSpeedEngine, initialize
from .optimizers import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    FusedAdam,
    FusedLamb,
)
from .schedules import SCHEDULES
from .zero import GatheredParameters, Init, ZeroParamStatus, init_distributed

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"
VALID_LR_SCHEDULES = list(SCHEDULES)
globals().update(SCHEDULES)
logger = logging.getLogger("DeepSpeed")
zero_wrapper_for_fp_tensor_constructor = None  # transformers replaces it around `Init`


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--deepspeed_config")
    return parser


def get_accelerator() -> types.SimpleNamespace:
    return types.SimpleNamespace(
        **vars(torch.cuda),
        device_name=lambda index=None: "cuda" if index is None else f"cuda:{index}",
        current_device_name=lambda: f"cuda:{torch.cuda.current_device()}",
        communication_backend_name=lambda: "nccl",
        is_fp16_supported=lambda: True,
        total_memory=lambda index=None: torch.cuda.mem_get_info(index)[1],
    )


def get_local_rank() -> int:
    return local_rank() or 0


def log_dist(message: str, ranks: Iterable[int] = (), level: int = logging.INFO) -> None:
    if {-1, rank()} & set(ranks or ()):
        logger.log(level, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    log_dist(f"{message}: {torch.cuda.memory_allocated():,} bytes", [0] if force else [])


def clone_tensors_for_torch_save(item: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu() for name, tensor in item.items()}


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return None if param.grad is None else param.grad.float()


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return param.detach().float()


def configure(mpu_: object, *args: object, **options: object) -> None:
    """Sets up `deepspeed.checkpointing`, as Lightning always does. Here nothing is partitioned."""


def set_z3_leaf_modules(model: nn.Module, leaf_module_classes: object, *rest: object) -> None:
    """Tells ZeRO-3 what to gather together. Here every weight is whole."""


register_external_parameter = set_z3_leaf_modules
