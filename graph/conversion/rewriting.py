"""Rewrites a function's syntax tree into calls of `hooks.py`, which it knows as `_tl`.

The body of a branch or loop becomes a nested function. Its variables stay the cells of the one
around it, so a hook can read and set them. A variable of no function here is one of `_tl_outer`.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from .jumps import RESULT, can_remove_jumps, without_jumps
from .names import SCOPES, Liveness, bound_by, walk
from .source import Definition

HOOKS, OUTER = "_tl", "_tl_outer"
#: They look at the frame that calls them.
_INTROSPECTIVE = {"locals", "globals", "eval", "exec", "dir", "breakpoint"}
_PRINTERS = {"print", "warn", "debug", "info", "warning", "error"}
_ORDERINGS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_TESTS = {ast.Is: "is_", ast.IsNot: "is_not", ast.In: "is_in", ast.NotIn: "not_in"}


def rewritten(node: Definition) -> ast.FunctionDef | None:
    """None for a function that must run as it is."""
    body: list[ast.stmt] = (
        node.body
        if isinstance(node.body, list)
        else [ast.copy_location(ast.Return(node.body), node)]
    )
    nodes = list(walk(body))
    calls = (n for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name))
    names = {call.func.id if call.args else f"{call.func.id}()" for call in calls}  # type: ignore[attr-defined]
    if any(isinstance(n, ast.Yield | ast.YieldFrom | ast.Await) for n in nodes):
        return None
    if names & {"locals()", "vars()", "dir()", "eval", "exec"} or not can_remove_jumps(body):
        return None
    return ast.copy_location(_function("_", node.args, _Rewriter(node.args, body).body), node)


def _function(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    node: Any = ast.parse(f"def {name}(): pass").body[0]
    node.args, node.body = arguments, body
    return node


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _hook(name: str, like: ast.AST, *args: ast.expr, keywords: Sequence[Any] = ()) -> ast.Call:
    call = ast.Call(ast.Attribute(_load(HOOKS), name, ast.Load()), list(args), list(keywords))
    return ast.copy_location(call, like)


def _later(value: ast.expr) -> ast.expr:
    return ast.Lambda(_parameters(), value)


def _cells(names: Iterable[str]) -> ast.expr:
    """A function whose closure has just these variables."""
    return _later(ast.Tuple(list(map(_load, sorted(names))), ast.Load()))


def _pattern(target: ast.expr) -> Any:
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    is_starred = any(isinstance(part, ast.Starred) for part in target.elts)
    return None if is_starred else tuple(map(_pattern, target.elts))


def _binds(node: ast.AST) -> bool:
    """In a lambda, `:=` would bind a variable of that."""
    return any(isinstance(part, ast.NamedExpr) for part in walk([node]))


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value may go anywhere; `_held` one that stays in sight."""

    def __init__(self, arguments: ast.arguments, body: list[ast.stmt]) -> None:
        parameters = [node.arg for node in ast.walk(arguments) if isinstance(node, ast.arg)]
        given = [*arguments.posonlyargs, *arguments.args]
        self._first = given[0].arg if given else None
        declarations = [n for n in walk(body) if isinstance(n, ast.Global | ast.Nonlocal)]
        self._declarations = declarations
        body, self._stops = without_jumps([_Simplifier().visit(node) for node in body])
        declared = {name for node in declarations for name in node.names}
        self._own = (bound_by(body) | {*parameters, RESULT}) - declared
        self._private, self._serials = {"_tl_item"}, itertools.count()
        self._dead = Liveness(body, self._stops).dead
        names = [ast.Name(name, ast.Store()) for name in sorted(self._own)]
        never = ast.If(ast.Constant(False), [ast.Assign(list(names), ast.Constant(None))], [])
        start = ast.Expr(_hook("enter", body[0], _cells(self._own)))
        self.body = [*declarations, never, start, *self._block(body)]

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, body)
        return [node for item in visited for node in (item if isinstance(item, list) else [item])]

    def _nested(
        self, role: str, like: ast.stmt, body: list[ast.stmt], *parameters: str
    ) -> ast.FunctionDef:
        """`body` is already rewritten, so the functions in it say which variables they bind."""
        shared = sorted(bound_by(body) & self._own)
        start: list[ast.stmt] = [*self._declarations, *([ast.Nonlocal(shared)] if shared else [])]
        name = f"_tl_{role}_{next(self._serials)}"
        node = _function(name, _parameters(*parameters), start + (body or [ast.Pass()]))
        return ast.copy_location(node, like)

    def _statement(
        self, hook: str, node: ast.stmt, functions: list[ast.FunctionDef], *args: ast.expr
    ) -> list[ast.stmt]:
        names = (_load(function.name) for function in functions)
        call = _hook(hook, node, *args, *names, _cells(self._dead[node] & self._own))
        call.end_lineno, call.end_col_offset = node.lineno, node.col_offset + 1
        return [*functions, ast.copy_location(ast.Expr(call), call)]

    def _stop(self, node: ast.stmt) -> ast.expr:
        return _later(_load(self._stops[node]) if node in self._stops else ast.Constant(False))

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        first = self._nested("if_true", node, self._block(node.body))
        second = self._nested("if_false", node, self._block(node.orelse))
        return self._statement("if_statement", node, [first, second], self._test(node.test))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        test = self._nested("test", node, [ast.Return(self._test(node.test))])
        body = self._nested("trip", node, self._block(node.body))
        return self._statement("while_statement", node, [test, body], self._stop(node))

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        body = self._nested("trip", node, self._block(node.body), "_tl_item")
        return self._statement(
            "for_statement", node, [body], self._steps(node.iter), self._stop(node)
        )

    def _steps(self, node: ast.expr) -> ast.expr:
        """In a loop's header, nothing else can reach the iterator that `zip` or its kin make."""
        if not isinstance(node, ast.Call) or self._is_introspective(node):
            return self.visit(node)
        return _hook(
            "steps",
            node,
            self._held(node.func),
            *map(self._steps, node.args),
            keywords=self._keywords(node),
        )

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        [first, *others] = node.targets
        if isinstance(first, ast.Tuple | ast.List) and not others:
            pattern = ast.Constant(_pattern(first))
            node.value = _hook("unpack", node, self.visit(node.value), pattern)
        elif all(isinstance(t, ast.Name) and t.id in self._own for t in node.targets):
            node.value = self._raw(node.value)
        else:
            node.value = self.visit(node.value)
        node.targets = list(map(self.visit, node.targets))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        target, start = node.target, []
        if isinstance(target, ast.Name) and target.id in self._own:
            value = self.visit(ast.copy_location(_load(target.id), target))
            start.append(ast.copy_location(ast.Assign([target], value), node))
        else:
            place = node.target = self.visit(target)
            place.value = _hook("updating", node, place.value)
        node.value = self.visit(node.value)
        return [*start, node]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        if node.exc and not _binds(node.exc):
            kind = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
            kind = copy.deepcopy(kind)
            node.exc = _hook("raised", node, _later(self.visit(node.exc)), _later(kind))
        return node

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        self.generic_visit(node)
        if node.handlers:
            # A handler that took a refusal for the program's own error would go on, wrongly.
            ours = ast.Attribute(_load(HOOKS), "ThunklineError", ast.Load())
            node.handlers.insert(0, ast.ExceptHandler(ours, None, [ast.Raise(None, None)]))
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard, node.body = node.guard and self.visit(node.guard), self._block(node.body)
        return node

    def visit(self, node: Any) -> Any:
        if isinstance(node, SCOPES):
            return node  # It is converted when it is called, unless Numba is the one to call it.
        if not _has_hook(node):
            return super().visit(node)
        return _hook("use", node, self._raw(node))

    def _held(self, node: ast.expr) -> ast.expr:
        return _hook("read", node, self._raw(node)) if _has_hook(node) else self.visit(node)

    def _raw(self, node: ast.expr) -> ast.expr:
        """The value may be a variable that only some paths have bound."""
        return node if isinstance(node, SCOPES) else super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._own or node.id in self._private or node.id == "__class__":
            return node
        return ast.copy_location(ast.Attribute(_load(OUTER), node.id, node.ctx), node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = self.visit(node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        node.value = _hook("Attributes", node, self._held(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        node.value, node.slice = (
            _hook("Items", node, self._held(node.value)),
            self.visit(node.slice),
        )
        return node

    def _is_introspective(self, node: ast.Call) -> bool:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        return name not in self._own and (name in _INTROSPECTIVE or name == "super")

    def _keywords(self, node: ast.Call) -> list[ast.keyword]:
        return [
            ast.keyword(k.arg, (self._held if k.arg else self.visit)(k.value))
            for k in node.keywords
        ]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if self._is_introspective(node):
            if name == "super" and not node.args and self._first:
                node.args = [_load("__class__"), _load(self._first)]
            return node
        args = [
            self._text(x) if name in _PRINTERS and isinstance(x, ast.JoinedStr) else self._held(x)
            for x in node.args
        ]
        return _hook("call", node, self._held(node.func), *args, keywords=self._keywords(node))

    def _text(self, node: ast.JoinedStr) -> ast.expr:
        """A string to print, as a function of its fields, since those may be traced."""
        fields = [part for part in ast.walk(node) if isinstance(part, ast.FormattedValue)]
        if any(isinstance(n, ast.JoinedStr) for field in fields for n in ast.walk(field.value)):
            return self.visit(node)
        values, names = [self.visit(field.value) for field in fields], []
        for number, field in enumerate(fields):
            names.append(f"field{number}")
            field.value = ast.copy_location(_load(names[-1]), field.value)
        return _hook(
            "Text", node, ast.Lambda(_parameters(*names), node), ast.Tuple(values, ast.Load())
        )

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp) and not _binds(node):
            tests = (_later(self._test(value)) for value in node.values)
            return _hook("all_of" if isinstance(node.op, ast.And) else "any_of", node, *tests)
        return self._raw(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if _binds(node):
            return self.generic_visit(node)
        values = (_later(self._raw(value)) for value in node.values)
        return _hook("and_" if isinstance(node.op, ast.And) else "or_", node, *values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _hook("not_", node, self._test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if _binds(node.body) or _binds(node.orelse):
            return self.generic_visit(node)
        sides = (_later(self._raw(side)) for side in (node.body, node.orelse))
        return _hook("choose", node, self._test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        kinds = [type(op) for op in node.ops]
        if len(kinds) == 1 and kinds[0] in _TESTS:
            visit = self._raw if kinds[0] in (ast.Is, ast.IsNot) else self.visit
            return _hook(_TESTS[kinds[0]], node, visit(node.left), visit(node.comparators[0]))
        if len(kinds) == 1 or _binds(node):
            return self.generic_visit(node)
        names = (ast.Constant((_ORDERINGS | _TESTS)[kind]) for kind in kinds)
        operands = (_later(self.visit(operand)) for operand in node.comparators)
        links = itertools.chain(*zip(names, operands, strict=True))
        return _hook("chain", node, self.visit(node.left), *links)

    def _comprehension(self, node: Any) -> ast.AST:
        first, private = self.visit(node.generators[0].iter), self._private
        targets = (part for clause in node.generators for part in ast.walk(clause.target))
        self._private = private | {part.id for part in targets if isinstance(part, ast.Name)}
        node.generators[0].iter = ast.Constant(None)
        self.generic_visit(node)
        node.generators[0].iter, self._private = first, private
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension  # noqa: N815


def _has_hook(node: ast.AST) -> bool:
    """Whether it gives an object that may have been there before."""
    is_load = isinstance(getattr(node, "ctx", None), ast.Load)
    is_reference = is_load and isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    return is_reference or isinstance(node, ast.Call | ast.BoolOp | ast.IfExp)


class _Simplifier(ast.NodeTransformer):
    """Leaves fewer kinds of statement."""

    def visit(self, node: Any) -> Any:
        return node if isinstance(node, SCOPES) else super().visit(node)

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global  # noqa: N815

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.copy_location(
            ast.Assign([node.target], node.value) if node.value else ast.Pass(), node
        )

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        error = ast.Call(_load("AssertionError"), [node.msg] if node.msg else [], [])
        failing = ast.copy_location(ast.Raise(ast.copy_location(error, node), None), node)
        test = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
        made = ast.If(test, [failing], []) if __debug__ else ast.Pass()
        return ast.fix_missing_locations(ast.copy_location(made, node))
