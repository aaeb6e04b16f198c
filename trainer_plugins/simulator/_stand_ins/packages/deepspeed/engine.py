"""Stands in for `deepspeed.initialize` and the engine that it returns."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames, owner_of
from trainer_plugins._core.ranks import local_rank, plays_all_ranks
from trainer_plugins._core.torch_compat import map_tensors
from trainer_plugins.simulator._state import machine

from .. import NotStoodIn, announce
from . import config as configs
from . import optimizers, schedules, zero
from .config import Config, refuse
from .memory import ZeroMemory

_STATES = "mp_rank_00_model_states.pt"


class DeepSpeedEngine(nn.Module):
    """Stands in for DeepSpeed's engine. Every rank holds the whole model.

    It casts the weights, accumulates and averages gradients, and meets the other ranks wherever
    ZeRO would. At full size, `ZeroMemory` counts the shards that the real engine would hold.
    """

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__()
        self.module, self.config = model, config
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        self.local_rank, self.global_rank = local_rank() or 0, dist.get_rank()
        self.world_size, self.device = dist.get_world_size(), torch.device("cuda", self.local_rank)
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._sizes, self._zero = configs.batch_sizes(config), configs.zero_options(config)
        self._passes = _a_trainers_passes() or self._sizes[2]
        self._is_boundary: bool | None = None
        self._dtype = configs.weights_dtype(config)
        self._place(model)

    def _place(self, model: nn.Module) -> None:
        zero.cast_weights(model, self._dtype)
        self._memory = machine.full_size and ZeroMemory(machine.full_size, self._zero, model)
        torch.cuda.set_device(self.local_rank)
        nn.Module.to(model, self.device)
        if self._has_peers():
            for parameter in model.parameters():
                dist.broadcast(parameter.data, 0)
        if self._zero["stage"] == 3:
            self.optimizer = zero.Gathering(model, self._zero)

    def _has_peers(self) -> bool:
        return self.world_size > 1 and not plays_all_ranks()

    def _train_with(self, optimizer: torch.optim.Optimizer) -> None:
        clip = configs.without_auto({"gradient_clipping": self.gradient_clipping()})
        gathering, self.basic_optimizer = self.optimizer, optimizer
        self.optimizer = optimizers.ZeroOptimizer(optimizer, *clip.values())
        if gathering:
            self.optimizer.parameter_offload = gathering
        if self._memory:
            self._memory.train(self.module, accumulates=self._passes > 1)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        raise NotStoodIn(f"the stand-in for deepspeed has no {name}")

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.fp16_enabled() and self.config["fp16"].get("auto_cast"):
            args = map_tensors(lambda t: t.half() if t.is_floating_point() else t, args)
        autocast = self.config.get("torch_autocast", {})
        dtype = getattr(torch, autocast.get("dtype", "float16").removeprefix("torch."))
        with torch.autocast("cuda", dtype, enabled=autocast.get("enabled", False)):
            return self.module(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        if not isinstance(self.optimizer, optimizers.ZeroOptimizer):
            fix = "give it an optimizer, in the config or in the code"
            raise refuse("DeepSpeed's engine has no optimizer, and so no backward()", fix)
        loss = loss / self._passes if scale_wrt_gas else loss
        loss.backward(retain_graph=retain_graph)
        if self._zero["stage"] >= 2:  # which reduces the gradients of each pass
            zero.meet_the_other_ranks()
        return loss

    def step(self, lr_kwargs: dict[str, object] | None = None) -> None:
        if self.is_gradient_accumulation_boundary():
            if self._has_peers():
                _average_gradients(self.optimizer.weights)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
            self.skipped_steps += self.optimizer.overflow
            if self.lr_scheduler is not None and not self.optimizer.overflow:
                self.lr_scheduler.step(**lr_kwargs or {})
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        is_due = (self.micro_steps + 1) % self._passes == 0
        return is_due if self._is_boundary is None else self._is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._is_boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        if self._zero["stage"] >= 2:
            fix = "leave it out: the engine accumulates by itself"
            raise refuse(f"ZeRO stage {self._zero['stage']} has no no_sync()", fix)
        yield

    def save_checkpoint(
        self,
        save_dir: str,
        tag: object = None,
        client_state: Config | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """One file, where DeepSpeed writes one for each rank beside it."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        dist.barrier()
        if self.global_rank == 0:
            parts = self.optimizer, self.lr_scheduler
            states = [part.state_dict() if hasattr(part, "state_dict") else None for part in parts]
            weights = self._weights(exclude_frozen_parameters)
            ours = {"module": weights, "states": states, "global_steps": self.global_steps}
            Path(save_dir, tag).mkdir(parents=True, exist_ok=True)
            torch.save(ours | (client_state or {}), Path(save_dir, tag, _STATES))
            self._reserve_the_rest(Path(save_dir, tag, "optim_states.pt"))
            if save_latest:
                Path(save_dir, "latest").write_text(tag)
        dist.barrier()
        return True

    def _reserve_the_rest(self, path: Path) -> None:
        """An empty file as large as the float32 state that DeepSpeed saves, and we have not."""
        weights = getattr(self.optimizer, "weights", ())
        saved = (2 * (w.element_size() if machine.full_size else 4) for w in weights)
        with path.open("wb") as file:
            file.truncate(sum(w.numel() * (12 - s) for w, s in zip(weights, saved, strict=True)))

    def load_checkpoint(
        self, load_dir: str, tag: object = None, load_module_strict: bool = True, **options: bool
    ) -> tuple[str | None, Config | None]:
        if tag is None and (latest := Path(load_dir, "latest")).exists():
            tag = latest.read_text().strip()
        if not (path := Path(load_dir, str(tag), _STATES)).exists():
            return None, None
        saved = torch.load(path, map_location="cpu", weights_only=False)
        if "states" not in saved:
            raise NotStoodIn("the stand-in for deepspeed reads only the checkpoints that it wrote")
        self.module.load_state_dict(saved.pop("module"), strict=load_module_strict)
        for name, state in zip(("optimizer", "lr_scheduler"), saved.pop("states"), strict=True):
            is_wanted = options.get(f"load_{name}_states", not options.get("load_module_only"))
            if state and is_wanted and hasattr(part := getattr(self, name), "load_state_dict"):
                part.load_state_dict(state)
        self.global_steps = saved["global_steps"]
        return str(path), saved

    def _weights(self, exclude_frozen: bool) -> dict[str, Tensor]:
        named = self.module.named_parameters(remove_duplicate=False)
        frozen = {name for name, p in named if exclude_frozen and not p.requires_grad}
        return {name: t for name, t in self.module.state_dict().items() if name not in frozen}

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Tensor] | None:
        dist.barrier()
        weights = self._weights(exclude_frozen_parameters) if self.global_rank == 0 else None
        on_host = functools.cache(Tensor.cpu)  # so that tied weights stay one tensor
        owners = {t.data_ptr(): t for t in (weights or {}).values()}
        return weights and {name: on_host(owners[t.data_ptr()]) for name, t in weights.items()}

    def save_16bit_model(
        self, save_dir: str, save_filename: str = "pytorch_model.bin", **options: bool
    ) -> bool:
        if self._zero["stage"] < 3:
            weights: object = self._weights(options.get("exclude_frozen_parameters", False))
        elif self.zero_gather_16bit_weights_on_model_save():
            weights = self._zero3_consolidated_16bit_state_dict(**options)
        else:
            return False
        if self.global_rank == 0:
            os.makedirs(save_dir, exist_ok=True)
            torch.save(weights, Path(save_dir, save_filename))
        return True

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return any(v is True for k, v in self._zero.items() if k.endswith("weights_on_model_save"))

    def zero_optimization_stage(self) -> int:
        return self._zero["stage"]

    def zero_optimization(self) -> bool:
        return self._zero["stage"] > 0

    def train_batch_size(self) -> int:
        return self._sizes[0]

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._sizes[1]

    def gradient_accumulation_steps(self) -> int:
        return self._passes

    def gradient_clipping(self) -> float:
        return self.config.get("gradient_clipping", 1.0)

    def fp16_enabled(self) -> bool:
        return self._dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._dtype == torch.bfloat16

    def get_global_grad_norm(self) -> Tensor | None:
        return self.optimizer.norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def empty_partition_cache(self) -> None:
        """Lets go of gathered weights. Here every weight is whole."""

    destroy = empty_partition_cache

    def deepspeed_io(
        self, dataset: Dataset[Any], batch_size: int | None = None, **options: Any
    ) -> DataLoader[Any]:
        sampler = None if isinstance(dataset, IterableDataset) else DistributedSampler[Any](dataset)
        size = batch_size or self._sizes[1]
        return DataLoader(dataset, size, sampler=sampler, collate_fn=options.get("collate_fn"))


def _a_trainers_passes() -> int | None:
    """`check` may have capped a trainer's accumulation, and left the config as written."""
    arguments = (getattr(owner_of(frame), "__dict__", {}).get("args") for frame in frames())
    trainers = (args for args in arguments if hasattr(args, "per_device_train_batch_size"))
    return getattr(next(trainers, None), "gradient_accumulation_steps", None)


def initialize(
    args: object = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    collate_fn: Function | None = None,
    **options: Any,
) -> tuple[object, ...]:
    announce("deepspeed", "runs with nothing sharded or offloaded")
    own, flag = options.get("config") or options.get("config_params"), "deepspeed_config"
    if model is None or bool(own) == bool(getattr(args, flag, None)):
        fix = f"pass the config once: as config= or as --{flag}"
        raise refuse("deepspeed.initialize takes a model and one config", fix)
    config = configs.read(own or getattr(args, flag))
    zero.init_distributed()
    engine, is_the_scripts = DeepSpeedEngine(model, config), optimizer is not None
    parameters = model.parameters() if model_parameters is None else model_parameters
    if callable(optimizer):
        optimizer = optimizer(parameters)
    elif optimizer is None and "optimizer" in config:
        optimizer = optimizers.from_config(config["optimizer"], parameters)
    if optimizer is not None:
        optimizers.require_supported(optimizer, config, is_the_scripts=is_the_scripts)
        engine._train_with(optimizer)
        if callable(lr_scheduler):
            lr_scheduler = lr_scheduler(optimizer)
        elif lr_scheduler is None and "scheduler" in config:
            lr_scheduler = schedules.from_config(config["scheduler"], optimizer)
    engine.lr_scheduler, loader = lr_scheduler, None
    if training_data is not None:
        loader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    return engine, engine.optimizer, loader, lr_scheduler


@torch.no_grad()
def _average_gradients(weights: list[Tensor]) -> None:
    """A weight that no rank has used keeps no gradient."""
    is_used = [weight.grad is not None for weight in weights]
    users = torch.tensor(is_used, dtype=torch.int32, device=weights[0].device)
    dist.all_reduce(users)
    used = [weight for weight, count in zip(weights, users.tolist(), strict=True) if count]
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in used]
    if used:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat.div_(dist.get_world_size()))
        for weight, part in zip(used, flat.split([w.numel() for w in used]), strict=True):
            weight.grad = part.view_as(weight).to(weight.dtype)
