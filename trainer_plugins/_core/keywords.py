"""Lets a wrapper name its parameters as it likes, while callers use the original's names."""

import inspect
import itertools
from typing import Any

from .instances import Around

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def taking_the_keywords_of(original: object, around: Around) -> Around:
    """`around`, which then gets by position each argument that it has a name of its own for."""
    own = _positional_names(around)[1:]
    names = _positional_names(original)[: len(own)] if own else []
    # A wrapper that needs no renaming gets no further frame, which costs time and hides its caller.
    if all(name in (ours, "self", "cls") for name, ours in zip(names, own, strict=False)):
        return around

    def renaming(original: object, /, *args: object, **kwargs: object) -> Any:
        for name in itertools.takewhile(kwargs.__contains__, names[len(args) :]):
            args += (kwargs.pop(name),)
        return around(original, *args, **kwargs)

    return renaming


def _positional_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # It is a property, or is written in C.
        return []
    return [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
