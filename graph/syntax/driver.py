"""Rewrites a function as a driver: its own statements, with a site ahead of each for a region.

A site may run the statements from there on natively, and then says at which one Python goes on. If
it does not, Python runs the statement as it is written, in the function's own frame. The variables
are cells, through which the sites read and set them.
"""

from __future__ import annotations

import ast
import builtins
import itertools
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple

from .jumps import RESULT
from .names import SCOPES, blocks_of, bound_by, walk
from .outline import ITEMS, SKIPPED, TRIPS, Outline, RegionExit
from .source import compiled, copied, function_node

#: The driver's free variables: a list of the sites, and one that says which are still asked.
SITES, IS_ON = "_tl_sites", "_tl_is_on"
_CELLS, _NEXT, _ITEM = "_tl_cells", "_tl_next", "_tl_item"
_OPERATIONS = ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
#: No region starts with one of these.
_NO_WORK = (
    *(ast.Try, ast.TryStar, ast.With, ast.Match, ast.ClassDef, ast.FunctionDef, ast.Raise),
    *(ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal, ast.Pass, ast.Break, ast.Continue),
)


class Role(Enum):
    """The kinds of site in a driver, which differ in how it calls them."""

    #: `site(cells)` runs the rest of a block, and gives a statement's number or a `RegionExit`.
    STATEMENTS = auto()
    #: `site(cells, items)` iterates over the trips of a loop that Python must run, or finish.
    LOOP = auto()
    #: `site(cells)` says whether it has computed an operand of a statement of Python's.
    EXPRESSION = auto()
    #: `site(function)` gives the driver of a function that a statement of Python's calls.
    CALLEE = auto()


class Point(NamedTuple):
    """The place of a site. `number` is that of its statement."""

    role: Role
    number: int
    node: Any


def points_of(outline: Outline, namespace: dict[str, Any]) -> list[Point]:
    """Returns the places in a function that get a site.

    Each node also gets the positions of its points, by role, in an attribute that its copies keep.
    """
    points = []
    for number, node in outline.statements.items() if outline.can_split else ():
        rest = walk(outline.statements[n] for n in outline.rest_of_block(number))
        has_work = any(
            isinstance(x, (*_OPERATIONS, ast.AugAssign, ast.For, ast.ListComp)) for x in rest
        )
        is_comment = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if has_work and not is_comment and not isinstance(node, _NO_WORK):
            points.append(Point(Role.STATEMENTS, number, node))
        if isinstance(node, ast.For | ast.While) and not node.orelse:
            points.append(Point(Role.LOOP, number, node))
        for root in _operands(node):
            is_whole = root is getattr(node, "value", None) and _only_binds(node)
            points += (Point(Role.EXPRESSION, number, x) for x in _formulas(root, is_whole))
            calls = (x for x in walk([root]) if isinstance(x, ast.Call))
            points += (
                Point(Role.CALLEE, number, call)
                for call in calls
                if _may_be_users(call.func, outline, namespace)
            )
    for position, point in enumerate(points):
        vars(point.node).setdefault("points", {})[point.role] = position
    return points


def _operands(node: ast.stmt) -> list[ast.expr]:
    """Returns the expressions that a statement evaluates itself, apart from its blocks."""
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    names = () if isinstance(node, SCOPES) else ("value", "test", "iter", "subject")
    return [part for name in names if (part := getattr(node, name, None))]


def _only_binds(node: ast.stmt) -> bool:
    """Whether the statement is native if its value is, so that the value needs no site."""
    targets = node.targets if isinstance(node, ast.Assign) else []
    is_simple = isinstance(node, ast.Assign | ast.Return | ast.Expr)
    return is_simple and all(isinstance(target, ast.Name) for target in targets)


def _formulas(node: ast.AST, is_skipped: bool = False) -> Iterator[ast.expr]:
    """Yields the subexpressions that have several operations, outermost first."""
    if isinstance(node, (*SCOPES, *_COMPREHENSIONS)):
        return
    parts = list(ast.walk(node))
    is_closed = not any(isinstance(x, ast.NamedExpr | ast.Yield | ast.YieldFrom) for x in parts)
    is_long = sum(isinstance(part, _OPERATIONS) for part in parts) > 1
    if is_closed and is_long and not is_skipped and isinstance(node, _OPERATIONS):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _formulas(child)


def _may_be_users(function: ast.expr, outline: Outline, namespace: dict[str, Any]) -> bool:
    """Whether a callee may be the user's function, and can safely be written twice in the code."""
    if isinstance(function, ast.Name):
        name = function.id
        return name in outline.variables or name in namespace or not hasattr(builtins, name)
    while isinstance(function, ast.Attribute | ast.Subscript):
        if any(isinstance(x, ast.Call) for x in ast.walk(getattr(function, "slice", ast.Pass()))):
            return False
        function = function.value
    is_super = isinstance(function, ast.Call) and getattr(function.func, "id", "") == "super"
    return is_super or isinstance(function, ast.Name)


def driver_code(outline: Outline, points: Sequence[Point], is_on: Sequence[bool]) -> CodeType:
    """Returns the code of a driver that has the sites which are on.

    A cell is slower than a plain variable, so a variable that no site needs stays plain, and an
    unused cell takes its position.
    """
    body = _Driver(outline, is_on).block(copied(outline.body), False, False)
    needed = {RESULT, ITEMS, TRIPS, SKIPPED}.union(
        *(_names_at(outline, point) for point in itertools.compress(points, is_on))
    )
    # A closure is sorted by name, and a trailing space keeps an unused cell in that position.
    names = [name if name in needed else f"{name} " for name in outline.variables]
    start = _parsed(
        f"{_NEXT} = 0; {RESULT} = {ITEMS} = {TRIPS} = {SKIPPED} = None\n"
        f"{_CELLS} = (lambda: ALL).__closure__\n"
        "if 0: UNUSED = 0",
        outline.body[0],
        ALL=ast.Tuple([ast.Name(name, ast.Load()) for name in names], ast.Load()),
        UNUSED=ast.Tuple([ast.Name(x, ast.Store()) for x in names if " " in x], ast.Store()),
    )
    node = ast.copy_location(function_node("_", outline.node.args, start + body), outline.node)
    return compiled(node, outline.code, (SITES, IS_ON))


def _names_at(outline: Outline, point: Point) -> set[str]:
    """Returns the variables that the region of a site may read or bind."""
    if point.role is Role.CALLEE:
        return set()
    numbers = outline.rest_of_block(point.number) if point.role is Role.STATEMENTS else []
    nodes = [outline.statements[number] for number in numbers] or [point.node]
    parts = (part for node in nodes for part in ast.walk(node))
    names = {part.id for part in parts if isinstance(part, ast.Name)} | bound_by(nodes)
    return set(outline.variables) if "super" in names else names | set(outline.code.co_cellvars)


def _parsed(source: str, like: ast.AST, **parts: ast.AST | Sequence[ast.AST]) -> list[Any]:
    """Parses statements at the position of `like`, with nodes for the names in `parts`."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            given = parts.get(getattr(node.value, "id", ""))
            return given if isinstance(given, list) else self.generic_visit(node)

    module = ast.parse(source)
    for part in ast.walk(module):
        if hasattr(part, "lineno"):
            ast.copy_location(part, like)
            vars(part).update(
                end_lineno=vars(part)["lineno"], end_col_offset=vars(part)["col_offset"]
            )
    return Filler().visit(module).body


class _Driver(ast.NodeTransformer):
    """Inserts the calls of the sites into a copy of a function's body."""

    def __init__(self, outline: Outline, is_on: Sequence[bool]) -> None:
        self._outline, self._is_on = outline, is_on

    def _site(self, node: ast.AST, role: Role) -> int | None:
        position = getattr(node, "points", {}).get(role)
        return position if position is not None and self._is_on[position] else None

    def block(self, body: list[ast.stmt], is_in_loop: bool, may_resume: bool) -> list[ast.stmt]:
        """Returns a block with its sites.

        With `may_resume`, Python can enter it at any statement.
        """
        result, may_skip = [], may_resume
        for node in body:
            number = self._outline.number_of(node)
            if (site := self._site(node, Role.STATEMENTS)) is not None:
                result += self._asking(site, node, number, is_in_loop)
                may_skip = True
            made = self._statement(node, number, is_in_loop, may_resume)
            if may_skip and not isinstance(node, ast.Global | ast.Nonlocal):
                made = _parsed(f"if {_NEXT} <= {self._outline.last[number]}: BODY", node, BODY=made)
            result += made
        return result

    def _asking(self, site: int, node: ast.stmt, number: int, is_in_loop: bool) -> list[ast.stmt]:
        """Returns the statement that calls a site, and makes the jump that its region ends with."""
        asks = f"{_NEXT} <= {number} and {IS_ON}[{site}] and ({_NEXT} := {SITES}[{site}]({_CELLS}))"
        jumps = [
            f"if {_NEXT} == {RegionExit.BREAK}: break",
            f"if {_NEXT} == {RegionExit.CONTINUE}: continue",
        ]
        lines = [f"if {asks} < 0:", *jumps * is_in_loop, f"return {RESULT}"]
        return _parsed("\n    ".join(lines), node)

    def _statement(self, node: Any, number: int, is_in_loop: bool, may_resume: bool) -> list[Any]:
        if isinstance(node, SCOPES):
            return [node]
        for name in "value", "test", "iter", "subject":
            if part := getattr(node, name, None):
                setattr(node, name, self.visit(part))
        for item in getattr(node, "items", ()):
            item.context_expr = self.visit(item.context_expr)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, is_in_loop)
        is_entered = may_resume and isinstance(node, ast.If)
        if is_entered:
            last = self._outline.last[self._outline.number_of(node.body[-1])]
            test = f"{_NEXT} <= {last} if {_NEXT} > {number} else TEST"
            node.test = _parsed(test, node, TEST=node.test)[0].value
        for inner in blocks_of(node):
            inner[:] = self.block(inner, is_in_loop, is_entered)
        return [node]

    def _loop(self, node: Any, is_in_loop: bool) -> list[ast.stmt]:
        site = self._site(node, Role.LOOP)
        body = self.block(node.body, True, site is not None)
        if site is None:
            is_guarded = any(getattr(x, "id", "") == _NEXT for x in walk(body))
            node.body = _parsed(f"{_NEXT} = 0", node) * is_guarded + body
            node.orelse = self.block(node.orelse, is_in_loop, False)
            return [node]
        if isinstance(node, ast.For):
            binding = ast.Assign([node.target], ast.Name(_ITEM, ast.Load()))
            start, items = [ast.copy_location(binding, node.target)], node.iter
        else:
            start, items = _parsed("if not TEST: break", node, TEST=node.test), ast.Constant(None)
        source = (
            f"for {_NEXT}, {_ITEM} in {SITES}[{site}]({_CELLS}, ITEMS):\n"
            f"    if not {_NEXT}: START\n"
            f"    elif {_NEXT} < 0: return {RESULT}\n"
            "    BODY"
        )
        return _parsed(source, node, ITEMS=items, START=start, BODY=body)

    def visit(self, node: Any) -> Any:
        if isinstance(node, SCOPES):
            return node
        formula, callee = (self._site(node, role) for role in (Role.EXPRESSION, Role.CALLEE))
        self.generic_visit(node)
        if callee is not None:
            source = f"{SITES}[{callee}](FIRST) if {IS_ON}[{callee}] else SECOND"
            parts = {"FIRST": copied(node.func), "SECOND": node.func}
            node.func = _parsed(source, node, **parts)[0].value
        if formula is None:
            return node
        source = f"{RESULT} if {IS_ON}[{formula}] and {SITES}[{formula}]({_CELLS}) else VALUE"
        return _parsed(source, node, VALUE=node)[0].value
