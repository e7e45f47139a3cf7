"""Finds the variables that statements bind and read, and where each is live."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence

SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_BINDERS = ast.Name, ast.comprehension, ast.alias, ast.pattern, ast.ExceptHandler, *SCOPES
_INTERRUPTS = "BaseException", "KeyboardInterrupt", "MemoryError", "TimeoutError"
_USING_UP = {"all", "any", "dict", "list", "max", "min", "set", "sorted", "sum", "tuple"}
#: The names of functions that are done with an iterable when they return.
EAGER = _USING_UP | {"extend", "fromiter", "next", "prod"}


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields all nodes as `ast.walk` does, but not those inside nested functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, SCOPES):
            for name in node._fields:
                if type(part := getattr(node, name, None)) is list:
                    pending += [item for item in part if isinstance(item, ast.AST)]
                elif name != "ctx" and isinstance(part, ast.AST):
                    pending.append(part)


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    """Returns the lists of statements that a statement holds, in the order of the source."""
    if isinstance(node, SCOPES):
        return []
    clauses = getattr(node, "handlers", None) or getattr(node, "cases", [])
    first, *rest = (getattr(node, name, []) for name in ("body", "orelse", "finalbody"))
    return [block for block in (first, *(clause.body for clause in clauses), *rest) if block]


def is_transparent(node: ast.AST) -> bool:
    """Whether a node is a `try` that a region can hold, since only an error reaches its handlers.

    A run that fails is left to Python anyway. An interrupt is no such error.
    """
    if type(node) is not ast.Try or node.finalbody:
        return False
    caught = read_by(clause.type for clause in node.handlers)
    return caught.isdisjoint(_INTERRUPTS)


def bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    private: set[ast.AST] = set()
    for node in walk(nodes):
        if not isinstance(node, _BINDERS):
            continue
        match node:
            case ast.Name(id=name, ctx=context):
                if type(context) is not ast.Load and node not in private:
                    names.add(name)
            case ast.comprehension(target=target):
                private.update(ast.walk(target))
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar() if node.name:
                names.add(node.name)
    return names


def read_by(nodes: Iterable[ast.AST | None]) -> set[str]:
    every = [part for node in nodes if node for part in ast.walk(node)]
    updated = {part.target for part in every if isinstance(part, ast.AugAssign)}
    names = (part for part in every if isinstance(part, ast.Name))
    return {name.id for name in names if not isinstance(name.ctx, ast.Store) or name in updated}


class VariableLiveness:
    """The variables that may yet be read, `before` and `after` each statement of a function.

    For an `if`, `for` or `while`, `dead` has the other variables that it binds. Those of a loop are
    dead both after it and at the start of a trip.
    """

    def __init__(
        self,
        body: Sequence[ast.stmt],
        flags: Mapping[ast.AST, str] = {},
        always: Iterable[str] = (),
    ) -> None:
        """`flags` has the variable that stops each loop; other code may read those in `always`."""
        self.before: dict[ast.AST, set[str]] = {}
        self.after: dict[ast.AST, set[str]] = {}
        self.dead: dict[ast.AST, set[str]] = {}
        self._flags = flags
        # A closure may run at any time. A generator that is summed or listed runs at once.
        nodes = list(walk(body))
        calls = (
            n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") in _USING_UP
        )
        consumed = {item for call in calls for item in call.args}
        lazy = (n for n in nodes if isinstance(n, ast.GeneratorExp) and n not in consumed)
        closures = [*lazy, *(node for node in nodes if isinstance(node, SCOPES))]
        shared = (n for node in closures for n in ast.walk(node) if isinstance(n, ast.Nonlocal))
        self.always = read_by(closures).union(always, *(node.names for node in shared))
        #: The variables that are live where a handler, or a jump of the innermost loop, may lead.
        self._handled: set[str] = set()
        self._jumped: set[str] = set()
        self._block(body, set(), True)

    def _block(self, body: Sequence[ast.stmt], live: set[str], records: bool) -> set[str]:
        for node in reversed(body):
            after, live = live, self._statement(node, live, records)
            if records:
                everywhere = self.always | self._handled
                self.before[node], self.after[node] = live | everywhere, after | everywhere
        return live

    def _statement(self, node: ast.stmt, live: set[str], records: bool) -> set[str]:
        match node:
            case ast.If():
                self._record(node, live, records)
                sides = (self._block(side, live, records) for side in (node.body, node.orelse))
                return read_by([node.test]).union(*sides)
            case ast.For() | ast.While():
                return self._loop(node, live, records)
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                # Any statement in these may be followed by a handler, or by what follows them.
                reachable, outer = live | self._jumped | read_by([node]), self._handled
                if isinstance(node, ast.With):
                    self._handled = outer | live
                elif not isinstance(node, ast.Match):
                    ends = (node.handlers, node.finalbody)
                    self._handled = outer | live | self._jumped | read_by([*ends[0], *ends[1]])
                for block in blocks_of(node) if records else ():
                    self._block(block, live | read_by(getattr(node, "orelse", [])), True)
                self._handled = outer
                return reachable
            case ast.Assign():
                names = (x for target in node.targets for x in _unpacked(target))
                return live - bound_by(names) | read_by([node])
            case ast.Break() | ast.Continue():
                return self._jumped
            case ast.Raise() | ast.Return():
                return read_by([node])
        return live | read_by([node])

    def _loop(self, node: ast.For | ast.While, live: set[str], records: bool) -> set[str]:
        ending, outer = self._block(node.orelse, live, records), self._jumped
        self._jumped = set()
        first = self._block(node.body, set(), False)
        if isinstance(node, ast.For):
            first = first - bound_by(_unpacked(node.target)) | read_by([node.target])
        test = read_by([getattr(node, "test", None)])
        self._jumped = head = live | ending | test | first | {self._flags.get(node, "")}
        self._record(node, head, records)
        if records:
            self._block(node.body, head, True)
        self._jumped = outer
        return head | read_by([getattr(node, "iter", None)])

    def _record(self, node: ast.stmt, live: set[str], records: bool) -> None:
        if records:
            self.dead[node] = bound_by([node]) - live - self.always


def _unpacked(target: ast.expr) -> Iterator[ast.expr]:
    """Yields the variables that an assignment to `target` certainly binds."""
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _unpacked(part)
    elif isinstance(target, ast.Name):
        yield target
