"""Puts the wrappers on one trainer, and takes them off when the last holder lets go."""

import functools
import inspect
import warnings
import weakref

from torch import nn

from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.foreign import CallbackHandler, Function, Method, Trainer
from trainer_plugins._core.frames import is_stock
from trainer_plugins._core.options import DevicePlacementConfig
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.upstream import PRECOMPUTE_LOGPS, PREPARE_INPUT, PREPARE_INPUTS
from trainer_plugins._core.weak import weak

from ..repair.watching.mode import run_under
from .global_patches import missing_hook_points
from .reduction import LossReduction
from .runner import REPAIRS_METRIC, Runner

_ATTRIBUTE = "_device_placement"
# Methods that a summary follows.
_RUNS = ("train", "evaluate", "predict")
# Other methods that run tensor code, and that a constructor or a script calls directly.
_ENTRIES = (
    *("prediction_step", "evaluation_loop", "prediction_loop", "generate_completions"),
    *(PRECOMPUTE_LOGPS, "compute_ref_log_probs", "compute_reference_log_probs"),
    *("step", "batched_forward_pass"),
)
_LOADER_GETTERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")
# What every transformers Trainer is expected to have, and what is lost without it.
_EXPECTED = {
    **{name: f"{name}()" for name in _RUNS},
    "training_step": "the device of the returned loss",
    PREPARE_INPUTS: "keep_on_host, and tensors inside dataclasses",
    PREPARE_INPUT: "namedtuples and defaultdicts in a batch",
    "log": f"the {REPAIRS_METRIC} metric",
}


def plug(
    trainer: Trainer, holder: object, config: DevicePlacementConfig | None, report: Report
) -> "Plugin":
    """The trainer's one plugin. A holder is a callback, or what `attach` returns.

    `config` is None for a holder that was given no options.
    """
    plugin: Plugin | None = vars(trainer).get(_ATTRIBUTE)
    plugin = plugin or Plugin(trainer, config or DevicePlacementConfig(), report)
    plugin.hold(holder, config)
    return plugin


class Plugin:
    """Owns the wrappers on one trainer.

    Several holders, such as a callback and an `attach()`, may share it. The newest one that was
    given options sets them, and the wrappers go when the last one is released.
    """

    def __init__(self, trainer: Trainer, config: DevicePlacementConfig, report: Report) -> None:
        self._trainer, self.report = weak(trainer), report
        self._holders: dict[object, DevicePlacementConfig | None] = {}
        self.runner = Runner(trainer, config, report, self._sync_with_trainer)
        self._patches, self._accelerator_patches = Patches(), Patches()
        self._accelerator = self._handler = weak(None)
        try:
            self._install(config)
        except BaseException:  # half a plugin would pass for a whole one at the next attempt
            self._patches.undo()
            raise
        _warn_of_missing_hook_points(trainer)
        # For a trainer that is driven step by step, and so has no end of its own.
        weakref.finalize(self, self.runner.reporter.summarise)

    def hold(self, holder: object, config: DevicePlacementConfig | None) -> None:
        if holder in self._holders:
            return
        old = self.runner.repairer.config
        if config is not None and config != old:
            if old != DevicePlacementConfig():
                warnings.warn(
                    f"This trainer has the plugin already; {config} replaces {old}.", stacklevel=3
                )
            self._install(config)
        self._holders[holder] = config

    def release(self, holder: object) -> None:
        if holder not in self._holders:
            return
        del self._holders[holder]
        if not self._holders:
            self.runner.repairer.is_on = False
            self._patches.undo()
            self.runner.reporter.summarise()
            return
        *_, config = DevicePlacementConfig(), *filter(None, self._holders.values())
        if config != self.runner.repairer.config:
            self._install(config)

    def follow_handler(self, handler: CallbackHandler) -> None:
        if handler is not None and handler is not self._handler():
            self._handler = weak(handler)
            self._patches.wrap(handler, "on_init_end", self.runner.enter_without_models)
            for name in ("remove_callback", "pop_callback"):  # there is no event for it
                self._patches.wrap(handler, name, self._remove_callback)

    def _install(self, config: DevicePlacementConfig) -> None:
        trainer, patches, runner = self._trainer(), self._patches, self.runner
        # First, since it may refuse this trainer, and then nothing must have changed.
        reduction = LossReduction(trainer, config.loss_reduction) if config.loss_reduction else None
        patches.undo()
        runner.repairer.config = config
        if reduction:
            reduction.install(patches)
        patches.set(trainer, _ATTRIBUTE, self)
        wrappers: dict[str, Method] = {
            **dict.fromkeys(_RUNS, runner.run),
            **dict.fromkeys(_ENTRIES, runner.enter),
            **dict.fromkeys(_LOADER_GETTERS, functools.partial(runner.get_loader, patches)),
            "training_step": runner.training_step,
            "compute_loss": runner.compute_loss,
            PREPARE_INPUTS: functools.partial(runner.enter, runner.batches.prepare_inputs),
            PREPARE_INPUT: runner.batches.prepare_input,
            "log": runner.log,
            # The PPOTrainer of TRL 0.11 and older:
            "log_stats": runner.log_stats,
            "generate": functools.partial(runner.enter, runner.batches.generate),
        }
        if is_stock(getattr(trainer, "floating_point_ops", None)):  # it visits every parameter
            wrappers["floating_point_ops"] = functools.partial(run_under, None)
        for name, around in wrappers.items():
            if _has_method(trainer, name):
                patches.wrap(trainer, name, around)
        runner.batches.keep_in(vars(trainer).get("dataloader"), patches)

        patches.on_undo(self._accelerator_patches.undo)
        handler = self._handler() or getattr(trainer, "callback_handler", None)
        self._accelerator = self._handler = weak(None)
        self._follow_accelerator()
        self.follow_handler(handler)

    def _follow_accelerator(self) -> None:
        accelerator = getattr(self._trainer(), "accelerator", None)
        if accelerator is self._accelerator():
            return
        self._accelerator, patches = weak(accelerator), self._accelerator_patches
        patches.undo()
        wrappers: dict[str, Method] = {
            # In its debug mode accelerate raises for a host tensor before our mode sees a call.
            "gather": functools.partial(self.runner.collective, "gather"),
            "reduce": functools.partial(self.runner.collective, "reduce"),
            "pad_across_processes": self.runner.enter_without_models,
            "clip_grad_norm_": functools.partial(run_under, None),
        }
        for name, around in wrappers.items():
            if hasattr(accelerator, name):
                patches.wrap(accelerator, name, around)

    def _remove_callback(self, original: Function, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        self._sync_with_trainer()
        return result

    def _sync_with_trainer(self) -> None:
        """Notice a removed callback, and the new accelerator of each hyperparameter trial."""
        self._follow_accelerator()
        handler = self._handler()
        for holder in list(self._holders):
            is_callback = hasattr(holder, "on_train_begin")
            if is_callback and handler and id(holder) not in map(id, handler.callbacks):
                self.release(holder)


def _has_method(trainer: Trainer, name: str) -> bool:
    """A subclass may use such a name as `step` for anything."""
    if inspect.isdatadescriptor(inspect.getattr_static(trainer, name, None)):
        return False
    method = getattr(trainer, name, None)
    return callable(method) and not isinstance(method, nn.Module)


def _warn_of_missing_hook_points(trainer: Trainer) -> None:
    missing = missing_hook_points()
    if any(base.__module__ == "transformers.trainer" for base in type(trainer).__mro__):
        missing |= {f"Trainer.{n}": _EXPECTED[n] for n in _EXPECTED if not hasattr(trainer, n)}
    elif not any(hasattr(trainer, name) for name in (*_RUNS, *_ENTRIES)):
        missing["train(), evaluate(), predict() or step()"] = "everything but collectives"
    if missing:
        losses = "; ".join(f"{loss} (no {name})" for name, loss in missing.items())
        warnings.warn(
            f"trainer-plugins does not know this version. Unprotected: {losses}.", stacklevel=2
        )
