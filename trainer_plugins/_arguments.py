"""The `device_placement` key, for a script's own argument parser."""

import dataclasses
from typing import Any, Optional

from ._base.options import KEY, DevicePlacementConfig, config_from_value
from ._base.pickles import pickled_by_public_name
from ._base.yaml_files import parse_yaml
from ._callback import DevicePlacementCallback, callback_for


@pickled_by_public_name
@dataclasses.dataclass
class DevicePlacementArguments:
    """Adds the `device_placement` key to a `TrlParser` or `HfArgumentParser`."""

    # Typed for the command line. From a file it arrives as a boolean or a mapping.
    device_placement: Optional[str] = dataclasses.field(  # noqa: UP045 (old parsers need Optional)
        default=None,
        metadata={
            "help": "true, false, or a mapping of options such as '{strict: true}'.",
            "nargs": "?",
            "const": "true",
        },
    )

    def __post_init__(self) -> None:
        self._read()  # a bad value fails while parsing, not at the first use

    def _read(self) -> DevicePlacementConfig | None:
        value: Any = self.device_placement
        if isinstance(value, str):
            value = parse_yaml(value, f"--{KEY}")
        return None if value is None else config_from_value(value)

    def callback(self) -> DevicePlacementCallback:
        """The callback that these arguments ask for: an inert one if the key is false or absent."""
        return callback_for(self._read())
