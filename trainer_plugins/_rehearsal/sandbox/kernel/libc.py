"""Makes the system calls that the `os` module lacks."""

import ctypes
import os

NO_NEW_PRIVILEGES = 38  # for prctl(). A process needs it to restrict itself.
_libc = ctypes.CDLL(None, use_errno=True)


def _for_c(value: object) -> object:
    """Text is passed as bytes, and a number at the width of a register."""
    if isinstance(value, int):
        return ctypes.c_long(value)
    return os.fsencode(value) if isinstance(value, str) else value


def call(function: str, *arguments: object) -> int:
    result: int = _libc[function](*map(_for_c, arguments))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{function}: {os.strerror(code)}")
    return result
