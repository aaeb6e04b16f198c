"""Reads and validates the options, whether they come from Python or from a YAML file."""

import dataclasses
import difflib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .pickles import pickled_by_public_name
from .yaml_files import ConfigError, read_yaml

KEY, SANITY_KEY = "device_placement", "sanity_check"
REDUCTIONS = ("token", "sample", "square")
Options = TypeVar("Options")
_FORMAT_VERSION = 1
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@pickled_by_public_name
@dataclasses.dataclass(frozen=True)
class DevicePlacementConfig:
    """The plugin's options.

    Attributes:
        keep_on_host: Globs for the batch keys and field names, at any depth, that stay on the host.
        strict: Raise `DeviceMismatchError` instead of repairing.
        max_copy_mib: Refuse to repair an operation that needs a larger copy.
        loss_reduction: "token", "sample" or "square"; None leaves the trainer's loss alone.
    """

    keep_on_host: Sequence[str] = ()
    strict: bool = False
    max_copy_mib: float = 256
    loss_reduction: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep_on_host", as_patterns(self.keep_on_host))
        object.__setattr__(self, "strict", as_boolean("strict", self.strict))
        object.__setattr__(self, "max_copy_mib", _as_size(self.max_copy_mib))
        if self.loss_reduction is not None and self.loss_reduction not in REDUCTIONS:
            raise ConfigError(
                f"loss_reduction must be {', '.join(REDUCTIONS)} or null, got "
                f"{self.loss_reduction!r}; the nearest is "
                f"{nearest(self.loss_reduction, REDUCTIONS)!r}"
            )


def nearest(word: object, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(str(word).lower(), list(choices), n=1, cutoff=0)[0]


def unknown_names(noun: str, given: Iterable[object], known: Collection[str]) -> str:
    """Returns a sentence for each name in `given` that is not known, or "" if all are."""
    unknown = [name for name in given if name not in known]
    return " ".join(f"unknown {noun} {n!r}; did you mean {nearest(n, known)!r}?" for n in unknown)


def as_patterns(value: object) -> tuple[str, ...]:
    if value is None or isinstance(value, str):
        # A comma inside brackets belongs to the glob.
        return tuple(filter(None, map(str.strip, re.split(r",(?![^\[]*\])", value or ""))))
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        patterns = tuple(value)
        if all(isinstance(pattern, str) for pattern in patterns):
            return patterns
    raise ConfigError(f"keep_on_host must be a glob or a list of globs, got {value!r}")


def as_boolean(name: str, value: object, expected: str = "true or false") -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _BOOLEANS:
        return _BOOLEANS[value.strip().lower()]
    raise ConfigError(f"{name} must be {expected}, got {value!r}")


def _as_size(value: object) -> float:
    problem = ConfigError(f"max_copy_mib must be a number of MiB, 0 or more, got {value!r}")
    try:
        size = float(value) if isinstance(value, str) else value  # YAML reads 1e3 as text
    except ValueError:
        raise problem from None
    if isinstance(size, bool) or not isinstance(size, int | float) or not size >= 0:
        raise problem
    return size


def config_from_options(options: Mapping[Any, Any]) -> DevicePlacementConfig:
    names = [field.name for field in dataclasses.fields(DevicePlacementConfig)]
    if problem := unknown_names("option", options, names):
        raise ConfigError(problem)
    return DevicePlacementConfig(**options)


def config_from_value(value: object) -> DevicePlacementConfig | None:
    """The options that the YAML key's value stands for, or None if it turns the plugin off."""
    return _from_value(KEY, value, config_from_options)


class Sanity(NamedTuple):
    """The options of `SanityCheckCallback`."""

    strict: bool = True


def sanity_from_value(value: object) -> Sanity | None:
    def build(options: Mapping[Any, Any]) -> Sanity:
        if problem := unknown_names("option", options, Sanity._fields):
            raise ConfigError(problem)
        return Sanity(as_boolean("strict", options.get("strict", True)))

    return _from_value(SANITY_KEY, value, build)


def _from_value(
    key: str, value: object, build: Callable[[Mapping[Any, Any]], Options]
) -> Options | None:
    if not isinstance(value, Mapping):
        return build({}) if as_boolean(key, value, "true, false or a mapping of options") else None
    options = dict(value)
    try:
        if str(version := options.pop("version", _FORMAT_VERSION)) != str(_FORMAT_VERSION):
            raise ConfigError(
                f"version is {version!r}, but this release reads {_FORMAT_VERSION}; "
                "upgrade trainer-plugins"
            )
        return build(options)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A YAML file, split into our keys and the rest."""

    has_key: bool
    config: DevicePlacementConfig | None  # None if the key is false; the defaults if it is absent
    others: dict[Any, Any]
    sanity: Sanity | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "ConfigFile":
        others = read_yaml(path)
        has_key = KEY in others
        try:
            _refuse_misplaced_keys(path, others)
            sanity = sanity_from_value(others.pop(SANITY_KEY, False))
            return cls(has_key, config_from_value(others.pop(KEY, True)), others, sanity)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None


def _refuse_misplaced_keys(path: object, keys: Iterable[object]) -> None:
    options = {field.name for field in dataclasses.fields(DevicePlacementConfig)}
    problems = []
    for key in keys:
        parent, dot, option = str(key).rpartition(".")
        # The script may have keys of these names itself, so they only get a warning.
        if (dot and parent in (KEY, SANITY_KEY)) or key in ("strict", "loss_reduction"):
            warnings.warn(
                f"{path}: trainer-plugins does not read {key!r}. To set its option, indent "
                f"'{option}:' under '{parent or KEY}:'.",
                stacklevel=2,
            )
        elif key in options:
            problems.append(f"key {key!r} must be indented under {KEY!r}")
        elif key != KEY and difflib.get_close_matches(str(key).lower(), [KEY], cutoff=0.85):
            problems.append(f"unknown key {key!r}; did you mean {KEY!r}?")
        elif key != SANITY_KEY and re.sub(r"[-_ ]|s$", "", str(key).lower()) == "sanitycheck":
            problems.append(f"unknown key {key!r}; did you mean {SANITY_KEY!r}?")
    if problems:
        raise ConfigError("; ".join(problems))
