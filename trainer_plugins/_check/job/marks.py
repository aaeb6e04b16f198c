"""Reads an error, and the user's line at which it arose, for the marks of a shortened run."""

import ast
import glob
import keyword
import os
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from types import FrameType

import executing

from ..._base.frames import locals_of, package_of
from ..._findings.site import source_line
from . import later
from .later import questions
from .later.expressions import sources_in, value_in, value_of_variable

Entry = tuple[FrameType, int] | None  # of a traceback
_A_FIGURE = re.compile(r"(acc|accuracy|loss|score|metric|f1|step|epoch)$")
_A_LATER_EVENT = re.compile("on_(epoch_end|evaluate|save|log)")
_A_LATER_FILE = re.compile(r"(?i)(checkpoint|ckpt|step|epoch|iter)\w*?[-_=]?\d+|\bbest|_best")


def users_frame(error: BaseException) -> Entry:
    stack = list(traceback.walk_tb(error.__traceback__))
    return next((e for e in stack[::-1] if package_of(e[0].f_code.co_filename) is None), None)


def arose_in_our_reader(error: BaseException) -> bool:
    """What reads and steers loops runs no code of the job's. A step counter computes for it."""
    names = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__))
    return any(name.startswith(later.__name__) and name != questions.__name__ for name in names)


def words_on_the_line(entry: Entry) -> list[str]:
    """Names, with the attributes that follow them."""
    line = source_line(entry[0].f_code.co_filename, entry[1]) if entry else ""
    return re.findall(r"\b[^\W\d]\w*(?:\.[^\W\d]\w*)*", line)


def counts_on_the_line(entry: Entry) -> Iterator[int]:
    words = [word.split(".") for word in words_on_the_line(entry)]
    variables = {".".join(w[: n + 1]) for w in words for n in range(1 + (w[0] == "self"))}
    for variable in variables - {*keyword.kwlist}:
        value = entry and value_of_variable(entry[0], variable)
        if type(value) is int:
            yield value
        elif isinstance(value, list | deque) or (
            isinstance(value, Sized) and getattr(value, "shape", None)
        ):
            yield len(value)


def reads_text(entry: Entry) -> bool:
    words = "completion|response|generat|decoded|answer|pred"
    return entry is not None and any(re.search(words, name) for name in locals_of(entry[0]))


def misses_one_of_a_series(error: BaseException) -> bool:
    """Whether a file is there whose name differs from the missing one's only in a number."""
    patterns = ((path, re.sub(r"\d+", "[0-9]*", path.name)) for path, _ in _missing(error))
    return any(
        name != path.name and glob.glob(name, root_dir=path.parent) for path, name in patterns
    )


def _missing(error: BaseException) -> Iterator[tuple[Path, Path]]:
    """Each path that it did not find, with the first part of it that is not there."""
    text = str(error)
    if isinstance(error, OSError) or re.search("(?i)find|found|repo id", text):
        for path in map(Path, re.findall(r"[^\s'\"`]*(?:/|\.\w|-\d)[^\s'\"`]*", text[:2000])):
            parts = (part for part in (*reversed(path.parents), path) if not os.path.exists(part))
            if first := next(parts, None):
                yield path, first


def names_a_later_file(error: BaseException) -> bool:
    """Whether what is missing has a name such as checkpoint-500."""
    return any(_A_LATER_FILE.search(first.name) for _, first in _missing(error))


def left_to_a_branch(error: BaseException, entry: Entry) -> str | None:
    """A variable or a file that it lacks, and that an `if` on some step or score would make."""
    lacking = [*_lacking(error, entry, _is_a_branch_on_a_figure)]
    if entry and (paths := {path for path, _ in _missing(error)}):
        calls = (n for n in _skipped(entry, _is_a_branch_on_a_figure) if isinstance(n, ast.Call))
        read = _read(entry)
        for argument in (argument for call in calls for argument in call.args):
            value = value_in(entry[0], argument)
            is_the_file = isinstance(value, str | Path) and Path(value) in paths
            if is_the_file or (isinstance(argument, ast.Call) and ast.unparse(argument) in read):
                lacking.append(argument)
    return next(map(ast.unparse, lacking), None)


def _is_a_branch_on_a_figure(node: ast.AST) -> bool:
    """Not one on a rank or a setting, which goes the same way in a run of any length."""
    if not isinstance(node, ast.If) or not re.search(r"[<>%]|== \d", ast.unparse(node.test)):
        return False
    changing, outer = set[str](), node
    while outer := getattr(outer, "parent", None):  # type: ignore[assignment]
        if isinstance(outer, ast.For | ast.While):
            changing |= {ast.unparse(v) for v in map(_filled_by, ast.walk(outer)) if v}
    return any(s in changing or _A_FIGURE.search(s) for s in sources_in(node.test))


def is_left_to_an_event(error: BaseException, entry: Entry) -> bool:
    """Whether it lacks an attribute that a callback sets when it hears of something else."""

    def is_an_event(node: ast.AST) -> bool:
        return isinstance(node, ast.FunctionDef) and bool(_A_LATER_EVENT.fullmatch(node.name))

    return any(isinstance(v, ast.Attribute) for v in _lacking(error, entry, is_an_event))


def _lacking(
    error: BaseException, entry: Entry, may_be_skipped: Callable[[ast.AST], bool]
) -> Iterator[ast.expr]:
    """The variables on the error's line that are unset or empty, and that such code fills."""
    if entry is None:
        return
    may_be_unset = isinstance(error, NameError | AttributeError) or "None" in str(error)
    may_be_empty = isinstance(error, LookupError | ZeroDivisionError) or "empty" in str(error)
    read = _read(entry)
    for node in map(_filled_by, _skipped(entry, may_be_skipped)):
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in read:
            value = value_in(entry[0], node)
            is_empty = isinstance(value, list | dict | deque | int) and not value
            if (value is None and may_be_unset) or (is_empty and may_be_empty):
                yield node


def _read(entry: tuple[FrameType, int]) -> set[str]:
    statements = executing.Source.for_frame(entry[0]).statements_at_line(entry[1])
    return {source for statement in statements for source in sources_in(statement)}


def _skipped(
    entry: tuple[FrameType, int], may_be_skipped: Callable[[ast.AST], bool]
) -> Iterator[ast.AST]:
    """All that is inside such code in that file, unless the error arose there."""
    tree = executing.Source.for_frame(entry[0]).tree
    for holder in filter(may_be_skipped, ast.walk(tree) if tree else ()):
        if not holder.lineno <= entry[1] <= holder.end_lineno:  # type: ignore[attr-defined]
            yield from ast.walk(holder)


def _filled_by(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Subscript(holder, _, ast.Store()) | ast.Attribute(holder, "append" | "extend"):
            return holder
        case ast.Name(_, ast.Store()) | ast.Attribute(_, _, ast.Store()):
            return node
    return None


def tests_a_figure(error: BaseException, entry: Entry) -> bool:
    """As in `assert accuracy > 0.9`, and in `if loss > 1: raise ...`."""
    if entry is None or list(traceback.walk_tb(error.__traceback__))[-1][0] is not entry[0]:
        return False
    line, before = (source_line(entry[0].f_code.co_filename, entry[1] - n) for n in (0, 1))
    if line.startswith("raise"):
        line = before
    elif not re.match(r"assert\b|if\b.*:\s*raise\b", line):
        return False
    figures = r"(?i)acc|loss|score|metric|f1|perplexity|ppl|reward|bleu|rouge|step|epoch"
    return bool(re.search(r"[<>]|==", line) and re.search(figures, line) and "%" not in line)
