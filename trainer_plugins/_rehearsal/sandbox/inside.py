"""Sets up the part of containment that each Python process of a job needs for itself."""

import atexit
import dataclasses
import errno
import functools
import gc
import os
import shutil
import signal
import sys
from collections.abc import Callable

from trainer_plugins._core import stand_ins
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.upstream import HUB_LOGINS

from ..folder import RunFolder
from .diversion.files import divert_python
from .diversion.native import divert_native_code
from .diversion.overlay import Overlay
from .diversion.unguarded import deny_what_is_not_diverted
from .downloads import Downloads
from .effects import Denied
from .hub import HubUploads
from .network import NetworkGuard
from .permissions import Guard, Permissions, until_uninterrupted

# What a view says of a file that it cannot copy, a mount that it cannot cover, or a mount point.
_LIMITS_OF_A_VIEW = (errno.EOVERFLOW, errno.EROFS, errno.EBUSY)
# The calls that the supervisor judges, beside those of files and sockets.
_SUPERVISED = {"kill": os, "killpg": os, "pidfd_send_signal": signal, "pthread_kill": signal}


@dataclasses.dataclass(frozen=True)
class Containment:
    """Installs the guards in a Python process of the job. `guard` is None under --allow-writes."""

    folder: RunFolder
    permissions: Permissions
    guard: Guard | None
    root_pid: int | None = None  # of the process that the command started; a notebook has none

    def __call__(self) -> None:
        self.install(Patches())

    def install(self, patches: Patches) -> None:
        patches.set_environment("WANDB_MODE", "disabled")
        patches.set_environment("HF_HUB_DISABLE_TELEMETRY", "1")
        patches.set_environment("DO_NOT_TRACK", "1")  # Else axolotl 0.19 hangs at its exit.
        logins = [StandIn(target, lambda *args, **kwargs: None) for target in HUB_LOGINS]
        stand_ins.install(patches, logins)  # nobody is there to type a token
        if self.guard is None:
            return
        if os.getpid() == self.root_pid:
            atexit.register(_skip_the_last_collection)
        NetworkGuard(self.folder, self.permissions).install(patches)
        for name, owner in _SUPERVISED.items():
            if hasattr(owner, name):
                patches.wrap(owner, name, until_uninterrupted)
        HubUploads(self.folder, self.permissions).install(patches)
        waits = self.root_pid is not None and self.guard is not Guard.VIEW
        Downloads(self.folder, waits=waits).install(patches)
        if self.guard is Guard.VIEW:
            for name in ("rename", "replace"):
                patches.wrap(os, name, _rename)
            patches.wrap(sys, "excepthook", functools.partial(_notice_a_limit, self.folder))
            return
        overlay = Overlay(self.folder)
        patches.set(sys, "dont_write_bytecode", True)
        divert_python(patches, overlay)
        divert_native_code(patches, overlay)
        if self.guard is Guard.NONE:
            deny_what_is_not_diverted(patches, self.folder, overlay)


def _skip_the_last_collection() -> None:
    """It takes a second, and nobody is left to read what it writes."""
    if not sys.modules.get("triton"):  # Triton 3.9 would list the frozen objects as leaks.
        gc.freeze()


def _rename(original: Callable[..., None], src: str, dst: str, **folders: int | None) -> None:
    """A view renames no folder that existed, and nothing from one of its mounts to another."""
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()):
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            if os.path.lexists(dst):
                os.rmdir(dst)  # which raises what rename() would
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            if os.path.lexists(dst):
                os.unlink(dst)
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)


def _notice_a_limit(
    folder: RunFolder, original: Callable[..., None], kind: type, error: object, traceback: object
) -> None:
    if isinstance(error, OSError) and error.errno in _LIMITS_OF_A_VIEW and error.filename:
        path = os.path.abspath(os.fsdecode(error.filename))
        folder.post(Denied(path), path)
    original(kind, error, traceback)
