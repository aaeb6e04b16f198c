"""Refuses in Python what cannot be diverted, where the kernel gives no guard at all."""

import errno
import os
import re
import shutil
import sys

from trainer_plugins._core.patching import Patches

from ...folder import RunFolder
from ..effects import Denied, withhold
from ..permissions import WRITING
from .files import is_path, stock_functions
from .overlay import Overlay

_STARTS = ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system")


def is_python(program: str) -> bool:
    """Whether it is an interpreter, or a script for one, such as torchrun or a stand-in of ours."""
    path = shutil.which(program)
    if path is None or re.fullmatch(r"python[\d.]*|torch_shm_manager", os.path.basename(path)):
        return True
    with open(path, "rb") as file:
        return bool(re.match(rb"#!(/bin/sh\n(''')?exec)?[^\n]*python", file.read(512)))


def deny_what_is_not_diverted(patches: Patches, folder: RunFolder, overlay: Overlay) -> None:
    is_on = [True]  # an audit hook cannot be removed

    def audit(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and is_on and is_path(file := arguments[0]):
            if isinstance(arguments[2], int) and arguments[2] & WRITING:
                with stock_functions():
                    path = os.path.realpath(os.fsdecode(file))
                if not (overlay.is_free(path) or overlay.is_free(os.fsdecode(file))):
                    folder.post(Denied(path), path)
                    raise PermissionError(errno.EACCES, "trainer-plugins cannot divert this", path)
        elif event in _STARTS and is_on and is_path(program := arguments[0]):
            name = "sh" if event == "os.system" else os.fsdecode(program)
            if not is_python(name):
                withhold(folder, f"`{os.path.basename(name)}`")
                raise PermissionError(errno.EACCES, "trainer-plugins starts only Python here", name)

    sys.addaudithook(audit)
    patches.on_undo(is_on.clear)
