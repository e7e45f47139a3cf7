"""Which variables a statement binds, and which of those nothing reads afterwards."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into the functions and classes that they define."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    private: set[ast.AST] = set()
    for node in walk(nodes):
        match node:
            case ast.comprehension(target=target):
                private.update(ast.walk(target))
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) if node not in private:
                names.add(name)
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
    every = (part for node in nodes if node for part in ast.walk(node))
    return {n.id for n in every if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)}


class Liveness:
    """Of a function's body, which has no jumps. `dead` is by `if`, `for` and `while` statement.

    For a loop, those variables are dead both after it and at the start of a trip.
    """

    def __init__(self, body: Sequence[ast.stmt], flags: dict[ast.AST, str]) -> None:
        self.dead: dict[ast.AST, set[str]] = {}
        self._flags = flags
        # A closure may run at any time. A generator that a call consumes runs at once.
        nodes = list(walk(body))
        consumed = {item for node in nodes if isinstance(node, ast.Call) for item in node.args}
        lazy = (n for n in nodes if isinstance(n, ast.GeneratorExp) and n not in consumed)
        closures = [*lazy, *(node for node in nodes if isinstance(node, SCOPES))]
        shared = (n for node in closures for n in ast.walk(node) if isinstance(n, ast.Nonlocal))
        self._always = read_by(closures) | {name for node in shared for name in node.names}
        self._block(body, set(), True)

    def _block(self, body: Sequence[ast.stmt], live: set[str], records: bool) -> set[str]:
        for node in reversed(body):
            live = self._statement(node, live, records)
        return live

    def _statement(self, node: ast.stmt, live: set[str], records: bool) -> set[str]:
        match node:
            case ast.If():
                self._record(node, live, records)
                sides = (self._block(side, live, records) for side in (node.body, node.orelse))
                return read_by([node.test]).union(*sides)
            case ast.For() | ast.While():
                test = read_by([node.test]) if isinstance(node, ast.While) else set()
                head = (
                    live | test | {self._flags.get(node, "")} | self._block(node.body, set(), False)
                )
                self._record(node, head, records)
                if records:
                    self._block(node.body, head, True)
                return head | read_by([getattr(node, "iter", None)])
            case ast.With():
                return read_by(node.items) | self._block(node.body, live, records)
            case ast.Try() | ast.TryStar() | ast.Match():
                # Any statement of a `try` may be followed by a handler.
                always, self._always = self._always, self._always | live | read_by([node])
                for part in ast.iter_child_nodes(node):
                    body = [part] if isinstance(part, ast.stmt) else getattr(part, "body", [])
                    self._block(body if isinstance(body, list) else [], set(), records)
                self._always = always
                return live | read_by([node])
            case ast.Assign():
                return live - bound_by(node.targets) | read_by([node])
            case ast.AugAssign(target=ast.Name(id=name)):
                return live | {name} | read_by([node])
            case ast.Raise():
                return read_by([node])
        return live | read_by([node])

    def _record(self, node: ast.stmt, live: set[str], records: bool) -> None:
        if records:
            self.dead[node] = bound_by([node]) - live - self._always
