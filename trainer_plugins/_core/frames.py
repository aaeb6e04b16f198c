"""Tells the user's code from a library's."""

import csv
import dis
import functools
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Container, Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

# Code that is trusted to keep its own tensors together once it has been seen to.
STOCK = frozenset(
    {
        *("python", "torch", "transformers", "accelerate", "trl", "peft", "datasets", "timm"),
        *("torchvision", "deepspeed", "bitsandbytes", "liger_kernel", "flash_attn", "torch_npu"),
        *("kernels", "huggingface_hub", "typing_extensions", "trainer_plugins"),
    }
)
# Code with no file, such as a dataclass's `__init__`. The line to fix is the one that calls it.
_GENERATED = "<string>"
# Code that only carries out a call, and so is never the line to fix.
PLUMBING = frozenset(
    {"python", "torch", "accelerate", "numpy", "triton", "typing_extensions", "trainer_plugins"}
    | {"torch_npu", _GENERATED}
)
_MADE_UP = ("<frozen", "<eval_with_key", "<stringsource")  # by Python, torch.fx and Cython
# NumPy's and pandas's compiled code shows in a traceback, under the path that it had in its build.
_CYTHON = (".pyx", ".pxi", ".pxd")
# The first question to sysconfig imports a module, and our import hook asks whose that is.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.cache
def package_of(filename: str) -> str | None:
    """The installed library that a source file belongs to, or None for the user's own code."""
    if filename == _GENERATED and sys.argv[:1] != ["-c"]:
        return _GENERATED
    if filename.startswith("<"):
        return "python" if filename.startswith(_MADE_UP) else None
    if filename.endswith(_CYTHON):
        return "python"
    path = Path(filename).absolute()
    if path.is_relative_to(Path(__file__).parents[1]):
        return "trainer_plugins"
    for child in (path, *path.parents):
        if child.parent.name in ("site-packages", "dist-packages"):
            return child.name.partition(".")[0]
        is_listed = str(child.parent) in sys.path and str(path) in _installed_in(child.parent)
        if is_listed or (child.stem in STOCK and _is_installed_at(child)):
            return child.stem
    return "python" if path.is_relative_to(_STANDARD_LIBRARY) else None


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files that `pip install --target` has put there. The user's own may lie beside them."""
    records = (record.read_text("utf-8").splitlines() for record in folder.glob("*-info/RECORD"))
    return frozenset(f"{folder}{os.sep}{row[0]}" for x in records for row in csv.reader(x) if row)


@functools.cache
def _is_installed_at(folder: Path) -> bool:
    """Whether pip put this package here, with --target or as an editable checkout."""
    if any(metadata.distributions(name=folder.stem, path=[str(folder.parent)])):
        return True
    projects = {folder.parent.resolve().as_uri(), folder.parent.parent.resolve().as_uri()}
    for distribution in metadata.distributions(name=folder.stem):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable") and origin["url"] in projects:
            # A checkout is often named as its package is, and holds scripts too.
            return (folder / "__init__.py").exists()
    return False


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack from `frame`, or from the caller, outward."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_package(beyond: Container[str] = ("trainer_plugins",)) -> str | None:
    """Returns the nearest caller's package that is not in `beyond`. None stands for the user."""
    packages = (package_of(frame.f_code.co_filename) for frame in frames())
    return next((package for package in packages if package not in beyond), "python")


def users_frame(start: FrameType | None = None) -> FrameType | None:
    """Returns the nearest frame that runs the user's own code."""
    return next((f for f in frames(start) if package_of(f.f_code.co_filename) is None), None)


def raised_at(error: BaseException) -> tuple[str | None, str]:
    """The package of the innermost frame of `error`, and the name of its instruction there."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None:
        return None, ""
    code = entry.tb_frame.f_code
    return package_of(code.co_filename), dis.opname[code.co_code[entry.tb_lasti]]


def is_raised_by_user(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert` in the user's own code."""
    return raised_at(error) == (None, "RAISE_VARARGS")


def owner_of(frame: FrameType) -> Any:
    """The `self` of a method's frame, else None."""
    code = frame.f_code
    return locals_of(frame).get("self") if code.co_varnames[:1] == ("self",) else None


def own_names(code: CodeType) -> set[str]:
    """Returns the names that a function does not look up among its globals."""
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables, made so that a later `del` there still frees the object."""
    snapshot, code = frame.f_locals, frame.f_code
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, unless locals() or a debugger shares it.
    if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED:
        if sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None:
            for name in own_names(code):
                snapshot.pop(name, None)
    return found


def is_stock_class(cls: type) -> bool:
    for name in {base.__module__.partition(".")[0] for base in cls.__mro__}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if not (package_of(file) in STOCK if file else name in sys.builtin_module_names):
            return False
    return True


def layers_of(function: object) -> Iterator[object]:
    """Yields a callable, and then each callable that it wraps."""
    while function is not None:
        yield function
        if inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, functools.partial):
            yield from layers_of(function.func)
            function = vars(function).get("__wrapped__")
        else:
            function = getattr(function, "__wrapped__", None)


def is_stock(function: object) -> bool:
    """Whether calling `function` runs library code only, as far as can be told without a call."""
    return all(
        package_of(layer.__code__.co_filename) in STOCK
        if inspect.isfunction(layer)
        else is_stock_class(type(layer))
        for layer in layers_of(function)
    )
