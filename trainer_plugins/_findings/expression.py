"""The expressions on a faulty line, and edits to them."""

import ast
import linecache
from typing import Any, NamedTuple

import executing

from .._base.frames import package_of
from .edit import Edit
from .site import Site


class Expression(NamedTuple):
    """A node in a file. With `item`, it stands for one item of the list that the node gives."""

    file: str
    node: ast.expr
    item: int | None = None

    def __str__(self) -> str:
        text = _as_atom(self.node, ast.unparse(self.node))
        return text if self.item is None else f"{text}[{self.item}]"

    def followed_by(self, suffix: str, *, safe: bool) -> Edit:
        """The edit that appends a call such as ".cpu()"."""
        atom = _as_atom(self.node, "{}")
        if self.item is None:
            return self.inside(atom + suffix, safe=safe)
        return self.inside(f"[item{suffix} for item in {atom}]", safe=False)

    def inside(self, template: str, *, safe: bool) -> Edit:
        """The edit that puts the node, as the user spelt it, at the first "{}" of `template`."""
        node: Any = self.node
        lines = linecache.getlines(self.file)[node.lineno - 1 : node.end_lineno]
        # ast counts columns in UTF-8 bytes.
        column = len(lines[0].encode()[: node.col_offset].decode())
        end_column = len(lines[-1].encode()[: node.end_col_offset].decode())
        text = "".join([*lines[:-1], lines[-1][:end_column]])[column:]
        span = node.lineno, column, node.end_lineno, end_column
        is_users = package_of(self.file) is None
        return Edit(self.file, *span, template.replace("{}", text, 1), safe and is_users)


def _as_atom(node: ast.expr, text: str) -> str:
    is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return text if is_atom else f"({text})"


def running_node(site: Site) -> ast.AST | None:
    """The node that `site` is executing, or None if its source is gone or has changed."""
    frame = site.frame()
    return frame and executing.Source.executing(frame).node


def called_function(site: Site) -> Expression | None:
    """`self.teacher` for `self.teacher(x)`."""
    node = running_node(site)
    return Expression(site.code.co_filename, node.func) if isinstance(node, ast.Call) else None


def first_argument(site: Site, prefixes: tuple[str, ...]) -> tuple[str, Expression] | None:
    """The name of the function called at `site`, if it has such a prefix, and its argument."""
    node = running_node(site)
    if not isinstance(node, ast.Call) or not node.args or isinstance(node.args[0], ast.Starred):
        return None
    name = ast.unparse(node.func).rpartition(".")[2]
    argument = Expression(site.code.co_filename, node.args[0])
    return (name, argument) if name.startswith(prefixes) else None


def returned_values(site: Site) -> list[Expression]:
    """What the function defined at `site` returns. Of a tuple, the first item."""
    source = executing.Source.for_filename(site.code.co_filename)
    lines = {line for _, _, line in site.code.co_lines() if line}
    statements = {node for line in lines for node in source.statements_at_line(line)}
    values = [node.value for node in statements if isinstance(node, ast.Return) and node.value]
    return [
        Expression(site.code.co_filename, first)
        for value in sorted(values, key=lambda value: value.lineno)
        for first in _first_items(value)
    ]


def _first_items(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):  # as in `(loss, outputs) if return_outputs else loss`
        return _first_items(node.body) + _first_items(node.orelse)
    return node.elts[:1] if isinstance(node, ast.Tuple) else [node]
