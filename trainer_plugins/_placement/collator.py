"""Wraps a collator so that it places its batches, with or without the callback."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.options import as_patterns
from trainer_plugins._core.pickles import pickled_by_public_name

from .trainers.loaders import deliver


@pickled_by_public_name
class DeviceCollator:
    """Wraps a collator so that its batches arrive on the device, as `place()` would put them.

    Attribute access and `isinstance` see the wrapped collator. In a loader with workers or pinned
    memory, the move waits until the batch has passed those.

    Args:
        collator: Any callable that turns examples into a batch.
        device: Where batches go. The default is accelerate's device at the time.
        keep_on_host: Globs for the keys and field names, at any depth, that stay on the host.
    """

    __wrapped__: Callable[..., Any]
    _target_device: str | None  # as text, since a spawned worker may not know the device type
    _kept_patterns: tuple[str, ...]

    def __init__(
        self,
        collator: Function,
        device: torch.device | str | int | None = None,
        keep_on_host: Iterable[str] = (),
    ) -> None:
        if not callable(collator):
            raise TypeError(
                f"DeviceCollator wraps a collator, but got {type(collator).__name__}. "
                "Call it as DeviceCollator(trainer.data_collator)."
            )
        patterns = as_patterns(keep_on_host)
        if isinstance(collator, DeviceCollator):
            device = collator._target_device if device is None else device
            patterns, collator = collator._kept_patterns + patterns, collator.__wrapped__
        vars(self).update(
            __wrapped__=collator,
            _target_device=None if device is None else str(torch.device(device)),
            _kept_patterns=patterns,
        )

    def __call__(self, *args: object, **kwargs: object) -> object:
        batch = self.__wrapped__(*args, **kwargs)
        return deliver(batch, self._target_device, self._kept_patterns)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # SFT checks its collator with isinstance
        collator = self.__wrapped__
        return type(self) if inspect.isroutine(collator) else collator.__class__

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (type(self),), vars(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"DeviceCollator({self.__wrapped__!r})"
