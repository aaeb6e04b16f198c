"""Runs a trainer's methods with the repairs on. Each public method wraps one of the trainer's."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer_plugins._core.findings.finding import Kind, describe
from trainer_plugins._core.findings.ledger import Explanation, Ledger
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.findings.reporter import Reporter
from trainer_plugins._core.findings.site import Site, library_of
from trainer_plugins._core.foreign import Method, Trainer
from trainer_plugins._core.frames import is_stock
from trainer_plugins._core.options import DevicePlacementConfig
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import without_modes
from trainer_plugins._core.weak import weak

from ..repair.repairer import Repairer
from ..repair.watching.mode import active_mode, run_under, swap_mode
from ..repair.watching.watch import Watch, enclosing_policy
from .accelerator import run_collective
from .batches import Batches
from .global_patches import placing_with

REPAIRS_METRIC = "device_repairs"


class Runner:
    """Holds one trainer's repairer, reporter and batches.

    The outermost wrapped method turns the watch on, through `_running`. Methods that it calls find
    the watch on, and only pass through.
    """

    def __init__(
        self,
        trainer: Trainer,
        config: DevicePlacementConfig,
        report: Report,
        sync_with_trainer: Callable[[], None],
    ) -> None:
        self._trainer, self._report = weak(trainer), report
        self._sync_with_trainer = sync_with_trainer
        self.reporter = Reporter(report)
        self.repairer = Repairer(config, Ledger(report, self.reporter.announce))
        self._adopt_policy()
        self.batches = Batches(trainer, self.repairer)
        self._watch: Watch | None = None
        self._is_running = self._has_stepped = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watch": None, "_is_running": False}

    @staticmethod
    def _is_needed(device: torch.device) -> bool:
        return device.type != "cpu"

    def _adopt_policy(self) -> None:
        self.repairer.policy = enclosing_policy()
        self.reporter.is_silent = self.repairer.policy.ledger is not None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._adopt_policy()
        args = getattr(self._trainer(), "args", None)
        accelerator = getattr(self._trainer(), "accelerator", None)
        device = getattr(accelerator or args, "device", None)
        self.repairer.device = torch.empty(0, device=device).device  # with its index
        output_dir = getattr(args, "output_dir", None) or getattr(accelerator, "project_dir", None)
        self.reporter.directory = Path(output_dir).absolute() if output_dir else None
        if self.repairer.config.keep_on_host:
            self.batches.warn_of_conflicts()
        with Patches() as patches, contextlib.ExitStack() as stack:
            patches.set(self, "_is_running", True)
            stack.enter_context(placing_with(self.batches))
            if self._is_needed(self.repairer.device):
                watch = stack.enter_context(Watch(self.repairer))
                patches.set(self, "_watch", watch)
                # GRPO and RLOO run async rewards and tools there. `check` covers every thread.
                loop = vars(self._trainer()).get("async_loop")
                if isinstance(loop, asyncio.AbstractEventLoop) and self.repairer.policy.steps_aside:
                    watch.extend_to(loop)
            elif self.repairer.policy.steps_aside:  # `run` watches the script around the trainer
                stack.callback(swap_mode, *swap_mode(None))
            self._has_stepped = False
            yield

    def _find_models(self) -> None:
        if self._watch is not None:
            attributes = vars(self._trainer())
            values = [attributes.get("model_wrapped"), *attributes.values()]  # outermost first
            if isinstance(rewards := attributes.get("reward_funcs"), list | tuple):
                values += rewards
            self._watch.step_aside_in(value for value in values if isinstance(value, nn.Module))

    def enter_without_models(self, original: Method, /, *args: object, **kwargs: object) -> object:
        """Like `enter`, for calls that are too short to be worth a look through the models."""
        if not self._is_running:
            self._sync_with_trainer()
        if self._is_running or not self.repairer.is_on:
            return original(*args, **kwargs)
        try:
            with self._running():
                return original(*args, **kwargs)
        except BaseException:
            self.reporter.summarise()
            raise

    def enter(self, original: Method, /, *args: object, **kwargs: object) -> Any:
        if self._watch is not None:
            if active_mode() is self._watch.mode:
                return original(*args, **kwargs)
            return run_under(self._watch.mode, original, *args, **kwargs)

        def find_models_and_call() -> object:
            self._find_models()
            return original(*args, **kwargs)

        return self.enter_without_models(find_models_and_call)

    def run(self, original: Method, /, *args: object, **kwargs: object) -> Any:
        result = self.enter(original, *args, **kwargs)
        self.summarise()
        return result

    def summarise(self) -> None:
        if not self._is_running:  # else it is an evaluation within training
            self.reporter.summarise()

    def collective(self, name: str, original: Method, /, *args: object, **kwargs: object) -> object:
        return self.enter_without_models(run_collective, name, original, *args, **kwargs)

    def training_step(self, original: Method, /, *args: object, **kwargs: object) -> object:
        if self._is_running and not self._has_stepped:
            self._has_stepped = True  # by now the model is built, wrapped and compiled
            self._sync_with_trainer()
            self._find_models()
        return self._return_loss_to_device(self.enter(original, *args, **kwargs), original)

    def compute_loss(self, original: Method, /, *args: object, **kwargs: object) -> Any:
        loss = self.enter(original, *args, **kwargs)
        return self._return_loss_to_device(loss, original) if torch.is_grad_enabled() else loss

    def _return_loss_to_device(self, loss: torch.Tensor, method: Method) -> Any:
        own_device = self.repairer.device
        is_watched = self.repairer.is_on and self._is_needed(own_device)
        if not is_watched or not isinstance(loss, torch.Tensor):
            return loss
        with without_modes():  # even reading an attribute goes through the mode
            if loss.device == own_device:
                return loss
        author = getattr(self._trainer(), "compute_loss_func", None) if is_stock(method) else None
        site = Site.of_definition(author if callable(author) else method)

        def explanation() -> Explanation:
            from ..repair.fixes.expression import returned_values

            suffix, fix = ".to(self.args.device)", "return it on the device of the trainer's args"
            is_a_method = site.code.co_varnames[:1] == ("self",) and not callable(author)
            values = returned_values(site) if is_a_method and not library_of(site.file) else []
            return Explanation(
                "the returned loss is not on the trainer's device",
                [describe("loss", loss, own_device)],
                f"return {values[0].atom()}{suffix}" if values else fix,
                [value.followed_by(suffix) for value in values],
            )

        self.repairer.record(Kind.LOSS, "return", site, explanation, error_type=ValueError)
        return loss.to(own_device)

    def get_loader(
        self, patches: Patches, original: Method, /, *args: object, **kwargs: object
    ) -> object:
        loader = self.enter(original, *args, **kwargs)  # older DPO precomputes in there
        if not self._is_running and self.repairer.is_on:
            self.batches.keep_in(loader, patches)
        return loader

    def log(self, original: Method, logs: object, *args: object, **kwargs: object) -> object:
        # Added here, since what on_log adds reaches neither the history nor earlier callbacks.
        if not self._report.repairs or not isinstance(logs, dict):
            return original(logs, *args, **kwargs)
        # In a copy: evaluate() returns `logs`, and a hyperparameter search sums its values.
        ours = {**logs, REPAIRS_METRIC: self._report.repairs}
        result = original(ours, *args, **kwargs)
        logs.clear()
        logs.update(item for item in ours.items() if item[0] != REPAIRS_METRIC)
        return result

    def log_stats(self, original: Method, stats: Any, *args: object, **kwargs: object) -> object:
        if self._report.repairs:
            stats = {**stats, REPAIRS_METRIC: self._report.repairs}
        return self.enter_without_models(original, stats, *args, **kwargs)
