"""Rewrites a function's syntax tree into calls of `conversion/hooks.py`, which it knows as `_tl`.

The body of a branch or loop becomes a nested function. Its variables stay the cells of the one
around it, so a hook can read and set them. A global is an attribute of `_tl_globals`. Syntax that
a trace cannot follow becomes a call of the hook that breaks the graph.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

from .jumps import RESULT, without_jumps
from .names import EAGER, SCOPES, VariableLiveness, blocks_of, bound_by, is_transparent, walk
from .source import Definition, body_of, compiled, definition_of, function_node

HOOKS, GLOBALS, EXIT = "_tl", "_tl_globals", "_tl_exit"
#: The statements that are always Python's. `strict=True` allows those that only hold others.
_CLAUSES = {ast.Try: "try", ast.TryStar: "try", ast.With: "with", ast.Match: "match"}
_DEFINITIONS = {ast.ClassDef: "class", ast.AsyncFunctionDef: "async def"}
_ORDERINGS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_TESTS = {ast.Is: "is_", ast.IsNot: "is_not", ast.In: "is_in", ast.NotIn: "not_in"}


def converted(code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
    """Returns `code` with hooks, or None if it has no source or is a generator's."""
    loader = _Unkeyed((key, namespace.get(key)) for key in ("__name__", "__loader__"))
    return _converted(code, code.co_filename, loader)


class _Unkeyed(dict[str, Any]):
    """The globals that may lead to a function's source. They are no part of a cache's key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return 0

    def __eq__(self, other: object) -> bool:
        return True


@functools.lru_cache(1024)
def _converted(code: CodeType, filename: str, namespace: _Unkeyed) -> CodeType | None:
    """Does the work of `converted`, with a cache.

    `filename` is in the key because equal code objects may come from different files.
    """
    if (node := definition_of(code, namespace)) is None:
        return None
    if any(isinstance(part, ast.Yield | ast.YieldFrom) for part in walk(body_of(node))):
        return None
    parameters = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
    rewriter = _Rewriter(node, body_of(node), parameters, code.co_freevars, code.co_freevars)
    body = rewriter.body(RESULT, lambda statement: 0)
    function = ast.copy_location(function_node("_", node.args, body), node)
    return compiled(function, code, (HOOKS, GLOBALS))


def region_code(
    body: list[ast.stmt],
    node: Definition,
    code: CodeType,
    variables: Sequence[str],
    outputs: Iterable[str],
    number_of: Callable[[ast.stmt], int],
    is_survey: bool = False,
) -> CodeType:
    """Converts some statements of the function `node`, whose `variables` are free ones here."""
    rewriter = _Rewriter(node, body, (), variables, (), outputs, is_survey)
    function = function_node("_", parameters_of(), rewriter.body(EXIT, number_of))
    return compiled(ast.copy_location(function, node), code, (*variables, HOOKS, GLOBALS))


def parameters_of(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _hook(
    name: str, like: ast.AST, *args: ast.expr, keywords: Sequence[ast.keyword] = ()
) -> ast.Call:
    call = ast.Call(ast.Attribute(_load(HOOKS), name, ast.Load()), list(args), list(keywords))
    return ast.copy_location(call, like)


def _later(value: ast.expr) -> ast.expr:
    """Returns `lambda: value`."""
    return ast.Lambda(parameters_of(), value)


def _cells(names: Iterable[str]) -> ast.expr:
    """Returns a lambda whose closure has just these variables, which is how a hook gets at them."""
    return _later(ast.Tuple(list(map(_load, sorted(names))), ast.Load()))


def _pattern(target: ast.expr) -> Any:
    """Returns the nesting of an assignment's targets as tuples, with None for one taken whole."""
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    is_starred = any(isinstance(part, ast.Starred) for part in target.elts)
    return None if is_starred else tuple(map(_pattern, target.elts))


def _name_of(node: ast.Call) -> str:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", "")


def _binds(node: ast.AST) -> bool:
    """Whether an expression has a `:=`, which in a lambda would bind the lambda's own variable."""
    return any(isinstance(part, ast.NamedExpr) for part in walk([node]))


class _Rewriter(ast.NodeTransformer):
    """Rewrites the body of one function or region into calls of hooks.

    An expression is rewritten in one of three ways: by `visit` if its value may go to code without
    hooks, by `_held` if it goes to a hook, and by `_raw` if it may stay None or untyped on some
    paths.
    """

    def __init__(
        self,
        function: Definition,
        body: list[ast.stmt],
        parameters: Sequence[str],
        free: Sequence[str],
        shared: Iterable[str],
        outputs: Iterable[str] = (),
        is_survey: bool = False,
    ) -> None:
        """Other code may read the `shared` variables at any time, and the `outputs` at the end."""
        given = [*function.args.posonlyargs, *function.args.args]
        self._first, self._free = given[0].arg if given else None, free
        declarations = (n for n in walk(body_of(function)) if isinstance(n, ast.Global))
        declared = {name for node in declarations for name in node.names}
        bound = bound_by(body)
        self._body, self._stops = without_jumps(_Simplifier(is_survey).block(body))
        self._own = (bound | bound_by(self._body) | {*parameters, *free, RESULT}) - declared
        self._function, self._declared = function, declared
        #: The functions that the comprehensions of the present statement have become.
        self._hoisted: list[ast.stmt] = []
        self._private, self._serials = {"_tl_item"}, itertools.count()
        ending = ast.Return(ast.Tuple(list(map(_load, {RESULT, EXIT, *outputs})), ast.Load()))
        self._dead = VariableLiveness([*self._body, ending], self._stops, shared).dead

    def body(self, result: str, number_of: Callable[[ast.stmt], int]) -> list[ast.stmt]:
        """Returns the rewritten body, which ends by returning the variable `result`.

        A statement to which `number_of` gives a number tags what is raised in it with that.
        """
        self._number_of, first = number_of, self._body[0]
        free = sorted(bound_by(self._body) & set(self._free))
        names = [ast.Name(name, ast.Store()) for name in sorted(self._own - set(self._free))]
        never = ast.If(ast.Constant(False), [ast.Assign(list(names), ast.Constant(None))], [])
        start = ast.Expr(_hook("enter", first, _cells(self._own - set(self._free))))
        ending = ast.copy_location(ast.Return(_load(result)), self._body[-1])
        declared = [ast.Nonlocal(free)] if free else []
        return [*declared, never, start, *self._block(self._body), ending]

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for node in body:
            number, bound = self._number_of(node), bound_by([node]) & self._own
            outer, self._hoisted = self._hoisted, []
            made = made if isinstance(made := self.visit(node), list) else [made]
            made, self._hoisted = [*self._hoisted, *made], outer
            if number:
                shown = [] if blocks_of(node) else [x for x in bound if not x.startswith("_tl")]
                context = _hook("StatementContext", node, ast.Constant(number), _cells(shown))
                made = [ast.copy_location(ast.With([ast.withitem(context)], made), node)]
            result += made
        return result

    def _nested(
        self, role: str, like: ast.stmt, body: list[ast.stmt], *parameters: str
    ) -> ast.FunctionDef:
        """Returns a nested function of a rewritten `body`, whose variables stay the outer ones."""
        shared = sorted(bound_by(body) & self._own)
        start: list[ast.stmt] = [ast.Nonlocal(shared)] if shared else []
        name = f"_tl_{role}_{next(self._serials)}"
        node = function_node(name, parameters_of(*parameters), start + (body or [ast.Pass()]))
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
        """Rewrites the iterable of a loop, so that a call such as `zip` may give `Steps`.

        That is safe there, since nothing else can reach the iterator.
        """
        if not isinstance(node, ast.Call) or _name_of(node) in EAGER or self._is_super(node):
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
            value = _hook("updated", target, _load(target.id))
            start.append(ast.copy_location(ast.Assign([target], value), node))
        else:
            place = node.target = self.visit(target)
            place.value = _hook("updating", node, place.value)
        node.value = self.visit(node.value)
        return [*start, node]

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        variables = (
            x.id
            for x in walk(node.targets)
            if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del)
        )
        reads = [ast.Expr(_hook("read", node, _load(x))) for x in variables if x in self._own]
        return [*reads, self.generic_visit(node)]  # type: ignore[list-item]

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        kind = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        text = ast.Constant(ast.unparse(node).removeprefix("raise "))
        later = _later(self.visit(kind) if kind and not _binds(kind) else ast.Constant(None))
        return ast.copy_location(ast.Expr(_hook("raised", node, later, text)), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> list[ast.stmt]:
        """Rewrites a `def` but not its body, which is converted only if the trace calls it."""
        if node.name not in self._own:
            return [ast.Expr(_hook("unsupported", node, ast.Constant("a global def")))]
        value: ast.expr = _hook("defined", node, _load(node.name))
        for decorator in reversed(node.decorator_list):
            value = _hook("call", decorator, self._held(decorator), value)
        # The first decorator gives the code its first line, by which its source is found.
        keeping = ast.Lambda(parameters_of("function"), _load("function"))
        node.decorator_list = [ast.copy_location(keeping, x) for x in node.decorator_list[:1]]
        self._signature(node)
        binding = ast.Assign([ast.Name(node.name, ast.Store())], value)
        return [node, ast.copy_location(binding, node)]

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self._signature(node)
        return _hook("defined", node, node)

    def _signature(self, node: Any) -> None:
        arguments, node.returns = node.args, None
        arguments.defaults = list(map(self.visit, arguments.defaults))
        arguments.kw_defaults = [part and self.visit(part) for part in arguments.kw_defaults]
        for part in ast.iter_child_nodes(arguments):
            if isinstance(part, ast.arg):
                part.annotation = None

    def visit__Hook(self, node: _Hook) -> ast.expr:
        name, *arguments = node.value
        node.end_lineno, node.end_col_offset = node.lineno, node.col_offset + 1
        return _hook(name, node, *map(ast.Constant, arguments))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
                if isinstance(part.format_spec, ast.JoinedStr):
                    self.visit(part.format_spec)
        return _hook("read", node, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _hook("read", node, node) if isinstance(node.op, ast.Mod) else node

    def visit(self, node: Any) -> Any:
        if not _has_hook(node):
            return super().visit(node)
        return _hook("use", node, super().visit(node))

    def _held(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression whose value goes straight to a hook."""
        return _hook("read", node, super().visit(node)) if _has_hook(node) else self.visit(node)

    def _raw(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression whose value may be None, or have another type, on some paths."""
        is_users = isinstance(node, ast.Attribute | ast.Subscript) or (
            isinstance(node, ast.Name) and not node.id.startswith("_tl")
        )
        return _hook("bound", node, super().visit(node)) if is_users else super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._own or node.id in self._private:
            return node
        return ast.copy_location(ast.Attribute(_load(GLOBALS), node.id, node.ctx), node)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        if node.target.id not in self._own:
            return _hook("unsupported", node, ast.Constant("setting a global with :="))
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

    def _is_super(self, node: ast.Call) -> bool:
        is_bare = getattr(node.func, "id", "") == "super" and not node.args
        return is_bare and "__class__" in self._own and self._first is not None

    def _keywords(self, node: ast.Call) -> list[ast.keyword]:
        return [
            ast.keyword(k.arg, (self._held if k.arg else self.visit)(k.value))
            for k in node.keywords
        ]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        given = (
            [_load("__class__"), _load(self._first or "")] if self._is_super(node) else node.args
        )
        name = _name_of(node)
        if name in EAGER and given and isinstance(given[0], ast.GeneratorExp | ast.Call):
            function, first = self._held(node.func), given[0]
            stops = name in ("all", "any", "next")
            items = isinstance(first, ast.GeneratorExp) and self._producer(first, stops)
            items = items or (self._held(first) if name == "next" else self._steps(first))
            rest = map(self._held, given[1:])
            return _hook("consumed", node, function, items, *rest, keywords=self._keywords(node))
        args = map(self._held, given)
        return _hook("call", node, self._held(node.func), *args, keywords=self._keywords(node))

    def _test(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression of which only the truth is used."""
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
        if len(kinds) == 1:
            operands = map(self.visit, (node.left, *node.comparators))
            return _hook("compare", node, ast.Constant(_ORDERINGS[kinds[0]]), *operands)
        if _binds(node):
            return self.generic_visit(node)
        names = (ast.Constant((_ORDERINGS | _TESTS)[kind]) for kind in kinds)
        others = (_later(self.visit(operand)) for operand in node.comparators)
        links = itertools.chain(*zip(names, others, strict=True))
        return _hook("chain", node, self.visit(node.left), *links)

    def _comprehension(self, node: Any) -> ast.AST:
        first, private = self.visit(node.generators[0].iter), self._private
        targets = (part for clause in node.generators for part in ast.walk(clause.target))
        self._private = private | {part.id for part in targets if isinstance(part, ast.Name)}
        node.generators[0].iter = ast.Constant(None)
        self.generic_visit(node)
        node.generators[0].iter, self._private = first, private
        for clause in node.generators:
            clause.iter = _hook("unrolled", clause.iter, clause.iter)
        return node

    def _producer(self, node: ast.ListComp | ast.GeneratorExp, may_stop: bool) -> ast.expr | None:
        """Rewrites a comprehension as a function of `for` statements, which hands on each item.

        Returns None if it must stay a comprehension, and be unrolled.
        """
        targets = bound_by(clause.target for clause in node.generators)
        is_inner = self._private != {"_tl_item"} or targets & self._declared
        if is_inner or _binds(node) or any(clause.is_async for clause in node.generators):
            return None
        taking = ast.copy_location(ast.Call(_load("_tl_take"), [node.elt], []), node.elt)
        body: ast.stmt = ast.If(taking, [ast.Return(None)], []) if may_stop else ast.Expr(taking)
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = ast.If(test, [body], [])
            items = _load("_tl_first") if clause is node.generators[0] else clause.iter
            body = ast.For(clause.target, items, [body], [], None)
        body = ast.fix_missing_locations(ast.copy_location(body, node))
        parameters = "_tl_first", "_tl_take"
        free = sorted(name for name in self._own - targets if not name.startswith("_tl"))
        inner = _Rewriter(self._function, [body], parameters, free, ())
        name, statements = f"_tl_loop_{next(self._serials)}", inner.body(RESULT, lambda part: 0)
        made = function_node(name, parameters_of(*parameters), statements)
        self._hoisted.append(ast.copy_location(made, node))
        return _hook("Producer", node, _load(name), self._steps(node.generators[0].iter))

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        items = self._producer(node, may_stop=False)
        return _hook("listed", node, items) if items else self._comprehension(node)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension  # noqa: N815


def _binding(names: Iterable[str], value: ast.expr, like: ast.stmt) -> ast.stmt:
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(names)]
    node = ast.Assign(targets, value) if targets else ast.Expr(value)
    return ast.fix_missing_locations(ast.copy_location(node, like))


def _has_hook(node: ast.AST) -> bool:
    """Whether an expression may give an existing object, and so must pass through a hook."""
    is_load = isinstance(getattr(node, "ctx", None), ast.Load)
    is_reference = is_load and isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    return is_reference or isinstance(node, ast.Call | ast.BoolOp | ast.IfExp)


class _Hook(ast.Constant):
    """A call of a hook on constants. `value` has its name and its arguments."""

    value: Any

    def __init__(self, value: Any = None) -> None:
        super().__init__(value)


class _Simplifier(ast.NodeTransformer):
    """Reduces imports, assertions, `try` and other statements to the few that `_Rewriter` takes."""

    def __init__(self, is_survey: bool) -> None:
        self._is_survey = is_survey

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, body)
        return [node for item in visited for node in (item if isinstance(item, list) else [item])]

    def visit(self, node: Any) -> Any:
        if is_transparent(node):
            start = _binding((), _Hook(("trying",)), node)
            return [start, *self.block([*node.body, *node.orelse])]
        if word := (_CLAUSES | _DEFINITIONS).get(type(node)):
            return self._left_to_python(node, word)
        return node if isinstance(node, SCOPES) else super().visit(node)

    def _left_to_python(self, node: Any, word: str) -> list[ast.stmt]:
        """Replaces a statement by a graph break that binds the same variables, to keep their scope.

        A survey for `explain` also gets the first block of a `try` or `with`.
        """
        inner = node.body if self._is_survey and word in ("try", "with") else []
        hook = _Hook(("unsupported", f"a {word} statement", type(node) in _CLAUSES))
        return [_binding(bound_by([node]) - bound_by(inner), hook, node), *self.block(inner)]

    def visit_Yield(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(_Hook(("unsupported", "a yield", True)), node)

    visit_YieldFrom = visit_Yield  # noqa: N815

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        return [
            _binding(bound_by([alias]), _Hook(("imported", alias.name, bool(alias.asname))), node)
            for alias in node.names
        ]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.level:
            return self._left_to_python(node, "relative import")
        module = _Hook(("imported", node.module, True))
        return [
            _binding(
                bound_by([alias]), ast.Attribute(copy.copy(module), alias.name, ast.Load()), node
            )
            for alias in node.names
        ]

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
