"""Numbers a function's statements, and compiles any run of them as the code of a region."""

from __future__ import annotations

import ast
import re
from collections.abc import Container, Iterator, Sequence
from enum import IntEnum
from types import CodeType
from typing import Any, NamedTuple

from .jumps import RESULT, Leave
from .names import SCOPES, VariableLiveness, blocks_of, bound_by, walk
from .rewriting import EXIT, parameters_of, region_code
from .source import Definition, body_of, compiled, copied, function_node

#: Variables that a driver has besides its function's. A loop's region takes the items that are
#: left, and gives the number of trips that it has begun.
ITEMS, TRIPS, SKIPPED = "_tl_items", "_tl_trips", "_tl_skipped"
#: The built-ins that show a frame's variables, among which a driver's own would be.
_INTROSPECTIVE = {"locals", "vars", "dir", "eval", "exec", "breakpoint"}
_FRAME_BOUND = ast.Yield, ast.YieldFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_FRAME_NAMES = "super", "UnboundLocalError"


class RegionExit(IntEnum):
    """The jump that has ended a region. Other exits are the number of the next statement."""

    RETURN = -1
    BREAK = -2
    CONTINUE = -3


class RegionCode(NamedTuple):
    """Converted code whose free variables are the driver's. It returns where Python goes on."""

    code: CodeType
    #: The variables that Python may read afterwards, and those that it has finished with.
    outputs: set[str]
    released: set[str]


class Outline:
    """A function's statements, numbered from 1 in the order of the source."""

    def __init__(self, node: Definition, code: CodeType) -> None:
        self.node, self.code, self.body = node, code, body_of(node)
        self.statements: dict[int, ast.stmt] = {}
        #: By number: the last statement inside it, the block that it is in, and that block's owner.
        self.last: dict[int, int] = {}
        self.block: dict[int, Sequence[ast.stmt]] = {}
        self.parent: dict[int, int] = {}
        self._numbers: dict[tuple[int, int], int] = {}
        self._number(self.body, 0)
        nodes = list(walk(self.body))
        parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        self._globals = {name for x in nodes if isinstance(x, ast.Global) for name in x.names}
        self._names = (parameters | bound_by(self.body) | set(code.co_freevars)) - self._globals
        self.variables = sorted(self._names | {RESULT, ITEMS, TRIPS, SKIPPED})
        # A library such as pandas may look up in its caller's frame what a string names.
        texts = (x.value for x in nodes if isinstance(x, ast.Constant) and type(x.value) is str)
        documentation = (
            ast.get_docstring(node, False) if isinstance(node, ast.FunctionDef) else None
        )
        named = {w for text in texts if text != documentation for w in re.findall(r"\w+", text)}
        self._shared = set(code.co_freevars) | named
        self._liveness = VariableLiveness(self.body, always=self._shared)

    def _number(self, block: Sequence[ast.stmt], parent: int) -> None:
        for node in block:
            number = self._numbers[node.lineno, node.col_offset] = len(self.statements) + 1
            self.statements[number], self.block[number], self.parent[number] = node, block, parent
            for inner in blocks_of(node):
                self._number(inner, number)
            self.last[number] = len(self.statements)

    def number_of(self, node: ast.stmt) -> int:
        """Returns the number of a statement, or of the one at the same position, or else 0."""
        return self._numbers.get((node.lineno, node.col_offset), 0)

    @property
    def can_split(self) -> bool:
        """Whether the function can run as a driver: it inspects no frame, and mangles no name."""
        code, calls = self.code, (x for x in walk(self.body) if isinstance(x, ast.Call))
        named = ((call.func.id, call.args) for call in calls if isinstance(call.func, ast.Name))
        looks = any(
            name in _INTROSPECTIVE and not (given and name in ("vars", "dir"))
            for name, given in named
        )
        # A private name has another spelling in the code than in the source.
        return not looks and self._names <= {
            *code.co_varnames,
            *code.co_cellvars,
            *code.co_freevars,
        }

    def rest_of_block(self, number: int) -> list[int]:
        """Returns the numbers of a statement and of those that follow it in its block."""
        return [n for n in map(self.number_of, self.block[number]) if n >= number]

    def within(self, first: int, last: int) -> range:
        """Returns the numbers of the statements from `first` to `last`, with all that they hold."""
        return range(first, self.last[last] + 1)

    def side_exit(self, loop: int, culprit: int) -> int | None:
        """Returns the statement at which a native loop can hand Python a trip that needs `culprit`.

        That is an `assert`, or lies under an `if` and under nothing else in the loop. Returns None
        if there is none.
        """
        path = [culprit]
        while path[0] > loop:
            path.insert(0, self.parent[path[0]])
        kinds = [type(self.statements[number]) for number in path[1:]]
        if kinds[:1] == [ast.Assert]:
            return path[1]
        if len(kinds) < 2 or kinds[0] is not ast.If:
            return None
        inner = (n for n, kind in zip(path[1:], kinds, strict=True) if kind is not ast.If)
        return next(inner, culprit)

    def run_of(self, numbers: Sequence[int], is_survey: bool = False) -> RegionCode:
        """Returns the region of some consecutive statements."""
        nodes = [self.statements[number] for number in numbers]
        return self._region(nodes, copied(nodes), (), is_survey)

    def loop_of(self, number: int, exits: Container[int]) -> RegionCode:
        """Returns the region of a loop's remaining trips, which ends early at any of `exits`."""
        node: Any = copied(self.statements[number])
        if isinstance(node, ast.For):
            node.iter = ast.copy_location(ast.Name(ITEMS, ast.Load()), node.iter)
        node.body.insert(0, _located(ast.parse(f"{TRIPS} += 1").body[0], node))
        start = _located(ast.parse(f"{TRIPS} = 0").body[0], node)
        return self._region([self.statements[number]], [start, node], exits)

    def expression(self, node: ast.expr) -> RegionCode:
        """Returns the region that computes one expression into `RESULT`."""
        body = [ast.Assign([ast.Name(RESULT, ast.Store())], copied(node)), *_leaving(1)]
        body = [ast.fix_missing_locations(ast.copy_location(part, node)) for part in body]
        code = region_code(body, self.node, self.code, self.variables, {RESULT}, lambda part: 0)
        return RegionCode(code, {RESULT}, set())

    def plain(self, source: Sequence[int] | ast.expr) -> CodeType | None:
        """Returns the code of `run_of` or `expression` without hooks, for a race.

        Returns None if the code needs the function's own frame, as `yield` and `super()` do.
        """
        if isinstance(source, ast.expr):
            like: ast.AST = source
            body = [ast.Assign([ast.Name(RESULT, ast.Store())], copied(source)), *_leaving(1)]
        else:
            nodes = [self.statements[number] for number in source]
            like, body = nodes[0], _Exits(self, ()).block(copied(nodes), is_in_loop=False)
            body += _leaving(self.last[source[-1]] + 1)
        parts = (part for node in body for part in ast.walk(node))
        if any(isinstance(x, _FRAME_BOUND) or getattr(x, "id", "") in _FRAME_NAMES for x in parts):
            return None
        shared = [ast.Nonlocal(self.variables), *(ast.Global([name]) for name in self._globals)]
        function = function_node("_", parameters_of(), [*shared, *body])
        function = ast.copy_location(_Plain().visit(function), like)
        return compiled(function, self.code, self.variables)

    def _region(
        self,
        nodes: Sequence[ast.stmt],
        copies: list[ast.stmt],
        exits: Container[int],
        is_survey: bool = False,
    ) -> RegionCode:
        liveness, rewriter = self._liveness, _Exits(self, exits)
        body = rewriter.block(copies, is_in_loop=False)
        following = self.last[self.number_of(nodes[-1])] + 1
        body += [_located(part, nodes[-1]) for part in _leaving(following)]
        live = liveness.after[nodes[-1]].union(*map(liveness.before.get, rewriter.reached))  # type: ignore[arg-type]
        outputs = bound_by(body) & (live | {TRIPS}) | {RESULT}
        certain = (node for node in nodes if isinstance(node, ast.Assign | ast.Delete))
        released = bound_by(certain) & self._names - outputs
        live_out = outputs | liveness.always
        code = region_code(
            body, self.node, self.code, self.variables, live_out, self.number_of, is_survey
        )
        return RegionCode(code, live_out, released)


def _located(node: ast.stmt, like: ast.AST) -> ast.stmt:
    for part in ast.walk(node):
        ast.copy_location(part, like)
    return node


def _leaving(code: int) -> list[ast.stmt]:
    return [ast.Assign([ast.Name(EXIT, ast.Store())], ast.Constant(int(code))), Leave()]


class _Plain(ast.NodeTransformer):
    """Makes a region's body return its exit, and leave its result in the driver's variable."""

    def visit_Return(self, node: ast.Return) -> Any:
        result = ast.Assign([ast.Name(RESULT, ast.Store())], node.value or ast.Constant(None))
        return [ast.copy_location(result, node), self.visit_Leave(node)]

    def visit_Leave(self, node: ast.Return) -> Any:
        return ast.copy_location(ast.Return(ast.Name(EXIT, ast.Load())), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        made = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(made, node)


class _Exits:
    """Makes each way out of a region set the code that says where Python goes on."""

    def __init__(self, outline: Outline, exits: Container[int]) -> None:
        self._outline, self._exits = outline, exits
        #: The statements at which the region may end, other than its last.
        self.reached: list[ast.stmt] = []

    def block(self, body: Sequence[ast.stmt], is_in_loop: bool) -> list[ast.stmt]:
        return [part for node in body for part in self._statement(node, is_in_loop)]

    def _statement(self, node: ast.stmt, is_in_loop: bool) -> Iterator[ast.stmt]:
        number = self._outline.number_of(node)
        is_jump = isinstance(node, ast.Break | ast.Continue) and not is_in_loop
        if number in self._exits or is_jump:
            self.reached.append(self._outline.statements[number])
            code = RegionExit[type(node).__name__.upper()] if is_jump else number
            ending = [_located(part, node) for part in _leaving(code)]
            if isinstance(node, ast.Assert):
                ending = [ast.copy_location(ast.If(node.test, [ast.Pass()], ending), node)]
            yield from map(ast.fix_missing_locations, ending)
            return
        if isinstance(node, ast.Return):
            yield _located(_leaving(RegionExit.RETURN)[0], node)
        elif not isinstance(node, SCOPES):
            for inner in blocks_of(node):
                is_trip = isinstance(node, ast.For | ast.While) and inner is node.body
                inner[:] = self.block(inner, is_in_loop or is_trip)
        yield node
