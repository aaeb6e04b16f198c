"""Keeps stored pickles opening after a class has moved, as in a checkpoint's training_args.bin."""

from typing import TypeVar

PACKAGE = "trainer_plugins"
# Each class that a pickle may name, and the module that defines it now.
HOMES = {
    "Attachment": "_placement.callback",
    "DeviceCollator": "_placement.collator",
    "DeviceMismatchError": "_core.findings.errors",
    "DevicePlacementArguments": "_placement.arguments",
    "DevicePlacementCallback": "_placement.callback",
    "DevicePlacementConfig": "_core.options",
    "Edit": "_core.findings.edit",
    "Finding": "_core.findings.finding",
    "Operand": "_core.findings.finding",
    "Report": "_core.findings.report",
    "SanityCheckCallback": "_sanity.callback",
}
# Older pickles name the module that defined a class. The package answers for those that are gone.
FORMER_MODULES = (
    *("_arguments", "_callback", "_collator", "_config", "_report", "_base", "_base.options"),
    *("_findings", "_findings.edit", "_findings.errors", "_findings.finding", "_findings.report"),
)
# What older pickles lack, beside a dataclass's fields that have defaults.
_LATER_ATTRIBUTES = {"DevicePlacementCallback": {"_has_options": False, "_sanity": None}}
Class = TypeVar("Class", bound=type)


def pickled_by_public_name(cls: Class) -> Class:
    """New pickles then name the package itself, so the class can move freely."""
    cls.__module__ = PACKAGE
    for name, value in _LATER_ATTRIBUTES.get(cls.__name__, {}).items():
        setattr(cls, name, value)
    return cls
