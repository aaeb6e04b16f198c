"""Turns the trackers of trainers and of accelerate off, and still lets a job's code talk to one."""

import enum
import importlib
import importlib.util
import os
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from trainer_plugins._core.foreign import CallbackHandler, Method, TrainingArguments
from trainer_plugins._core.notes import detail
from trainer_plugins._core.stand_ins import StandIn

_turned_off: set[str] = set()  # by their packages' names


class _Sink(str):
    """Takes any call and keeps nothing. It is text, since a job may put a run's name in a path."""

    def __getattr__(self, name: str) -> "_Sink":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Sink":
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass


def turn_off(args: TrainingArguments) -> None:
    # Before transformers 5, None stands for all that are installed.
    asked, args.report_to = _as_list(args.report_to if args.report_to is not None else "all"), []
    _turned_off.update(map(_name_of, asked))
    if "wandb" in asked or "all" in asked:
        _start_wandb()


def missed_by(scopes: Iterable[dict[str, object]]) -> list[str]:
    """Returns the trackers that are off, and of which those scopes hold a module or a class.

    Such code may count on a tracker's run or its files. W&B has a run, though a disabled one.
    """
    held = (v for scope in scopes for v in scope.values() if issubclass(type(v), type | ModuleType))
    names = " ".join(str(vars(value).get("__name__", value)) for value in held)
    return sorted(name for name in _turned_off - {"wandb", "all", "none"} if name in names.lower())


def _as_list(trackers: Any) -> list[Any]:
    return list(trackers) if isinstance(trackers, list | tuple) else [trackers]


def _start_wandb() -> None:
    """A job that calls `wandb.log()` counts on the run that its tracker would have started."""
    spec = importlib.util.find_spec("wandb")
    if spec and spec.origin:  # A folder of W&B's logs has that name too.
        wandb = importlib.import_module("wandb")
        if wandb.run is None:
            wandb.init(mode="disabled")


def _with_its_folder(init: Method, *args: object, **kwargs: object) -> object:
    """A disabled run of W&B names a folder and does not make it, but a job may save there."""
    run = init(*args, **kwargs)
    if folder := getattr(run, "dir", None):
        os.makedirs(folder, exist_ok=True)
    return run


def _add_callback(original: Method, handler: CallbackHandler, callback: object) -> None:
    cls = callback if isinstance(callback, type) else type(callback)
    if cls.__module__.startswith("transformers.integrations"):
        detail(f"{cls.__name__} is left out")
        _turned_off.add(cls.__name__.removesuffix("Callback").lower())
    else:
        original(handler, callback)


def _construct_accelerator(original: Method, *args: object, **kwargs: object) -> None:
    if asked := kwargs.pop("log_with", None):
        from accelerate.tracking import get_available_trackers

        detail("accelerate's trackers are off")
        names = list(map(_name_of, _as_list(asked)))
        names += map(_name_of, get_available_trackers() if "all" in names else ())
        kwargs["log_with"] = [_silent(name) for name in dict.fromkeys(names) if name != "all"]
        _turned_off.update(names)
        if "wandb" in names:
            _start_wandb()
    original(*args, **kwargs)


def _name_of(tracker: Any) -> str:
    """Takes a name, a member of accelerate's `LoggerType`, or a tracker of the job's own."""
    return str(tracker) if isinstance(tracker, str | enum.Enum) else tracker.name


def _silent(name: str) -> object:
    from accelerate.tracking import GeneralTracker

    sink = _Sink(name)
    members = {"name": name, "requires_logging_directory": False, "tracker": sink}
    return type("Tracker", (GeneralTracker,), members | {"__getattr__": sink.__getattr__})()


STAND_INS = [
    StandIn("transformers.trainer_callback:CallbackHandler.add_callback", _add_callback),
    StandIn("accelerate.accelerator:Accelerator.__init__", _construct_accelerator),
    StandIn("wandb:init", _with_its_folder, is_optional=True),
]
