"""Leads from code that `check` has rewritten back to the code as the user wrote it."""

import difflib
import dis
import sys
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

_originals: dict[CodeType, CodeType] = {}


def remember_original(code: CodeType, original: CodeType) -> None:
    """A rewrite adds and removes no function, so the functions inside pair up in their order."""
    _originals[code] = original
    for pair in zip(_functions_in(code), _functions_in(original), strict=False):
        if len({(inner.co_name, inner.co_firstlineno) for inner in pair}) == 1:
            remember_original(*pair)


def _functions_in(code: CodeType) -> list[CodeType]:
    functions = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return sorted(functions, key=lambda function: function.co_firstlineno)


def original_of(code: CodeType) -> CodeType:
    return _originals.get(code, code)


def frame_as_written(frame: FrameType) -> Any:
    """Returns what `executing` needs on Python 3.10, where it compares bytecode with the source."""
    original = original_of(frame.f_code)
    if original is frame.f_code or sys.version_info >= (3, 11):
        return frame
    ours, theirs = (_instructions(code, frame.f_lineno) for code in (frame.f_code, original))
    matcher = difflib.SequenceMatcher(None, [*ours.values()], [*theirs.values()], autojunk=False)
    offsets = {
        [*ours][block.a + number]: [*theirs][block.b + number]
        for block in matcher.get_matching_blocks()
        for number in range(block.size)
    }
    if (offset := offsets.get(frame.f_lasti)) is None:
        return frame
    return SimpleNamespace(
        f_code=original, f_lasti=offset, f_lineno=frame.f_lineno, f_globals=frame.f_globals
    )


def _instructions(code: CodeType, line: int) -> dict[int, tuple[str, object]]:
    """Returns one line's instructions by offset, each in a form that a rewrite leaves the same."""
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    return {
        each.offset: (each.opname, "" if "JUMP" in each.opname else each.argrepr or each.arg)
        for each in dis.get_instructions(code)
        if any(each.offset in span for span in spans)
    }
