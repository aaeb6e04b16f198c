"""Defines the error that is raised for a mismatch which we do not repair."""

import functools
from collections.abc import Hashable
from typing import Any, cast

from ..pickles import pickled_by_public_name


@pickled_by_public_name
class DeviceMismatchError(RuntimeError):
    """A device mismatch that was not repaired. The message explains it and gives the fix.

    Where the device would raise another type, such as TypeError, the error is of that type too.
    """


def mismatch_error(message: str, also: type[Exception]) -> DeviceMismatchError:
    """Returns an error that is also an `also`, so that the script's handlers still work."""
    return _combined(cast(Hashable, also))(message)


@functools.cache
def _combined(also: Any) -> type[DeviceMismatchError]:
    if issubclass(DeviceMismatchError, also):
        return DeviceMismatchError

    def reduce(error: Exception) -> tuple[object, ...]:
        return mismatch_error, (str(error), also)

    members = {"__module__": DeviceMismatchError.__module__, "__reduce__": reduce}
    return type(DeviceMismatchError.__name__, (DeviceMismatchError, also), members)
