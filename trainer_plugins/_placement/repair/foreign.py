"""Explains a host tensor that a Triton kernel or a custom operator has refused.

Such a kernel may want some tensors on the host and may write to any, so it is never repaired.
"""

import re
import traceback

from trainer_plugins._core.findings.errors import DeviceMismatchError
from trainer_plugins._core.findings.finding import MAX_OPERANDS, Kind, describe
from trainer_plugins._core.findings.ledger import Explanation
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import PLUMBING, locals_of, package_of
from trainer_plugins._core.torch_compat import Overload, OverloadPacket

from . import rules
from .call import Call
from .repairer import Repairer

_FROM_TRITON = "cannot be accessed from Triton"
_ABOUT_DEVICES = re.compile(r"\b(device|devices|cpu|cuda|is_cuda)\b", re.IGNORECASE)
_OTHER_FAULT = re.compile("out of memory|CUDA error")


def explain_foreign_kernel(repairer: Repairer, error: Exception) -> None:
    """Raise the explanation of `error`, if that is what it is."""
    text = str(error)
    if isinstance(error, DeviceMismatchError) or _OTHER_FAULT.search(text):
        return
    if not _ABOUT_DEVICES.search(text) or type(error).__module__ != "builtins":
        return
    site = user = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = package_of(frame.f_code.co_filename)
        if package not in PLUMBING:
            site = Site(frame.f_code, line, user=user if package else None)
            user = user if package else (frame.f_code.co_filename, line)
            continue
        variables = locals_of(frame)
        kernel, args = variables.get("self"), variables.get("args")
        is_custom = isinstance(kernel, Overload | OverloadPacket) and not rules.torch_name(kernel)
        is_triton = package == "triton" and _FROM_TRITON in text
        if site and (is_custom or is_triton) and isinstance(args, tuple):
            keywords = variables.get("kwargs") or {}
            name = str(kernel) if is_custom else "a Triton kernel"
            _refuse(repairer, name, Call(print, args, keywords), site, error, is_triton)


def _refuse(
    repairer: Repairer, name: str, call: Call, site: Site, error: Exception, is_triton: bool
) -> None:
    tensors = sorted(call.tensors().items(), key=lambda item: not item[1].is_cpu)
    devices = {tensor.device for _, tensor in tensors}
    if len(devices) < (1 if is_triton else 2):
        return
    explanation = Explanation(
        f"{name} refused a tensor's device ({str(error).splitlines()[0]})",
        [describe(f"args[{slot.key}]", tensor) for slot, tensor in tensors[:MAX_OPERANDS]],
        "move its tensors to one device where they are made, with .to(accelerator.device)",
    )
    refusal = "only its author knows which tensors it writes to"
    repairer.record(Kind.OPERATION, name, site, lambda: explanation, refusal, type(error))
