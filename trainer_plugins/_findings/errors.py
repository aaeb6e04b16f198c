"""What a refusal raises."""


class DeviceMismatchError(RuntimeError):
    """A device mismatch that was not repaired. The message explains it and gives the fix."""
