"""Applies edits to a script or a notebook, and changes no other byte."""

import difflib
import io
import json
import os
import re
import shutil
import tokenize
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from trainer_plugins._core.files import replacing
from trainer_plugins._core.findings.edit import Edit

from ...launch.notebook import notebook_of

_LINE_END = re.compile(r"\r\n|\r|\n")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def path_of(edit: Edit) -> Path:
    return Path(notebook_of(edit.file) or edit.file).resolve()


def overlap(one: Edit, other: Edit) -> bool:
    (start, end), (other_start, other_end) = _span(one), _span(other)
    return one != other and one.file == other.file and start < other_end and other_start < end


def _span(edit: Edit) -> tuple[tuple[int, int], tuple[int, int]]:
    return (edit.line, edit.column), (edit.end_line, edit.end_column)


def edited(path: Path, content: bytes, edits: Iterable[Edit]) -> bytes:
    """Raises ValueError or SyntaxError if the edits do not fit."""
    if path.suffix == ".ipynb":
        return _edited_notebook(content, edits)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    result = "".join(_edited_lines(content.decode(encoding), edits)).encode(encoding)
    compile(result, str(path), "exec", dont_inherit=True)
    return result


def _edited_lines(text: str, edits: Iterable[Edit]) -> list[str]:
    lines = io.StringIO(text, newline="").readlines()
    for edit in sorted(set(edits), key=_span, reverse=True):
        old = lines[edit.line - 1 : edit.end_line]
        if re.search(r"(^|=)\s*%time\s", old[0]):
            raise ValueError("a line under %time has other columns")
        ends = [*_LINE_END.findall("".join(old[:-1])), ""]
        parts = zip(edit.replacement.split("\n"), ends, strict=True)
        new = old[0][: edit.column] + "".join(map("".join, parts)) + old[-1][edit.end_column :]
        lines[edit.line - 1 : edit.end_line] = io.StringIO(new, newline="").readlines()
    return lines


def _edited_notebook(content: bytes, edits: Iterable[Edit]) -> bytes:
    by_cell = defaultdict(list)
    for edit in edits:
        by_cell[int(edit.file.rpartition(" ")[2])].append(edit)
    text, position = content.decode(), 0
    for number, cell in enumerate(json.loads(content)["cells"], start=1):
        for key in re.compile(r'"source"\s*:\s*').finditer(text, position):
            source, position = json.JSONDecoder().raw_decode(text, key.end())
            if source == cell["source"]:
                break
        if number in by_cell:
            lines = _edited_lines("".join(source), by_cell[number])
            new = _with_lines(text[key.end() : position], lines)
            text, position = text[: key.end()] + new + text[position:], key.end() + len(new)
    return text.encode()


def _with_lines(source: str, lines: list[str]) -> str:
    """A cell's source in JSON, as one string or as a list of lines, with other lines."""
    pieces = iter(lines if len(_JSON_STRING.findall(source)) > 1 else ["".join(lines)])

    def replace(old: re.Match[str]) -> str:
        is_same = json.loads(old[0]) == (new := next(pieces, ""))
        return old[0] if is_same else json.dumps(new, ensure_ascii=old[0].isascii())

    result = _JSON_STRING.sub(replace, source)
    if "".join(json.loads(result)) != "".join(lines):
        raise ValueError("the cell's source is not split into lines")
    return result


def replace_content(path: Path, old: bytes, new: bytes) -> None:
    """Raises OSError if the file no longer holds `old`. Atomic, unless it must stay one file."""
    status = path.stat()
    if status.st_nlink > 1 or (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
        with path.open("r+b") as file:
            _require(file.read(), old)
            file.seek(0)
            file.write(new)
            file.truncate()
        return
    with replacing(path) as draft:
        draft.write_bytes(new)
        os.chown(draft, -1, status.st_gid)  # a folder may hand down another group
        shutil.copystat(path, draft)
        os.utime(draft)
        _require(path.read_bytes(), old)  # last, since an editor may save at any time


def _require(content: bytes, expected: bytes) -> None:
    if content != expected:
        raise OSError("it has changed meanwhile")


def patch(name: str, old: bytes, new: bytes) -> bytes:
    before, after = (io.BytesIO(content).readlines() for content in (old, new))
    names = (os.fsencode(f"{side}/{name.lstrip('/')}") for side in "ab")
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, next(names), next(names))
    unended = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)
