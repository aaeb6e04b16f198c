"""Recognises an error that comes from something the simulator lacks, and nobody has foreseen."""

import re
import traceback
from types import ModuleType

from trainer_plugins._core.frames import raised_at

from .._state import NAME

_NAMES_OUR_DEVICE = re.compile(
    rf"(?i)PrivateUse(1|one)|torch\.{NAME}\b|'{NAME}'|\b{NAME} device|device type {NAME}\b"
)
_ONLY_IN_A_CUDA_BUILD = re.compile(r"torch\._C\._cuda_|torch\.[\w.]+\.ProcessGroupNCCL$")


def is_a_gap(error: BaseException) -> bool:
    if _NAMES_OUR_DEVICE.search(str(error)):
        return True
    owner = getattr(error, "obj", None)
    if type(owner).__module__.startswith("trainer_plugins.simulator"):
        return True  # an attribute that the real class has
    module = owner.__name__ if isinstance(owner, ModuleType) else ""
    if _ONLY_IN_A_CUDA_BUILD.match(f"{module}.{getattr(error, 'name', '')}"):
        return True
    package, instruction = raised_at(error)
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    # Dynamo cannot trace the disguise, and strict export and operators such as torch.cond need it.
    is_higher_order = package == "torch" and any("_higher_order_ops" in file for file in files)
    if is_higher_order or type(error).__module__ == "torch._dynamo.exc":
        return True
    if package != "trainer_plugins":
        # torch words what it has to tell a user. A bare assertion is about its own state.
        is_bare = isinstance(error, AssertionError) and not error.args
        return (is_bare and package == "torch") or "INTERNAL ASSERT" in str(error)
    # A call that fails in our frame has only passed the script's arguments on to torch's C++.
    is_a_call = "CALL" in instruction
    bugs = AssertionError | AttributeError | KeyError | NameError | TypeError
    return isinstance(error, bugs) and not is_a_call
