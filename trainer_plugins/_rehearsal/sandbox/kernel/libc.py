"""System calls that the `os` module lacks."""

import ctypes
import os

NO_NEW_PRIVILEGES = 38  # for prctl(). A process needs it to restrict itself.
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Text is passed as bytes, and numbers at the width of a register."""
    converted = [
        os.fsencode(a) if isinstance(a, str) else ctypes.c_long(a) if isinstance(a, int) else a
        for a in arguments
    ]
    result: int = _libc[function](*converted)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{function}: {os.strerror(code)}")
    return result
