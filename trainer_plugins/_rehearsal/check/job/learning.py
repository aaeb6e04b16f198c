"""Puts the tests of whether a run learns on every training run of this process."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from trainer_plugins._core import peers
from trainer_plugins._core.findings.finding import NOT_FINITE, UNTRACED, Finding, Kind
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.foreign import Method, Trainer
from trainer_plugins._core.notes import note
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import plays_all_ranks
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, StandIn, stand_ins_for
from trainer_plugins._sanity.rules.files import Files
from trainer_plugins._sanity.rules.labels import LARGE_SHARE
from trainer_plugins._sanity.rules.replicas import Replicas
from trainer_plugins._sanity.rules.rule import Context
from trainer_plugins._sanity.rules.schedule import Schedule, watch_scheduler
from trainer_plugins._sanity.rules.tracer import Tracer
from trainer_plugins._sanity.rules.values import inspecting, own_part
from trainer_plugins._sanity.rules.weights import LOADED_AT
from trainer_plugins.simulator import _interface as simulator

from ...folder import RunFolder
from ..messages import Part, Settings
from .coverage import CoverageLog, has_capped, real_value
from .fault_log import FaultLog
from .later.steering import Steering
from .monitors import Monitors
from .rows.blame import blame_a_value
from .rows.origins import dropped_from
from .rows.passes import Pass
from .rows.reader import Rows
from .rows.rereading import Rereading

_AVERAGERS = "torch.distributed.algorithms.model_averaging.averagers"


class Learning(Context):
    """Runs the rules of learning under `check`, and tells them what a rehearsal has changed."""

    may_call_the_job = True

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        rows: Rows,
        coverage: CoverageLog,
        log: FaultLog,
        steering: Steering,
        settles_later: Callable[[Finding], Callable[[], None] | None],
    ) -> None:
        self._settings, self._rows, self._coverage, self._log = settings, rows, coverage, log
        self._steering, self._settles_later = steering, settles_later
        self._folder = folder
        self._calls, self._tracer = _Calls(), Tracer() if settings.traces_nans else None
        self._monitors = Monitors(self, self._tracer)
        self._own = self._monitors.lasting
        self._withdrawals: dict[str, Callable[[], None]] = {}  # of findings posted as errors
        self._adapter_folders: set[Path] = set()
        self._planned, self.has_failed = 0, False
        self.own_loops_steps: Callable[[], int] = int

    def has_values(self) -> bool:
        return not simulator.has_blanks()

    def has_real_values(self) -> bool:
        is_changed = self._coverage.now.shrunk or has_capped() or simulator.has_made_up_text()
        return self.has_values() and not (is_changed or self._settings.card)

    def has_real_attention(self) -> bool:
        return not simulator.has_replaced_attention()

    def planned_steps(self) -> int:
        return self._planned if self._monitors.of_the_trainer else self.own_loops_steps()

    def has_jumped(self) -> bool:
        return any(loop.ahead for loop in self._steering.thread.nest)

    def may_end_sooner(self) -> bool:
        return self._steering.may_have_passed_an_end

    def accumulation_steps(self, trainer: Trainer) -> int:
        return real_value(trainer.args, "gradient_accumulation_steps")

    def random_numbers(self) -> int:
        return self._calls.random_numbers

    def gradient_reads(self) -> int:
        return self._calls.gradient_reads

    def read_again(self, loader: object) -> Rereading:
        return Rereading(loader)

    def post(self, key: str, own: peers.Shared) -> list[peers.Shared] | None:
        """Goes through the folder, since the job may have destroyed its process group by now."""
        if (place := self._coverage.place_in_the_group) is None or plays_all_ranks():
            return [own]
        self._folder.post(Part(key, own), (key, place.rank))
        parts = [self._folder.get(Part, (key, rank)) for rank in range(place.ranks)]
        return [part.value for part in parts if part] if all(parts) else None

    def report(self, finding: Finding) -> None:
        if finding.operation in (NOT_FINITE, UNTRACED):
            blame_a_value(self._rows, finding)
            if withdrawal := self._settles_later(finding):
                self._withdrawals[finding.operation] = withdrawal
                return
        self._log.store(finding)

    def withdraw(self, finding: Finding) -> None:
        self._withdrawals.pop(finding.operation, lambda: self._log.withdraw(finding))()

    def note(self, message: str) -> None:
        note(message)

    def stand_ins(self) -> list[StandIn]:
        table: dict[str, Method] = {
            "torch.nn.modules.module:Module.load_state_dict": self._load_state_dict,
            "torch.nn.modules.module:Module.to_empty": _to_zeros,
            FROM_PRETRAINED: self._from_pretrained,
            "transformers.trainer:Trainer.get_train_dataloader": _refuse_an_emptied_set,
            "torch:save": functools.partial(self._save, "f"),
            "safetensors.torch:save_file": functools.partial(self._save, "filename"),
            "peft.peft_model:PeftModel.save_pretrained": self._save_an_adapter,
            "peft.peft_model:PeftModel.from_pretrained": _load_an_adapter,
            "torch.optim.lr_scheduler:LRScheduler.__init__": self._construct_a_scheduler,
            "torch.optim.lr_scheduler:LRScheduler.__setattr__": self._set_on_a_scheduler,
            "torch.nn.parallel.distributed:DistributedDataParallel.__init__": self._construct_ddp,
            f"{_AVERAGERS}:ModelAverager.__init__": self._construct_an_averager,
        }
        return stand_ins_for(table)

    def install(self, patches: Patches) -> None:
        patches.enter(register_module_forward_hook(self._after_call, with_kwargs=True))
        self._rows.on_batch.insert(0, self._on_batch)  # before a shrunk run cuts it
        self._monitors.install(patches)
        self._steering.after_training.append(self._monitors.end_loop)
        patches.enter(self._calls)
        if self._tracer is not None:
            patches.enter(self._tracer)

    def _on_batch(self, current: Pass, batch: object) -> None:
        self._monitors.on_batch(batch, current.loader)

    def _after_call(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if self.has_jumped():
            self._monitors.close_windows()  # The tests compare each step with the one before.
        self._monitors.after_call(module, args, kwargs)

    def begin_training(self, trainer: Trainer, planned: int) -> None:
        if not hasattr(trainer, "training_step"):  # PPO's loop is taken as any other
            return
        self._planned = planned
        self._monitors.begin_training(trainer)
        dataset = trainer.train_dataset
        if (dropped := dropped_from(dataset)) and dropped >= LARGE_SHARE * (dropped + len(dataset)):
            note(f"the trainer has dropped {dropped:,} rows, and trains on {len(dataset):,}")

    def end_step(self) -> None:
        if monitor := self._monitors.of_the_trainer:
            monitor.end_step()

    def end_training(self) -> None:
        self._monitors.end_training()

    def finish(self) -> None:
        self._monitors.finish()
        self._own[Files].judge_loads()
        if not self.has_failed:  # else the script's last lines have not run
            # NumPy or pickle may have written the other weights beside an adapter.
            for path in (path for folder in self._adapter_folders for path in folder.glob("*")):
                self._own[Files].on_file(path)
            self._own[Files].judge_saves()
            if not self._steering.may_hide_code:
                self._own[Schedule].judge_at_the_end()

    def _load_state_dict(
        self, original: Method, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        result = original(model, *args, **kwargs)
        if hasattr(result, "missing_keys"):
            self._own[Files].on_load(model, result.unexpected_keys, result.missing_keys)
        return result

    def _from_pretrained(self, original: Method, *args: object, **kwargs: object) -> object:
        model, info = original(*args, **kwargs | {"output_loading_info": True})
        if isinstance(info, Mapping):
            keys = info.get("unexpected_keys", ()), info.get("missing_keys", ())
            self._own[Files].on_load(model, *keys)
        return (model, info) if kwargs.get("output_loading_info") else model

    def _save(self, name: str, original: Method, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        target = args[1] if len(args) > 1 else kwargs.get(name)
        if isinstance(target, str | os.PathLike):
            self._own[Files].on_file(Path(target).absolute())
        else:
            self._own[Files].may_have_saved_all = True
        return result

    def _save_an_adapter(
        self, original: Method, model: nn.Module, *args: object, **kwargs: object
    ) -> object:
        result = original(model, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            folder: Any = args[0] if args else kwargs["save_directory"]
            self._adapter_folders.add(Path(folder).absolute())
            self._own[Files].on_adapter_saved(model, Site.of_caller())
        return result

    def _construct_a_scheduler(
        self, original: Method, scheduler: object, *args: object, **kwargs: object
    ) -> None:
        original(scheduler, *args, **kwargs)
        self._own[Schedule].known.append(watch_scheduler(scheduler, Site.of_caller()))

    def _set_on_a_scheduler(
        self, original: Method, scheduler: object, name: str, value: object
    ) -> None:
        """Some schedulers have a `step()` of their own, but all of torch's count in this place."""
        original(scheduler, name, value)
        if name == "last_epoch":
            for monitor in filter(None, (self._own, self._monitors.of_the_trainer)):
                monitor[Schedule].on_count(scheduler)

    def _construct_ddp(
        self, original: Method, ddp: DistributedDataParallel, *args: object, **kwargs: object
    ) -> None:
        original(ddp, *args, **kwargs)
        self._own[Replicas].meet(ddp)

    def _construct_an_averager(self, original: Method, *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        self.has_an_averager = True


class _Calls(TorchFunctionMode):
    """Counts the numbers that `torch.rand` and its kin give, and the reads of `.grad`."""

    random_numbers = gradient_reads = 0

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "").startswith("rand") and isinstance(result, Tensor):
            self.random_numbers += result.numel()
        self.gradient_reads += getattr(func, "__self__", None) is Tensor.grad
        return result


def _refuse_an_emptied_set(original: Method, trainer: Trainer) -> object:
    """The sampler would raise too, without naming the cause."""
    if (dropped := dropped_from(trainer.train_dataset)) and not len(trainer.train_dataset):
        limit = f"max_length={getattr(trainer.args, 'max_length', None)}"
        raise simulator.refusal(
            f"the trainer has dropped all {dropped:,} rows: none has its answer within {limit}",
            "labels",
            kind=Kind.LEARNING,
            fix="raise max_length, or shorten the prompts",
            error_type=ValueError,
        )
    return original(trainer)


def _load_an_adapter(original: Method, *args: object, **kwargs: object) -> object:
    model = original(*args, **kwargs)
    LOADED_AT[model] = Site.of_caller()
    return model


def _to_zeros(original: Method, *args: object, **kwargs: object) -> nn.Module:
    """What a script leaves unfilled would hold this machine's garbage, which proves nothing."""
    module = original(*args, **kwargs)
    with inspecting():
        is_deep = bool(kwargs.get("recurse", True))
        for tensor in (*module.parameters(is_deep), *module.buffers(is_deep)):
            own_part(tensor).zero_()
    return module
