"""Defines what users hold: the callback, and `attach` for any trainer."""

import dataclasses
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from trainer_plugins._core import discovery
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.options import (
    KEY,
    ConfigFile,
    DevicePlacementConfig,
    Sanity,
    config_from_options,
)
from trainer_plugins._core.pickles import pickled_by_public_name
from trainer_plugins._sanity.callback import SanityCheckCallback, add_once

from .trainers.plugin import Plugin, plug


def _combined(
    config: DevicePlacementConfig | None, options: dict[str, Any]
) -> DevicePlacementConfig:
    if config is not None and not isinstance(config, DevicePlacementConfig):
        raise TypeError(
            f"Expected a DevicePlacementConfig, got {type(config).__name__}. Pass options by "
            "name, as in keep_on_host=['lengths'], or call .callback() on parsed arguments."
        )
    return config_from_options(dataclasses.asdict(config or DevicePlacementConfig()) | options)


@pickled_by_public_name
class DevicePlacementCallback(TrainerCallback):
    """Places batches and repairs device mismatches in the trainer that it is given to.

    Takes a `DevicePlacementConfig`, or its fields as keywords: `keep_on_host`, `strict`,
    `max_copy_mib` and `loss_reduction`.

    Attributes:
        config: The options, or None if a YAML file turned the callback off.
        report: What has been found; see `report.findings`.
    """

    def __init__(self, config: DevicePlacementConfig | None = None, **options: object) -> None:
        self.config: DevicePlacementConfig | None = _combined(config, options)
        self.report = Report()
        self._has_options = config is not None or bool(options)
        self._sanity: SanityCheckCallback | None = None  # which a YAML file has asked for
        self._join(discovery.trainer_adding_a_callback)  # if the handler was given our class

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "DevicePlacementCallback":
        """Configure from a file's `device_placement` key. False or absent makes it inert.

        The file's `sanity_check` key adds a `SanityCheckCallback` to the same trainer.
        """
        file = ConfigFile.read(path)
        if not file.has_key:
            logging.getLogger("trainer_plugins").warning(
                "%s has no %r key: the plugin is off", path, KEY
            )
        return callback_for(file.config if file.has_key else None, file.sanity, cls)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `add_callback` reads this, and nothing else tells us in time: `evaluate()` fires no event
        # before its first batch, nor `train()` before it builds the loader.
        self._join(discovery.trainer_adding_a_callback)
        return type(self)

    def _join(self, find: Callable[[], tuple[object, object] | None]) -> Plugin | None:
        config = vars(self).get("config")
        if config is None or (found := find()) is None:
            return None
        trainer, handler = found
        has_options = self._has_options or config != DevicePlacementConfig()
        plugin = plug(trainer, self, config if has_options else None, self.report)
        plugin.follow_handler(handler)
        self.report = plugin.report
        return plugin

    def on_init_end(self, *args: object, **kwargs: object) -> None:
        self._join(discovery.trainer_firing_an_event)

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        if self._sanity is not None and (found := discovery.trainer_firing_an_event()):
            add_once(found[1], self._sanity)  # the handler then tells it of this event too
        if self._join(discovery.trainer_firing_an_event) is None and self.config is not None:
            warnings.warn(
                "DevicePlacementCallback cannot find its trainer, so nothing is protected. "
                "Use trainer_plugins.attach(trainer) instead.",
                stacklevel=2,
            )

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        if plugin := self._join(discovery.trainer_firing_an_event):
            plugin.runner.summarise()


def callback_for(
    config: DevicePlacementConfig | None,
    sanity: Sanity | None,
    cls: type[DevicePlacementCallback] = DevicePlacementCallback,
) -> DevicePlacementCallback:
    callback = cls()
    callback.config, callback._sanity = config, sanity and SanityCheckCallback(sanity.strict)
    return callback


@pickled_by_public_name
class Attachment:
    """The plugin on one trainer. As a context manager, it detaches on exit."""

    def __init__(self, trainer: Trainer, config: DevicePlacementConfig | None) -> None:
        self._plugin = plug(trainer, self, config, Report())
        self.report = self._plugin.report

    def detach(self) -> None:
        """Undo every patch. The report stays readable."""
        self._plugin.release(self)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def attach(
    trainer: Trainer, config: DevicePlacementConfig | None = None, **options: object
) -> Attachment:
    """Turn the plugin on for a trainer, with or without callbacks. Takes the callback's options."""
    if not any(hasattr(getattr(trainer, name, None), "device") for name in ("accelerator", "args")):
        raise TypeError(
            f"attach() needs a trainer with `accelerator.device` or `args.device`, got "
            f"{type(trainer).__name__}. Pass the trainer itself, after it is built."
        )
    has_options = config is not None or options
    return Attachment(trainer, _combined(config, options) if has_options else None)
