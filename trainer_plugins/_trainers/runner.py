"""Runs a trainer's methods with the repairs on. Each public method wraps one of the trainer's."""

import asyncio
import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._config import DevicePlacementConfig
from .._frames import is_stock
from .._patching import Patches
from .._repair.explain import Explanation, describe
from .._repair.mode import active_mode, run_under
from .._repair.repairer import Repairer
from .._repair.source import Site
from .._repair.watch import Watch
from .._report import Report
from .accelerator import run_collective
from .batches import Batches
from .process import placing_with
from .reporting import Reporter

REPAIRS_METRIC = "device_repairs"
Method = Callable[..., Any]


class Runner:
    def __init__(
        self,
        trainer: Any,
        config: DevicePlacementConfig,
        report: Report,
        catch_up: Callable[[], None],
    ) -> None:
        self._trainer, self._report, self._catch_up = trainer, report, catch_up
        self.reporter = Reporter(report)
        self.repairer = Repairer(config, report, self.reporter.announce)
        self.batches = Batches(trainer, self.repairer)
        self._watch: Watch | None = None
        self._is_running = self._has_stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None, "_is_running": False}

    @staticmethod
    def _is_needed(device: torch.device) -> bool:
        return device.type != "cpu"

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        args, accelerator = (getattr(self._trainer, name, None) for name in ("args", "accelerator"))
        device = getattr(accelerator or args, "device", None)
        self.repairer.home = torch.empty(0, device=device).device  # with its index
        output_dir = getattr(args, "output_dir", None) or getattr(accelerator, "project_dir", None)
        self.reporter.directory = Path(output_dir).absolute() if output_dir else None
        if self.repairer.config.keep_on_host and getattr(args, "n_gpu", 1) > 1:
            warnings.warn(
                "nn.DataParallel scatters all of a model's inputs to the GPUs, keep_on_host keys "
                "too. Launch with torchrun, or show the process one GPU.",
                stacklevel=2,
            )
        with Patches() as patches, contextlib.ExitStack() as stack:
            patches.set(self, "_is_running", True)
            stack.enter_context(placing_with(self.batches))
            if self._is_needed(self.repairer.home):
                watch = stack.enter_context(Watch(self.repairer))
                patches.set(self, "_watch", watch)
                # GRPO and RLOO run async rewards and tools there. `check` covers every thread.
                loop = vars(self._trainer).get("async_loop")
                if isinstance(loop, asyncio.AbstractEventLoop) and not Repairer.surveyor:
                    watch.extend_to(loop)
            self._has_stepped = False
            yield

    def _find_models(self) -> None:
        if self._watch is not None:
            attributes = vars(self._trainer)
            values = [attributes.get("model_wrapped"), *attributes.values()]  # outermost first
            if isinstance(rewards := attributes.get("reward_funcs"), list | tuple):
                values += rewards
            self._watch.step_aside_in(value for value in values if isinstance(value, nn.Module))

    def enter_without_models(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        """For calls that are too short to be worth a look through the models."""
        if not self._is_running:
            self._catch_up()
        if self._is_running or not self.repairer.is_on:
            return original(*args, **kwargs)
        try:
            with self._running():
                return original(*args, **kwargs)
        except BaseException:
            self.reporter.summarise()
            raise

    def enter(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._watch is not None:
            if active_mode() is self._watch.mode:
                return original(*args, **kwargs)
            return run_under(self._watch.mode, original, *args, **kwargs)

        def find_models_and_call() -> Any:
            self._find_models()
            return original(*args, **kwargs)

        return self.enter_without_models(find_models_and_call)

    def run(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = self.enter(original, *args, **kwargs)
        self.summarise()
        return result

    def summarise(self) -> None:
        if not self._is_running:  # else it is an evaluation within training
            self.reporter.summarise()

    def collective(self, name: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        return self.enter_without_models(run_collective, name, original, *args, **kwargs)

    def training_step(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running and not self._has_stepped:
            self._has_stepped = True  # by now the model is built, wrapped and compiled
            self._catch_up()
            self._find_models()
        return self._bring_loss_home(self.enter(original, *args, **kwargs), original)

    def compute_loss(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        loss = self.enter(original, *args, **kwargs)
        return self._bring_loss_home(loss, original) if torch.is_grad_enabled() else loss

    def _bring_loss_home(self, loss: Any, method: Method) -> Any:
        home = self.repairer.home
        is_watched = self.repairer.is_on and self._is_needed(home)
        if not is_watched or not isinstance(loss, torch.Tensor):
            return loss
        with torch._C.DisableTorchFunction():  # even reading an attribute goes through the mode
            if loss.device == home:
                return loss
        explanation = Explanation(
            "the returned loss is not on the trainer's device",
            [describe("loss", loss, home)],
            "return loss.to(self.args.device)",
        )
        author = getattr(self._trainer, "compute_loss_func", None) if is_stock(method) else None
        site = Site.of_definition(author if callable(author) else method)
        self.repairer.record("loss", "return", site, lambda: explanation)
        return loss.to(home)

    def get_loader(self, patches: Patches, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        loader = self.enter(original, *args, **kwargs)  # older DPO precomputes in there
        if not self._is_running and self.repairer.is_on:
            self.batches.keep_in(loader, patches)
        return loader

    def log(self, original: Method, logs: Any, *args: Any, **kwargs: Any) -> Any:
        # Added here, since what on_log adds reaches neither the history nor earlier callbacks.
        if self._report.repairs and isinstance(logs, dict):
            logs[REPAIRS_METRIC] = self._report.repairs
        return original(logs, *args, **kwargs)

    def log_stats(self, original: Method, stats: Any, *args: Any, **kwargs: Any) -> Any:
        if self._report.repairs:
            stats = {**stats, REPAIRS_METRIC: self._report.repairs}
        return self.enter_without_models(original, stats, *args, **kwargs)
