"""Stands in for DeepSpeed's schedules. Each checks its arguments, and is then linear."""

from typing import Any

from torch.optim import Optimizer, lr_scheduler

from .config import Config, refuse, without_auto

_WARM_UP = "warmup_num_steps warmup_type last_batch_iteration"
_RATES = "warmup_min_lr warmup_max_lr"
# What each requires, and what else it takes.
_ARGUMENTS = {
    "WarmupLR": ("", f"{_RATES} {_WARM_UP}"),
    "WarmupDecayLR": ("total_num_steps", f"{_RATES} {_WARM_UP}"),
    "WarmupCosineLR": ("total_num_steps", f"warmup_min_ratio cos_min_ratio {_WARM_UP}"),
    "OneCycle": ("cycle_min_lr cycle_max_lr", None),
    "LRRangeTest": ("", None),
}


class _Schedule:
    """Checks its options as the DeepSpeed schedule of its subclass's name does."""

    def __init__(self, optimizer: Optimizer, **options: Any) -> None:
        name = type(self).__name__
        required, others = _ARGUMENTS[name]
        taken = options if others is None else f"{required} {others}".split()
        wrong = [f"lacks {key}" for key in required.split() if key not in options]
        wrong += [f"takes no {key}" for key in options if key not in taken]
        if wrong:
            fix = "correct the scheduler's params in the DeepSpeed config"
            raise refuse(f"DeepSpeed's {name} {' and '.join(wrong)}", fix, TypeError)
        self.optimizer, self._options = optimizer, options
        self._peaks = [options.get("warmup_max_lr") or g["lr"] for g in optimizer.param_groups]
        self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        step = self._step + 1 if last_batch_iteration is None else last_batch_iteration
        self._step: int = step
        warm_up = max(self._options.get("warmup_num_steps", 1), 1)
        total = self._options.get("total_num_steps")
        decay = max(total - step, 0) / max(total - warm_up, 1) if total else 1
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * min((step + 1) / warm_up, decay, 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self._step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


SCHEDULES = {name: type(name, (_Schedule,), {}) for name in _ARGUMENTS}


def from_config(section: Config, optimizer: Optimizer) -> object:
    kind = SCHEDULES.get(section["type"]) or getattr(lr_scheduler, section["type"], None)
    if kind is None:
        fix = f"take one of {', '.join(SCHEDULES)}, or of torch.optim.lr_scheduler"
        raise refuse(f"DeepSpeed has no scheduler {section['type']}", fix)
    return kind(optimizer, **without_auto(section.get("params", {}), "scheduler.params."))
