"""Keeps a job that is only being tried from harming files, the Hub or a tracker."""

from pathlib import Path

from ..._base.patching import Patches


def contain(patches: Patches, directory: Path, *, allow_writes: bool) -> None:
    from .files import divert_python
    from .hub import prevent_uploads
    from .native import divert_native_code
    from .overlay import Overlay

    patches.set_environment("WANDB_MODE", "disabled")
    patches.set_environment("HF_HUB_DISABLE_TELEMETRY", "1")
    prevent_uploads(patches)
    if not allow_writes:
        overlay = Overlay(directory)
        divert_python(patches, overlay)
        divert_native_code(patches, overlay)
