"""Device mismatches that torch's own C++ checks raise, before the simulator sees the call."""

import dataclasses
import dis
import re
import traceback

from ..._base.frames import PLUMBING, package_of
from ..._base.ranks import own_ranks
from ..._findings.finding import Finding, Kind
from ..._findings.site import library_of, source_line

_MISMATCH = re.compile(r"\b(be on the same device|have the same device|expected device)\b")
_LEGACY_CONSTRUCTOR = re.compile(r"expected TensorOptions.*device=cpu.*got .*device=(?!cpu)")
_QUOTED_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (.+)', re.MULTILINE)


def finding_from(error: BaseException, message: str, fix: str) -> Finding | None:
    """The finding behind `error`, whose text as the user sees it is `message`, if it has one."""
    if not isinstance(error, RuntimeError | TypeError | ValueError) or _is_raised_by_user(error):
        return None
    last_line = message.strip().rpartition("\n")[2]
    if _LEGACY_CONSTRUCTOR.search(last_line):
        fix = (
            "torch.LongTensor and its kin take host data only: convert with .long(), .float() or "
            "the like"
        )
    elif not _MISMATCH.search(last_line):
        return None
    problem = re.sub(r"^([\w.]+: )+", "", last_line)  # without the exception's name
    blank = Finding(Kind.OPERATION.value, "", 0, "unknown", 1, fix, problem, "", "")
    return located(dataclasses.replace(blank, repaired=False, ranks=own_ranks()), error)


def located(finding: Finding, error: BaseException) -> Finding:
    """`finding` at the line where `error` arose."""
    stack = [(f.filename, f.lineno, f.name) for f in traceback.extract_tb(error.__traceback__)]
    stack += _QUOTED_FRAME.findall(str(error))  # TorchScript's frames and a worker's are only text
    file, line, function = next(
        (frame for frame in reversed(stack) if package_of(frame[0]) not in PLUMBING), stack[-1]
    )
    number = int(line or 0)
    return dataclasses.replace(
        finding,
        file=file,
        line=number,
        function=function,
        source=source_line(file, number),
        library=library_of(file),
    )


def _is_raised_by_user(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or package_of(entry.tb_frame.f_code.co_filename) is not None:
        return False
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
