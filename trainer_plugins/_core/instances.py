"""Wraps one object's methods, with no reference cycle, so that `del trainer` frees the model.

A wrapper in the object's own __dict__ would have to hold the object. So the object gets a subclass
that looks like its class, and whose methods look up their wrappers when they are read.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .foreign import Function

Around = Callable[..., Any]  # called as around(original, *args, **kwargs)
_LAYERS = "_trainer_plugins_layers"  # on the object: the layers of each method, innermost first
_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


class Layer:
    """One wrapper. Without `around` it passes calls through, for whoever still holds the method."""

    def __init__(self, around: Around) -> None:
        self.around: Around | None = around

    def __call__(self, original: Function, /, *args: object, **kwargs: object) -> object:
        if self.around is None:
            return original(*args, **kwargs)
        return self.around(original, *args, **kwargs)


def add_layer(owner: object, name: str, layer: Layer) -> None:
    attributes = vars(owner)
    if name in attributes:  # the object's own function, which no class can override
        attributes[name] = functools.partial(layer, attributes[name])
        vars(attributes[name]).update(__wrapped__=attributes[name].args[0], __name__=name)
        return
    subclass = _subclass_of(owner.__class__)
    if name not in vars(subclass):
        setattr(subclass, name, _Method(subclass, name))
    _set_class(owner, subclass)
    layers = attributes.get(_LAYERS, {})  # never changed in place: a shallow copy shares it
    attributes[_LAYERS] = layers | {name: (*layers.get(name, ()), layer)}


def remove_layer(reference: Callable[[], Any], name: str, layer: Layer) -> None:
    layer.around = None
    if (owner := reference()) is None:
        return
    attributes = vars(owner)
    while _is_retired(own := attributes.get(name)) and "__self__" not in vars(own):
        attributes[name] = own.args[0]
    if _LAYERS in attributes:
        live = {n: tuple(x for x in xs if x.around) for n, xs in attributes[_LAYERS].items()}
        attributes[_LAYERS] = live
        if not any(live.values()):
            del attributes[_LAYERS]
            _set_class(owner, owner.__class__)


def _is_retired(method: Any) -> bool:
    is_ours = isinstance(method, functools.partial) and isinstance(method.func, Layer)
    return is_ours and method.func.around is None


class _Method:
    """A descriptor that wraps the inherited method in the object's layers each time it is read."""

    def __init__(self, subclass: object, name: str) -> None:
        self._subclass, self._name = subclass, name

    def __get__(self, owner: object, cls: object = None) -> object:
        name = self._name
        method = getattr(super(self._subclass, cls if owner is None else owner), name)
        if owner is not None:
            for layer in vars(owner).get(_LAYERS, {}).get(name, ()):
                inner, method = method, functools.partial(layer, method)
                vars(method).update(__wrapped__=inner, __name__=name, __self__=owner)
        return method


_set_class = vars(object)["__class__"].__set__


def _subclass_of(cls: Any) -> type:
    if (subclass := _subclasses.get(cls)) is None:
        members = {
            **{name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")},
            "__slots__": (),
            "__class__": property(lambda owner: cls, _set_class),
            "__reduce_ex__": _reduce,
        }
        subclass = _subclasses[cls] = type(cls)(cls.__name__, (cls,), members)
    return subclass


def _reduce(owner: Any, protocol: int) -> tuple[object, ...]:
    """A copy or an unpickled object gets the subclass too, which has no name to be found by."""
    _, _, *state = owner.__class__.__reduce_ex__(owner, max(protocol, 2))
    return _blank, (owner.__class__, list(vars(owner).get(_LAYERS, ()))), *state


def _blank(cls: object, names: list[str]) -> object:
    subclass: Any = _subclass_of(cls)
    for name in set(names) - vars(subclass).keys():
        setattr(subclass, name, _Method(subclass, name))
    return subclass.__new__(subclass)
