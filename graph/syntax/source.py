"""Finds the syntax tree of a function's code, and compiles a changed tree in its place."""

from __future__ import annotations

import ast
import copy
import dis
import functools
import linecache
import pickle
import sys
from collections.abc import Container, Iterator, Sequence
from types import CodeType
from typing import Any, TypeAlias, TypeVar

Definition: TypeAlias = ast.FunctionDef | ast.Lambda
_T = TypeVar("_T")

_FACTORY = "_tl_factory"
_NAMING = {*dis.hasname, *dis.hasconst, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_OPERATORS = {"BINARY_OP", "CONTAINS_OP", "IS_OP", "LOAD_SMALL_INT", "UNARY_NEGATIVE"}


def body_of(node: Definition) -> list[ast.stmt]:
    """Returns the statements of a function or a lambda."""
    is_lambda = not isinstance(node.body, list)
    return [ast.copy_location(ast.Return(node.body), node.body)] if is_lambda else node.body  # type: ignore[arg-type, return-value]


def copied(tree: _T) -> _T:
    """Returns a deep copy of a syntax tree, at a third of the cost of `copy.deepcopy`."""
    return pickle.loads(pickle.dumps(tree))


def function_node(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    node: Any = ast.parse(f"def {name}(): pass").body[0]
    node.args, node.body = arguments, body
    return node


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """Returns a copy of the syntax tree of `code`, or None if its file is gone or has changed."""
    for text in _texts(code.co_filename, namespace):
        for node in _definitions(text).get(code.co_firstlineno, ()):
            if getattr(node, "name", "<lambda>") == code.co_name and _is_source(node, code):
                return copied(node)
    return None


def _texts(filename: str, namespace: dict[str, Any]) -> Iterator[str]:
    """Yields the possible sources: the file as cached, as it is now, and `python -c`."""
    yield "".join(linecache.getlines(filename, namespace))
    linecache.checkcache(filename)
    yield "".join(linecache.getlines(filename, namespace))
    if filename == "<string>":
        yield from sys.orig_argv


@functools.lru_cache(16)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """Returns the functions and lambdas in a text, by their first lines."""
    found: dict[int, list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(line, []).append(node)
    return found


def _is_source(node: Definition, code: CodeType) -> bool:
    """Whether a definition compiles to the same names, constants and operators as `code`."""
    # pytest compiles assertions in a way of its own.
    asserts = (part for part in ast.walk(node) if isinstance(part, ast.Assert))
    skipped = {n for part in asserts for n in range(part.lineno, (part.end_lineno or 0) + 1)}
    try:
        return set(_outline(compiled(node, code), skipped)) == set(_outline(code, skipped))
    except SyntaxError:
        return False


def _outline(code: CodeType, skipped: Container[int]) -> Iterator[tuple[Any, ...]]:
    """Yields the names, constants and operators of code, and where each ends in the source.

    The rest of the bytecode depends on the code around the function.
    """
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for step in dis.get_instructions(code):
        where = step.positions
        if not (where and where.end_col_offset) or where.end_lineno in skipped:
            continue
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, CodeType):
            yield from _outline(value, skipped)
        elif isinstance(value, tuple | frozenset) and step.opcode in dis.hasconst:
            # Where a call's keywords end depends on whether the callee was imported.
            yield (value if isinstance(value, frozenset) else repr(value),)
        elif value is not None and (step.opcode in _NAMING or step.opname in _OPERATORS):
            yield where.end_lineno, where.end_col_offset, repr(value)


def compiled(node: Definition, like: CodeType, more_free: Sequence[str] = ()) -> CodeType:
    """Compiles `node` with the free variables of `like`, and in a class of the same name."""
    node, names = copy.copy(node), ", ".join({*like.co_freevars, *more_free})
    # These are evaluated outside the function, and would bring code objects of their own.
    node.args = arguments = copy.copy(node.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        node.decorator_list, node.name = [], "_tl_function"
        vars(node)["type_params"] = []
    *outer, _ = like.co_qualname.split(".")
    classes = [a for a, b in zip(outer, [*outer[1:], ""], strict=False) if "<" not in a + b]
    owner = classes[-1] if classes else "_"
    module: Any = ast.parse(f"class {owner}:\n def {_FACTORY}({names}): pass")
    module.body[0].body[0].body = [node if isinstance(node, ast.stmt) else ast.Expr(node)]
    flags = like.co_flags & annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    for _ in range(3):
        code = [item for item in code.co_consts if isinstance(item, CodeType)][-1]
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)
