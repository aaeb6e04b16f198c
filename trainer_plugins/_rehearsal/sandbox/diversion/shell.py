"""Stands in for the programs by which a shell script changes files, with Python's functions."""

import os
import shutil
import sys
from pathlib import Path

from ...folder import RunFolder
from ...programs import run_the_real_one

# Each program, and the flags that its stand-in knows.
PROGRAMS = {"rm": "rRfv", "mv": "fnv", "cp": "rRafnpv", "tee": "ai", "mkdir": "pv", "touch": ""}
_LONG_FLAGS = {"--recursive": "-r", "--force": "-f", "--append": "-a", "--no-clobber": "-n"}
_LONG_FLAGS |= {"--parents": "-p", "--verbose": "-v", "--": "-"}


def _tee(flags: str, paths: list[str]) -> None:
    files = [sys.stdout.buffer, *(open(p, "ab" if "a" in flags else "wb") for p in paths)]  # noqa: SIM115
    while chunk := os.read(0, 65536):
        for file in files:
            file.write(chunk)
            file.flush()


def _transfer(name: str, flags: str, source: str, last: str) -> None:
    is_into = os.path.isdir(last)
    target = os.path.join(last, os.path.basename(source.rstrip("/"))) if is_into else last
    if "n" in flags and os.path.lexists(target):
        return
    if name == "mv":
        os.replace(source, target)
    elif os.path.isdir(source):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def _emulate(name: str, flags: str, paths: list[str]) -> None:
    if name == "tee":
        return _tee(flags, paths)
    for path in paths[:-1] if name in ("mv", "cp") else paths:
        if name == "mkdir":
            Path(path).mkdir(parents="p" in flags, exist_ok="p" in flags)
        elif name == "touch":
            Path(path).touch()
        elif name != "rm":
            _transfer(name, flags, path, paths[-1])
        elif "r" in flags.lower() and os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif "f" not in flags or os.path.lexists(path):
            os.unlink(path)
    return None


def main(folder: str, name: str, *arguments: str) -> str | None:
    options = [_LONG_FLAGS.get(word, word) for word in arguments if word.startswith("-")]
    flags = "".join(word[1:] for word in options)
    if not set(flags) <= set(PROGRAMS[name]):  # the real one runs, and the guard denies its writes
        return run_the_real_one(RunFolder(Path(folder)), [name, *arguments])
    try:
        _emulate(name, flags, [word for word in arguments if not word.startswith("-")])
    except OSError as error:
        return f"{name}: {error}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
