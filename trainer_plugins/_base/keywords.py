"""Lets a wrapper name its parameters as it likes, while callers use the original's names."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Binder:
    """Calls `around(original, ...)`, with the arguments that `around` names passed by position."""

    def __init__(self, around: Callable[..., Any]) -> None:
        self.around = around
        self._names: list[str] | None = None  # the original's, for the parameters of `around`

    def __call__(self, original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if kwargs:
            if self._names is None:
                named = _positional_names(self.around)[1:]
                self._names = _positional_names(original)[: len(named)]
            for name in itertools.takewhile(kwargs.__contains__, self._names[len(args) :]):
                args += (kwargs.pop(name),)
        return self.around(original, *args, **kwargs)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # It is written in C, and has no signature.
        return []
    return [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
