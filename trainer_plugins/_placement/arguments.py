"""Adds our YAML keys to a script's own argument parser."""

import dataclasses
from typing import Optional

from trainer_plugins._core import options
from trainer_plugins._core.pickles import pickled_by_public_name
from trainer_plugins._core.yaml_files import parse_yaml

from .callback import DevicePlacementCallback, callback_for


@pickled_by_public_name
@dataclasses.dataclass
class DevicePlacementArguments:
    """Adds `device_placement` and `sanity_check` to a `TrlParser` or `HfArgumentParser`."""

    # Typed for the command line. From a file it arrives as a boolean or a mapping.
    device_placement: Optional[str] = dataclasses.field(  # noqa: UP045 (old parsers need Optional)
        default=None,
        metadata={
            "help": "true, false, or a mapping of options such as '{strict: true}'.",
            "nargs": "?",
            "const": "true",
        },
    )
    sanity_check: Optional[str] = dataclasses.field(  # noqa: UP045
        default=None,
        metadata={"help": "true, false, or '{strict: false}'.", "nargs": "?", "const": "true"},
    )

    def __post_init__(self) -> None:
        self._read()  # a bad value fails while parsing, not at the first use

    def _read(self) -> tuple[options.DevicePlacementConfig | None, options.Sanity | None]:
        config = options.config_from_value(self._value(options.KEY))
        return config, options.sanity_from_value(self._value(options.SANITY_KEY))

    def _value(self, key: str) -> object:
        value = getattr(self, key)
        value = parse_yaml(value, f"--{key}") if isinstance(value, str) else value
        return False if value is None else value

    def callback(self) -> DevicePlacementCallback:
        """The callback that these arguments ask for: an inert one if both keys are off."""
        return callback_for(*self._read())
