"""Rewrites the user's syntax trees as they load, so that `Steering` hears what the code does.

Each change adds a call of one of its methods, and alters no value by itself. Every node keeps its
position, so tracebacks and `inspect.getsource` show the code as it was written.
"""

import ast
from collections.abc import Mapping
from typing import Any

from trainer_plugins._core.findings.finding import short_path
from trainer_plugins._core.syntax import called, lines_of

from .exits import span_of
from .reading import has_exit
from .recurrences import formula_of, root_of

HOOKS = "__trainer_plugins__"  # the built-in name under which the code finds the steering
_COUNTING = f"{HOOKS}.counting"
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod)
_IF_BEHIND = "if {hooks}.is_behind({key}, {name}, {name!r}):"
_IF_A_NUMBER = "if {hooks}.is_a_number({name}):"
_LOOKUPS = ("bisect", "bisect_left", "bisect_right", "searchsorted")
_PERIODIC = (ast.Mod, ast.FloorDiv)
_READING_WHOLE = ("sum", "fsum", "mean", "fmean", "min", "max", "list", "tuple", "extend")
_LONGEST_QUOTE = 80  # letters of a test


def rewrite(tree: ast.Module, file: str, watched: Mapping[int, int]) -> ast.Module:
    """`watched` has the lines at which earlier runs failed, each with the number of its error."""
    nodes = list(ast.walk(tree))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    errors: dict[ast.AST, list[int]] = {}
    for error, line in watched.items():
        holders = (n for n in nodes[::-1] if isinstance(n, ast.stmt) and line in lines_of(n))
        if (statement := next(holders, None)) is not None:
            # A run gets past a `raise` by not coming to it.
            is_guarded = isinstance(statement, ast.Raise) and isinstance(parents[statement], ast.If)
            errors.setdefault(parents[statement] if is_guarded else statement, []).append(error)
    return ast.fix_missing_locations(_Rewriter(file, errors).visit(tree))


class _Rewriter(ast.NodeTransformer):
    """A method reads its node's source before it visits the children, which changes them."""

    def __init__(self, file: str, errors: dict[ast.AST, list[int]]) -> None:
        self._file, self._errors, self._function = file, errors, "<module>"
        self._tests: set[ast.AST] = set()  # the expressions of which only the truth is used
        self._compared: set[ast.AST] = set()  # the arithmetic that a comparison's formula holds
        self._read_whole: set[ast.AST] = set()  # the arguments of calls such as `sum()`

    def visit(self, node: ast.AST) -> Any:
        if node in self._tests and isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            # `while steps_left:` compares a count with 0.
            site = self._site(node, "v[0] != 0", (ast.unparse(node),))
            return _hook("see_truth", node, site, super().visit(node))
        new = super().visit(node)
        if node not in self._errors:
            return new
        return _within(_hook("watching", node, tuple(self._errors[node])), new)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._function = self._function, f"{node.name}:{node.lineno}"
        self.generic_visit(node)
        self._function = outer
        return node

    def _loop_site(self, loop: Any, head: ast.expr | None, target: ast.expr | None) -> object:
        """The fields of a `LoopSite`, or None for a loop that cannot train or is a generator's."""
        inside = list(ast.walk(loop))
        kinds = set(map(type, inside))
        if ast.Call not in kinds or kinds & {ast.Yield, ast.YieldFrom}:
            return None
        while isinstance(target, ast.Tuple) and target.elts:
            target = target.elts[0]
        bound = {n.id for n in inside if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        sources = (ast.unparse(part) if part else "" for part in (head, target))
        lines = lines_of(loop)
        traits = has_exit(inside), bool(kinds & {ast.Await, ast.AsyncFor, ast.AsyncWith})
        return self._file, lines[0], lines[-1], *sources, tuple(sorted(bound)), *traits

    def visit_For(self, node: ast.For) -> ast.AST:
        if not (site := self._loop_site(node, node.iter, node.target)):
            return self.generic_visit(node)
        name = self._name_of(f"`for {ast.unparse(node.target)} in ", node.iter)
        self.generic_visit(node)
        node.iter = _reaching(_hook("each", node.iter, site, node.iter), name)
        _take(node.body, name)
        return node

    def visit_AsyncFor(self, node: ast.AsyncFor) -> ast.AST:
        """It is steered as a `while` is, for its items have no index to raise."""
        site = self._loop_site(node, None, None)
        self.generic_visit(node)
        if not site:
            return node
        has_ended = ast.UnaryOp(ast.Not(), _hook("goes_on", node.iter, site))
        node.body.insert(0, ast.copy_location(ast.If(has_ended, [ast.Break()], []), node.iter))
        return _within(_hook("loop", node.iter, site), node)

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> ast.AST:
        first = node.generators[0]
        is_lazy = isinstance(node, ast.GeneratorExp) and node not in self._read_whole
        can_end = not (first.is_async or is_lazy)
        site = self._loop_site(node, first.iter, first.target) if can_end else None
        self.generic_visit(node)
        first.iter = _hook("each", first.iter, site, first.iter) if site else first.iter
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_While(self, node: ast.While) -> ast.AST:
        if not (site := self._loop_site(node, None, None)):
            return self.generic_visit(node)
        name = self._name_of("`while ", node.test)
        self._tests.add(node.test)
        self.generic_visit(node)
        goes_on = _hook("goes_on", node.test, site)
        node.test = _joined(ast.And(), goes_on, _reaching(node.test, name))
        _take(node.body, name)
        return _within(_hook("loop", node.test, site), node)

    def _name_of(self, opening: str, test: ast.expr | ast.pattern) -> str:
        quote = ast.unparse(test)
        quote = quote if len(quote) <= _LONGEST_QUOTE else f"{quote[:_LONGEST_QUOTE]}..."
        return f"{opening}{quote}` at {short_path(self._file)}:{test.lineno}"

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        names = {"body": self._name_of("`if ", node.test)}
        is_an_elif = isinstance(node, ast.If) and [*map(type, node.orelse)] == [ast.If]
        if node.orelse and not is_an_elif:
            names["orelse"] = f"the other side of {names['body']}"
        self._tests.add(node.test)
        self.generic_visit(node)
        node.test = _reaching(node.test, *names.values())
        for side, name in names.items():
            if isinstance(code := getattr(node, side), list):
                _take(code, name)
            else:
                setattr(node, side, _joined(ast.Or(), _hook("take", code, name), code))
        return node

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """Outside a test, the last operand of `a and b()` is a branch."""
        last, name = node.values[-1], self._name_of("`", node)
        self._tests.update(node.values if node in self._tests else node.values[:-1])
        self.generic_visit(node)
        if isinstance(last, ast.Call) and node not in self._tests:
            node.values[0] = _reaching(node.values[0], name)
            node.values[-1] = _joined(ast.Or(), _hook("take", last, name), node.values[-1])
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            self._tests.add(node.operand)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """`step % 100` and `step // 100` lead somewhere new once they become or stop being 0."""
        if node in self._compared:
            self._compared.update((node.left, node.right))
        elif isinstance(node.op, _PERIODIC):
            self._compared.add(node)
            return self._observed(node, [self.visit(node), ast.Constant(0)], ast.NotEq())[0]
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """`saved[:-3]` stops being empty where `len(saved) > 3` turns."""
        self.generic_visit(node)
        match node.slice:
            case ast.Slice(None, ast.UnaryOp(ast.USub()) as end, None):
                site = self._site(node, "v[0] + v[1] > 0", ("", ""))
                node.value = _hook("see_length", node.value, site, node.value)
                node.slice.upper = _hook("see", end, site, 1, end)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self._read_whole.update(node.args[:1] if called(node) in _READING_WHOLE else ())
        is_computed = not any(isinstance(first, ast.Constant) for first in node.args[:1])
        match node:
            case ast.Call(_, [ast.Starred(), *_] | [_, ast.Starred(), *_]):
                self.generic_visit(node)
            case ast.Call(ast.Name("divmod"), [left, right]):
                remainder = self.visit(ast.copy_location(ast.BinOp(left, ast.Mod(), right), node))
                node.args = [remainder.left, remainder.right]
            case ast.Call(ast.Attribute(table, "get") as method, [key, *_]) if is_computed:
                method.value, node.args[0] = self._looking_up(node, table, key)
            case ast.Call(_, [table, key, *_]) if called(node) in _LOOKUPS:
                node.args[:2] = self._looking_up(node, table, key)
            case _:
                self.generic_visit(node)
        return node

    def _looking_up(self, node: ast.Call, table: ast.expr, key: ast.expr) -> list[ast.expr]:
        """`events.get(step)` and `bisect(milestones, step)` turn where `step in ...` does."""
        site = self._site(node, "isin(v[1], v[0])", (ast.unparse(table), ast.unparse(key)))
        node.keywords = [*map(self.visit, node.keywords)]
        node.args = [part if part in (table, key) else self.visit(part) for part in node.args]
        return [_hook("see", x, site, n, self.visit(x)) for n, x in enumerate((table, key))]

    def visit_Match(self, node: ast.Match) -> ast.AST:
        """Each `case` is a branch, and one with a number compares the subject with that."""
        names = [self._name_of("`case ", case.pattern) for case in node.cases]
        parts = (part for case in node.cases for part in ast.walk(case.pattern))
        numbers = [n for n in parts if isinstance(n, ast.Constant) and type(n.value) is int]
        node.subject = self.visit(node.subject)
        for number in numbers:
            node.subject = self._observed(number, [node.subject, number], ast.Eq())[0]
        node.subject = _reaching(node.subject, *names)
        for case, name in zip(node.cases, names, strict=True):
            self.generic_visit(case)
            _take(case.body, name)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self._compared.update((node.left, *node.comparators))
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        for number, operator in enumerate(node.ops):
            if not isinstance(operator, ast.Is | ast.IsNot):
                pair = slice(number, number + 2)
                operands[pair] = self._observed(node, operands[pair], operator)
        node.left, *node.comparators = operands
        return node

    def _observed(self, node: Any, pair: list[ast.expr], operator: ast.cmpop) -> list[ast.expr]:
        """Hands each variable of a comparison to `see`, with a formula that calls them v[n]."""
        variables: list[ast.expr] = []

        def formula(part: ast.expr) -> str:
            if isinstance(part, ast.BinOp) and isinstance(part.op, _ARITHMETIC):
                left, right = (ast.Name(formula(side)) for side in (part.left, part.right))
                return f"({ast.unparse(ast.BinOp(left, part.op, right))})"
            if isinstance(part, ast.Constant) and isinstance(part.value, int | float):
                return ast.unparse(part)
            variables.append(part)
            return f"v[{len(variables) - 1}]"

        def observe(part: ast.expr) -> ast.expr:
            if part in variables:
                call = _hook("see", part, site, number := variables.index(part), part)
                vars(call)["source"] = names[number]
                return call
            if isinstance(part, ast.BinOp):
                part.left, part.right = observe(part.left), observe(part.right)
            return part

        left, right = map(formula, pair)
        if any(isinstance(getattr(part, "value", 0), str | bytes) for part in pair):
            return pair
        text = ast.unparse(ast.Compare(ast.Name(left), [operator], [ast.Name(right)]))
        if isinstance(operator, ast.In | ast.NotIn):
            text = f"isin({left}, {right}) == {isinstance(operator, ast.In)}"
        names = tuple(getattr(part, "source", None) or ast.unparse(part) for part in variables)
        site = self._site(node, text, names)
        return [*map(observe, pair)]

    def _site(self, node: ast.expr, formula: str, names: tuple[str, ...]) -> object:
        """The fields of a comparison's `Site`."""
        return self._file, span_of(node), formula, names

    def visit_AugAssign(self, node: ast.AugAssign) -> object:
        return self._setting(node, [(node.target, ast.BinOp(node.target, node.op, node.value))])

    def visit_Assign(self, node: ast.Assign) -> object:
        pairs = [(node.targets[0], node.value)] if len(node.targets) == 1 else []
        match node.targets, node.value:
            case [ast.Tuple(targets)], ast.Tuple(values) if len(targets) == len(values):
                pairs = [*zip(targets, values, strict=True)]
            case [target], ast.BinOp(ast.BinOp(left, ast.Add()), ast.Mod(), size) as remainder:
                is_pure = all(called(part) in (None, "len") for part in ast.walk(size))
                if is_pure and ast.unparse(left) == ast.unparse(target):
                    return self._wrapping_around(node, target, remainder)
        return self._setting(node, pairs)

    def _setting(self, node: ast.stmt, pairs: list[tuple[ast.expr, ast.expr]]) -> object:
        """After `n, link = n * link.size, link.next`, there may be no `link.size` to read again."""
        parts = (part for part in ast.walk(node) if isinstance(part, ast.Attribute | ast.Subscript))
        after = [source for pair in pairs if (source := self._after_setting(*pair))]
        targets = {ast.unparse(target) for target, _ in pairs} if after else set()
        is_safe = not targets or targets.isdisjoint(ast.unparse(part.value) for part in parts)
        return self._followed(node, *after if is_safe else ())

    def _after_setting(self, target: ast.expr, value: ast.expr) -> str:
        match value:
            case ast.Call(ast.Name("next"), [ast.Name(counter)]):
                then = _IF_BEHIND + " {name} = {hooks}.skip({key}, {name}, {entry})"
                return self._making_up(target, then, counter)
            case ast.BinOp(left, ast.Add() | ast.Sub()) if ast.unparse(left) == ast.unparse(target):
                return self._making_up(target, _IF_BEHIND + " {name} += {hooks}.catch_up({key})")
        if (found := formula_of(target, value)) is None:
            return ""
        formula, operands = found
        entry = ", ".join([repr(formula), ast.unparse(target), *operands])
        then = _IF_A_NUMBER + " {name} = {hooks}.repeat(({key}, {line}), {name!r}, {entry})"
        return self._making_up(target, then, entry)

    def _wrapping_around(self, node: ast.Assign, target: ast.expr, remainder: ast.BinOp) -> object:
        """`end = (end + n) % size` is a count, and does something new when it passes the size."""
        then = _IF_BEHIND + " {name} = ({name} + {hooks}.catch_up({key})) % ({entry})"
        self._compared.add(remainder)
        after = self._making_up(target, then, ast.unparse(remainder.right))
        statements = self._followed(node, after)
        operands = [remainder.left, remainder.right]
        remainder.left, remainder.right = self._observed(remainder, operands, ast.GtE())
        return statements

    def visit_Expr(self, node: ast.Expr) -> object:
        after = ""
        match node.value:
            case ast.Call(ast.Attribute(ast.Subscript(table, entry), "append"), [_]) if _is_a_name(
                entry
            ):
                then = "{hooks}.fill_in({key}, {name}, {entry})"
                after = self._making_up(table, then, ast.unparse(entry))
            case ast.Call(ast.Attribute(target, "append"), [_]):
                after = self._making_up(target, "{hooks}.fill({key}, {name})")
            case ast.Call(ast.Attribute(target, "add_"), [ast.Constant()]):
                then = _IF_BEHIND + " {name}.add_({hooks}.catch_up({key}))"
                after = self._making_up(target, then)
        return self._followed(node, after)

    def _making_up(self, target: ast.expr, then: str, entry: str = "") -> str:
        """The source of a statement that makes up for skipped iterations in the target, if any."""
        if (root := root_of(target)) is None:
            return ""
        name = ast.unparse(target)
        key = repr(f"{self._file} {self._function} {name}")
        key = key if root is target else f"({key}, {HOOKS}.identity({root.id}))"
        return then.format(hooks=_COUNTING, key=key, name=name, entry=entry, line=target.lineno)

    def _followed(self, node: ast.stmt, *sources: str) -> object:
        added = [line for source in sources if source for line in ast.parse(source).body]
        for part in (part for line in added for part in ast.walk(line)):
            ast.copy_location(part, node)
        return [self.generic_visit(node), *added]


def _is_a_name(key: ast.expr) -> bool:
    """Whether it is a key such as `"loss"`, `name` or `f"val_{name}"`, which can be read again."""
    kinds = ast.Constant | ast.Name | ast.Load | ast.JoinedStr | ast.FormattedValue
    return all(isinstance(part, kinds) for part in ast.walk(key))


def _hook(name: str, at: ast.AST, *values: Any) -> ast.expr:
    method = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    arguments = [v if isinstance(v, ast.expr) else ast.Constant(v) for v in values]
    return ast.copy_location(ast.Call(method, arguments, []), at)


def _reaching(value: ast.expr, *branches: str) -> ast.expr:
    return _joined(ast.Or(), _hook("reach", value, branches), value)


def _take(body: list[ast.stmt], name: str) -> None:
    body.insert(0, ast.copy_location(ast.Expr(_hook("take", body[0], name)), body[0]))


def _joined(operator: ast.boolop, hook: ast.expr, value: ast.expr) -> ast.expr:
    return ast.copy_location(ast.BoolOp(operator, [hook, value]), value)


def _within(context: ast.expr, body: Any) -> ast.stmt:
    statements = body if isinstance(body, list) else [body]
    return ast.copy_location(ast.With([ast.withitem(context)], statements), statements[0])
