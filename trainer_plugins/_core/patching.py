"""Changes other code in ways that can be undone: attributes, wrappers, hooks and variables."""

import contextlib
import functools
import importlib
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from .frames import package_of
from .instances import Around, Layer, add_layer, remove_layer
from .keywords import taking_the_keywords_of
from .weak import weak

if TYPE_CHECKING:
    from _typeshed.importlib import MetaPathFinderProtocol

Entered = TypeVar("Entered")


class Patches:
    """A set of reversible changes. As a context manager, it undoes them on exit."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []
        self._exception: tuple[Any, ...] = None, None, None  # the one that ends the `with` block

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self._exception = exception
        try:
            self.undo()
        finally:
            self._exception = None, None, None

    def undo(self) -> None:
        """Undo every change, newest first. A step that raises does not hold up the others."""
        steps, self._undo_steps = self._undo_steps, []
        with contextlib.ExitStack() as stack:
            for step in steps:
                stack.callback(step)

    def on_undo(self, step: Callable[..., object], *args: object) -> None:
        self._undo_steps.append(functools.partial(step, *args))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute on an instance, class or module."""
        if inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None)):
            # A property, such as cudnn.allow_tf32, keeps its value outside the owner's __dict__.
            undo = functools.partial(setattr, owner, name, getattr(owner, name))
        else:
            undo = functools.partial(_restore, weak(owner), name, value, _own(owner, name))
        setattr(owner, name, value)
        self.on_undo(undo)

    def set_in_all_modules(self, name: str, old: object, new: object) -> None:
        """Replace an object that modules import by name, also in those that import it later."""
        _rebind(name, old, new)
        self.on_undo(_rebind, name, new, old)

    def enter(self, context: contextlib.AbstractContextManager[Entered]) -> Entered:
        """Stay inside `context` until the undo."""
        entered = context.__enter__()
        self.on_undo(self._leave, context)
        return entered

    def _leave(self, context: contextlib.AbstractContextManager[object]) -> None:
        context.__exit__(*self._exception)

    def set_environment(self, name: str, value: str) -> None:
        if name in os.environ:
            self.on_undo(os.environ.update, {name: os.environ[name]})
        else:
            self.on_undo(os.environ.pop, name, None)
        os.environ[name] = value

    def wrap(self, owner: object, name: str, around: Around) -> None:
        """Route calls of `owner.name` through `around(original, *args, **kwargs)`."""
        if isinstance(owner, type | ModuleType):
            self.set(owner, name, _wrap_function(inspect.getattr_static(owner, name), around))
        else:
            around = taking_the_keywords_of(getattr(owner, name), around)
            add_layer(owner, name, layer := Layer(around))
            self.on_undo(remove_layer, weak(owner), name, layer)

    def add_finder(self, finder: "MetaPathFinderProtocol") -> None:
        """Let `finder` see each import first."""
        sys.meta_path.insert(0, finder)
        self.on_undo(sys.meta_path.remove, finder)

    def when_imported(self, name: str, action: Callable[[Any], object]) -> None:
        """Call `action(module)` now, or once the script imports it.

        Importing it ourselves would be too early: scripts set HF_HOME and the like first.
        """
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self.add_finder(_ImportHook(name, action))

    def when_torch_is_imported(
        self, action: Callable[[object], object], before: Iterable[str] = ()
    ) -> None:
        """Call `action` once torch is imported, which we do ahead of the libraries in `before`."""
        self.when_imported("torch", action)
        self.add_finder(_TorchFirst({"accelerate", "transformers", *before}))

    def enter_in_new_threads(
        self, context: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        """Run each thread that starts from now on inside `context()`."""

        def run_inside(run: Callable[[], None]) -> None:
            with context():
                run()

        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            vars(thread)["run"] = functools.partial(run_inside, thread.run)
            original(thread)

        self.wrap(threading.Thread, "start", start)


class SharedPatches:
    """Process-wide patches that stay for as long as any `with` block holds them."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install, self._patches = install, Patches()
        self._holders, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._install(self._patches)
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._patches.undo()


def _own(owner: object, name: str) -> tuple[object, ...]:
    """The attribute that `owner` holds itself, as a tuple of one or none."""
    return (vars(owner)[name],) if name in vars(owner) else ()


def _restore(
    reference: Callable[[], object], name: str, ours: object, previous: tuple[object, ...]
) -> None:
    owner = reference()
    if owner is None or vars(owner).get(name) is not ours:
        return  # it is gone, or someone has patched over ours since, and theirs stays
    if previous:
        setattr(owner, name, previous[0])
    else:
        delattr(owner, name)


def _rebind(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is old:
            vars(module)[name] = new


def _wrap_function(original: Any, around: Around) -> Any:
    if isinstance(original, property):
        return original.getter(_wrap_function(original.fget, around))
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_wrap_function(original.__func__, around))

    around = taking_the_keywords_of(original, around)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        return around(original, *args, **kwargs)

    return wrapper


def without_our_wrappers(function: Any) -> Any:
    """Returns the function as it was before `Patches.wrap`. Other decorators stay."""
    while getattr(function, "__globals__", None) is globals():
        function = function.__wrapped__
    return function


def is_a_wrappers_error(error: BaseException) -> bool:
    """Whether a wrapper of ours could not take a call that its original would have taken."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = itertools.takewhile(_is_ours, reversed(stack))
    wrapper = next((f for f in ours if f.f_globals is globals() and "around" in f.f_locals), None)
    if not (isinstance(error, TypeError) and wrapper):
        return False
    call = wrapper.f_locals
    try:
        inspect.signature(call["original"]).bind(*call["args"], **call["kwargs"])
    except (TypeError, ValueError):  # The call is wrong, or the original is written in C.
        return False
    return inspect.isfunction(inspect.unwrap(call["original"]))


def _is_ours(frame: FrameType) -> bool:
    return package_of(frame.f_code.co_filename) == "trainer_plugins"


def _first_spec(
    finders: Iterable["MetaPathFinderProtocol"], name: str, path: Sequence[str] | None
) -> ModuleSpec | None:
    return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)


class _TorchFirst:
    """An import finder that imports torch before any of the modules in `names`."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._names or "torch" in sys.modules:
            return None
        importlib.import_module("torch")
        return _first_spec(sys.meta_path, name, path)  # again, with the finders that torch brought


class _ImportHook:
    """An import finder that calls `action(module)` right after one module has been executed."""

    def __init__(self, name: str, action: Callable[[object], object]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = _first_spec(sys.meta_path[sys.meta_path.index(self) + 1 :], name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__spec__ is spec:  # One loader may serve many modules.
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
