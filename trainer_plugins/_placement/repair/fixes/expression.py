"""Cuts an expression's text out of the user's file, and builds edits to it."""

import ast
import linecache
import re
from typing import Any, NamedTuple

import executing

from trainer_plugins._core.findings.edit import Edit
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import package_of


class Expression(NamedTuple):
    """A node in a file of the user's. No edit of it changes the number of lines."""

    file: str
    node: Any

    def _span(self, node: Any) -> tuple[int, int, int, int]:
        first, last = (linecache.getline(self.file, n) for n in (node.lineno, node.end_lineno))
        # ast counts columns in UTF-8 bytes.
        column = len(first.encode()[: node.col_offset].decode())
        end_column = len(last.encode()[: node.end_col_offset].decode())
        return node.lineno, column, node.end_lineno, end_column

    def _between(self, line: int, column: int, end_line: int, end_column: int) -> str:
        lines = linecache.getlines(self.file)[line - 1 : end_line]
        return "".join([*lines[:-1], lines[-1][:end_column]])[column:]

    def text(self) -> str:
        """Returns the node's source, as the user spelt it."""
        return self._between(*self._span(self.node))

    def atom(self) -> str:
        is_atom = isinstance(self.node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
        return self.text() if is_atom else f"({self.text()})"

    def replaced_by(self, text: str) -> Edit:
        return Edit(self.file, *self._span(self.node), text, package_of(self.file) is None)

    def followed_by(self, suffix: str) -> Edit:
        return self.replaced_by(self.atom() + suffix)

    def appending(self, suffix: str) -> Edit:
        """Inserts `suffix` after the node, and so leaves room for another edit inside it."""
        end = self._span(self.node)[2:]
        return Edit(self.file, *end, *end, suffix, package_of(self.file) is None)

    def ending_in(self, receiver: object, suffix: str) -> Edit:
        """Replace the method call that follows `receiver`."""
        head = self._between(*self._span(self.node)[:2], *self._span(receiver)[2:])
        closing = re.match(r"[\s)]*", tail := self.text()[len(head) :])[0]  # type: ignore[index]
        if "\n" in tail[len(closing) :]:
            return self.followed_by(suffix)
        return self.replaced_by(head + closing + suffix)

    def with_last_argument(self, last: object, argument: str) -> Edit | None:
        head = self._between(*self._span(self.node)[:2], *self._span(last)[2:])
        tail = self.text()[len(head) :]
        is_bracketed = re.sub("#.*", "", tail).count(")") > 1 or isinstance(last, ast.GeneratorExp)
        return None if is_bracketed else self.replaced_by(f"{head}, {argument}{tail}")


def returned_values(site: Site) -> list[Expression]:
    """What the function defined at `site` returns. Of a tuple, the first item."""
    source = executing.Source.for_filename(site.file)
    lines = {line for _, _, line in site.code.co_lines() if line}
    statements = {node for line in lines for node in source.statements_at_line(line)}
    values = [node.value for node in statements if isinstance(node, ast.Return) and node.value]
    firsts = [f for value in sorted(values, key=lambda v: v.lineno) for f in _first_items(value)]
    # A call or a name that is returned for both values of return_outputs may be a tuple.
    is_unsplit = "return_outputs" in site.code.co_varnames and firsts == values
    if is_unsplit and any("return_outputs" in ast.unparse(value) for value in values):
        return []
    return [Expression(site.file, first) for first in firsts]


def _first_items(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):  # as in `(loss, outputs) if return_outputs else loss`
        return _first_items(node.body) + _first_items(node.orelse)
    return node.elts[:1] if isinstance(node, ast.Tuple) else [node]
