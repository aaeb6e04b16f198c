"""Proves of the user's code that it is confined: it can get no tensor from another device.

Confined code reads only its arguments and state that we follow, and whatever it makes takes its
device from a tensor. While all of those are on one device, no branch of it can mix two.
"""


class Unconfined(Exception):
    """The proof fails, so the code stays watched. The message goes to the debug log."""
