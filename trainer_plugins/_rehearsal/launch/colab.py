"""Stands in for `google.colab`, for a job that needs it and is checked outside Colab."""

import ast
import linecache
import os
from importlib.machinery import ModuleSpec
from types import ModuleType

from trainer_plugins._core.frames import frames, package_of
from trainer_plugins._core.notes import detail, note
from trainer_plugins._core.syntax import lines_of, nodes_around

_SKIPPED = {
    "drive": ("flush_and_unmount",),
    "files": ("download", "view"),
    "auth": ("authenticate_user",),
    "output": ("clear", "enable_custom_widget_manager"),
    "runtime": ("unassign",),
    "userdata": (),
}
_MODULES = {"google", "google.colab", *(f"google.colab.{name}" for name in _SKIPPED)}


class Finder:
    """It comes last among the finders, so an installed `google` package is found first."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES or not _is_needed():
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        part = module.__name__.rpartition(".")[2]
        for function in _SKIPPED.get(part, ()):
            words = f"{module.__name__}.{function}() is skipped"
            setattr(module, function, lambda *a, words=words, **k: detail(words, stand_in="Colab"))
        if part == "drive":
            vars(module)["mount"] = _mount
        if part == "userdata":
            vars(module)["get"] = os.environ.get


def _mount(mountpoint: str, *args: object, **kwargs: object) -> None:
    if not os.path.isdir(mountpoint):
        words = f"drive.mount() is skipped, so {mountpoint} lacks your files"
        note(words, departure="skipped drive.mount()")


def _is_needed() -> bool:
    """Whether the user imports it outside a `try`. Inside one, the job only asks where it runs."""
    outside = (frame for frame in frames() if frame.f_globals is not globals())
    frame = next(frame for frame in outside if "importlib" not in frame.f_code.co_filename)
    file, line = frame.f_code.co_filename, frame.f_lineno
    if package_of(file) is not None or "colab" not in linecache.getline(file, line):
        return False
    bodies = (node.body for node in nodes_around(frame) if isinstance(node, ast.Try))
    return not any(line in lines_of(statement) for body in bodies for statement in body)
