"""Lets a wrapper name its parameters as it likes, while callers use the original's names."""

import inspect
import itertools
from typing import Any

from .instances import Around

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def taking_the_keywords_of(original: object, around: Around) -> Around:
    """`around`, which then gets by position each argument that it has a name of its own for."""
    own = [parameter.name for parameter in _positional(around)[1:]]
    theirs = _positional(original)[: len(own)] if own else []
    names = ["" if each.kind is each.POSITIONAL_ONLY else each.name for each in theirs]
    # A wrapper that needs no renaming gets no further frame, which costs time and hides its caller.
    if all(name in (ours, "self", "cls", "") for name, ours in zip(names, own, strict=False)):
        return around

    def renaming(original: object, /, *args: object, **kwargs: object) -> Any:
        for name in itertools.takewhile(kwargs.__contains__, names[len(args) :]):
            args += (kwargs.pop(name),)
        return around(original, *args, **kwargs)

    return renaming


def _positional(function: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # It is a property, or is written in C.
        return []
    return [parameter for parameter in parameters.values() if parameter.kind in _POSITIONAL]
