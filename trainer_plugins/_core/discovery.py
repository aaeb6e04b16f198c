"""Finds the trainer that a callback belongs to. transformers never hands it over."""

import itertools

from .foreign import CallbackHandler
from .frames import frames, locals_of, owner_of
from .upstream import ADD_CALLBACK, CALL_EVENT


def _is_a(value: object, module: str) -> bool:
    return any(base.__module__ == f"transformers.{module}" for base in type(value).__mro__)


def trainer_adding_a_callback() -> tuple[object, object] | None:
    """The trainer and its handler, if `CallbackHandler.add_callback` is just above the caller."""
    for frame in itertools.islice(frames(), 2, 6):
        if frame.f_code.co_name == ADD_CALLBACK and _is_a(owner_of(frame), "trainer_callback"):
            return trainer_of(owner_of(frame))
    return None


def trainer_firing_an_event() -> tuple[object, object] | None:
    for frame in frames():
        if frame.f_code.co_name == CALL_EVENT:
            return trainer_of(owner_of(frame))
    return None


def trainer_of(handler: CallbackHandler) -> tuple[object, object] | None:
    for frame in frames():
        owner = owner_of(frame)
        is_building = frame.f_code.co_name == "__init__" and _is_a(owner, "trainer")
        if is_building and "callback_handler" not in vars(owner):
            return owner, handler
        for value in (owner, *locals_of(frame).values()):
            if _is_a(value, "trainer") and vars(value).get("callback_handler") is handler:
                return value, handler
    return None
