"""Replaces `break`, `continue` and `return` by flags, which a traced branch can set."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .names import bound_by, walk

RESULT, _RETURNED = "_tl_result", "_tl_returned"
_JUMPS = ast.Break, ast.Continue, ast.Return


class Leave(ast.Return):
    """A statement that ends a region, and gives no result."""

    value = None


class _Flags(NamedTuple):
    """The names of a loop's flags: whether it ends, and whether the rest of the trip is skipped."""

    stops: str
    skips: str


def without_jumps(body: list[ast.stmt]) -> tuple[list[ast.stmt], dict[ast.AST, str]]:
    """Returns a body that leaves its result in `RESULT`, and each loop's flag for stopping.

    Each `for` binds its target in the first statement of its body, and no loop has an `else`.
    """
    if not _never_ends(body):
        body = [*body, ast.copy_location(ast.Return(None), body[-1])]
    start = [_assign([_RETURNED], ast.Constant(False), body[0])]
    returns = (node for node in walk(body) if type(node) is ast.Return)
    if any(map(_gives_none, returns)):
        start.append(_assign([RESULT], ast.Constant(None), body[0]))
    remover = _Remover()
    return start + remover.block(body, []), remover.stops


def _gives_none(node: ast.Return) -> bool:
    return node.value is None or (isinstance(node.value, ast.Constant) and node.value.value is None)


def _leaving(nodes: Sequence[ast.AST]) -> set[type]:
    """Returns the kinds of jump that leave these statements."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, _JUMPS):
            found.add(ast.Return if type(node) is Leave else type(node))
        elif isinstance(node, ast.For | ast.While):
            found |= _leaving(node.body) & {ast.Return} | _leaving(node.orelse)
        elif isinstance(node, ast.If):
            found |= _leaving([*node.body, *node.orelse])
    return found


def _never_ends(body: Sequence[ast.stmt]) -> bool:
    """Whether control cannot reach the statement after `body`."""
    match body[-1] if body else None:
        case ast.Return() | ast.Break() | ast.Continue() | ast.Raise():
            return True
        case ast.If(body=first, orelse=second):
            return _never_ends(first) and _never_ends(second)
        case ast.While(test=ast.Constant(value=always), body=trip) if always:
            return ast.Break not in _leaving(trip)
        case ast.For(body=trip, orelse=ending) | ast.While(body=trip, orelse=ending):
            return ast.Break not in _leaving(trip) and _never_ends(ending)
    return False


def _assign(names: Sequence[str], value: ast.expr, like: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(n, ast.Store()) for n in names], value), like)


def _unless(flag: str, body: list[ast.stmt]) -> list[ast.stmt]:
    if not body:
        return []
    test = ast.UnaryOp(ast.Not(), ast.Name(flag, ast.Load()))
    return [ast.copy_location(ast.If(test, body, []), body[0])]


def _may_share(value: ast.expr | None, rebound: set[str]) -> bool:
    """Whether `value` may be, or hold, a variable that is not `rebound` or a view of one."""
    match value:
        case ast.Name(id=name):
            return name not in rebound
        case ast.Subscript(value=whole) | ast.Attribute(value=whole):
            return _may_share(whole, rebound)
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Dict(values=parts):
            return any(_may_share(part, rebound) for part in parts)
    return False


def _late_returns(loop: ast.For | ast.While) -> list[ast.Return]:
    """Returns the `return` statements of a loop whose values are to be evaluated after it.

    Otherwise the loop's state would hold a second name for an array that it updates.
    """
    nodes = list(walk(loop.body))
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    stores = (node for node in walk([loop]) if isinstance(node, ast.Name) and node not in updated)
    returns = (node for node in nodes if isinstance(node, ast.Return))
    rebound = bound_by(stores)
    return [node for node in returns if _may_share(node.value, rebound)]


class _Remover:
    def __init__(self) -> None:
        self.stops: dict[ast.AST, str] = {}
        #: The flag that says, after its loop, that a late `return` was reached.
        self._late: dict[ast.Return, str] = {}
        self._serials = itertools.count()

    def block(self, body: Sequence[ast.stmt], loops: list[_Flags]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for position, node in enumerate(body):
            rest, jumps = list(body[position + 1 :]), _leaving([node])
            if jumps and isinstance(node, ast.If):
                # What follows goes into the side that does not jump, which then needs no flag.
                for jumping, other in (node.body, node.orelse), (node.orelse, node.body):
                    if _never_ends(jumping):
                        other += [] if _never_ends(other) else rest
                        rest = []
            result += self._statement(node, loops)
            if jumps:
                following = [] if isinstance(node, _JUMPS) else self.block(rest, loops)
                return result + _unless(loops[-1].skips if loops else _RETURNED, following)
        return result

    def _statement(self, node: ast.stmt, loops: list[_Flags]) -> list[ast.stmt]:
        true = ast.Constant(True)
        match node:
            case ast.Return(value=value):
                flags = [_RETURNED, *itertools.chain(*loops)]
                if node in self._late:
                    return [_assign([self._late[node], *flags], true, node)]
                gives = [] if _gives_none(node) else [_assign([RESULT], value, node)]  # type: ignore[arg-type]
                return [*gives, _assign(flags, true, node)]
            case ast.Break():
                return [_assign(loops[-1], true, node)]
            case ast.Continue():
                return [_assign([loops[-1].skips], true, node)]
            case ast.For() | ast.While():
                return self._loop(node, loops) if loops else self._outermost_loop(node)
            case ast.If():
                node.body, node.orelse = (
                    self.block(side, loops) for side in (node.body, node.orelse)
                )
        return [node]

    def _outermost_loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        late = {part: f"_tl_reached_{next(self._serials)}" for part in _late_returns(node)}
        self._late |= late
        result = self._loop(node, [])
        for part, flag in late.items():
            assert part.value is not None
            gives = ast.If(ast.Name(flag, ast.Load()), [_assign([RESULT], part.value, part)], [])
            start = _assign([flag], ast.Constant(False), node)
            result = [start, *result, ast.copy_location(gives, part)]
        return result

    def _loop(self, node: ast.For | ast.While, loops: list[_Flags]) -> list[ast.stmt]:
        serial, jumps, false = next(self._serials), _leaving(node.body), ast.Constant(False)
        flags = _Flags(f"_tl_stops_{serial}", f"_tl_skips_{serial}")
        start = [_assign([flags.skips], false, node)] if jumps else []
        if isinstance(node, ast.For):
            binding = ast.Assign([node.target], ast.Name("_tl_item", ast.Load()))
            start.insert(0, ast.copy_location(binding, node.target))
            node.target = ast.Tuple([], ast.Store())
        node.body = start + self.block(node.body, [*loops, flags])
        ending, node.orelse = self.block(node.orelse, loops), []
        if not jumps - {ast.Continue}:
            return [node, *ending]
        self.stops[node] = flags.stops
        return [_assign([flags.stops], false, node), node, *_unless(flags.stops, ending)]
