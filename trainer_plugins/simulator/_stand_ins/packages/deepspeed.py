"""`deepspeed.initialize` and its engine, on DDP with nothing sharded."""

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...._base.groups import is_distributed, world_size
from ...._base.ranks import local_rank, rank
from ..._state import machine
from ..sharding import count_as_zero, read_config, stand_in_for_zero


def init_distributed(*args: object, **kwargs: object) -> None:
    torch.cuda.set_device(local_rank() or 0)
    if not is_distributed():
        alone = (
            {}
            if "MASTER_ADDR" in os.environ
            else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        )
        dist.init_process_group("nccl", **alone)  # type: ignore[arg-type]


def add_config_arguments(parser: Any) -> Any:
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--deepspeed_config")
    return parser


def Init(*args: object, **kwargs: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


GatheredParameters = Init


def FusedAdam(params: Any, lr: float = 1e-3, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr, fused=True if machine.full_size else None)


DeepSpeedCPUAdam = FusedAdam


class DeepSpeedEngine(nn.parallel.DistributedDataParallel):
    def __init__(self, model: nn.Module, optimizer: Any, scheduler: Any, config: Any) -> None:
        super().__init__(model)
        self.optimizer, self.lr_scheduler, self._settings = optimizer, scheduler, config
        self.local_rank, self.global_rank = local_rank() or 0, rank()
        self.device = torch.device("cuda", self.local_rank)
        self.micro_steps = self.global_steps = 0

    def gradient_accumulation_steps(self) -> int:
        return int(self._settings.get("gradient_accumulation_steps", 1))

    def train_micro_batch_size_per_gpu(self) -> int:
        share = self._settings.get("train_batch_size", 1) // world_size()
        default = max(share // self.gradient_accumulation_steps(), 1)
        return int(self._settings.get("train_micro_batch_size_per_gpu", default))

    def backward(self, loss: torch.Tensor, **options: object) -> torch.Tensor:
        (loss / self.gradient_accumulation_steps()).backward()
        return loss

    def step(self) -> None:
        self.micro_steps += 1
        if self.micro_steps % self.gradient_accumulation_steps() == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.global_steps += 1
            if self.lr_scheduler is not None:
                self.lr_scheduler.step()

    def save_checkpoint(self, save_dir: str, *args: object, **kwargs: object) -> None:
        dist.barrier()  # as in DeepSpeed, every rank must call it


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    config = read_config(
        options.get("config") or options.get("config_params") or args.deepspeed_config
    )
    stand_in_for_zero(config)
    init_distributed()
    for key, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if config.get(key, {}).get("enabled"):
            model.to(dtype)
    if machine.full_size:
        count_as_zero(model, "no").train(
            model, accumulates=config.get("gradient_accumulation_steps", 1) != 1
        )
    model.cuda()
    optimizer = optimizer or FusedAdam(model_parameters or model.parameters())
    engine, loader = DeepSpeedEngine(model, optimizer, lr_scheduler, config), None
    if training_data is not None:
        size, collate = engine.train_micro_batch_size_per_gpu(), options.get("collate_fn")
        loader = torch.utils.data.DataLoader(training_data, size, collate_fn=collate)
    return engine, optimizer, loader, lr_scheduler
