"""Finds for `explain` which statements of a function are native, and why the others are not."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...graph.conversion.context import Subject
from ...graph.conversion.trace import new_recorder, statements
from ...graph.conversion.variables import UnknownError
from ...graph.syntax.names import blocks_of
from ...graph.syntax.outline import Outline
from ...graph.tracing.active import recording
from ..native import loader
from ..reports.explanation import Explanation
from ..reports.listing import NATIVE, PENDING, PYTHON, Listing, SourceLine
from . import services
from .regions import describe
from .sites import FunctionDriver, SplitProgram

_UNREACHED = "no call has come here yet"


def with_source(
    report: Explanation | None,
    name: str,
    callee: object,
    call: inspect.BoundArguments,
    program: SplitProgram,
    reason: str | None,
) -> Explanation:
    """Returns `report` with listings of the source, in which each line is marked.

    `report` describes the call as one region. If it is not one, `reason` says why.
    """
    report = report or Explanation(name, {}, {}, (), (), {}, (), None)
    function, given = _function_of(callee, call)
    driver = program.driver_for(function) if function else None
    if driver is None or driver.outline is None:
        return replace(report, python=reason)
    if reason is None:
        every = driver.outline.statements
        has_branches = any(isinstance(node, ast.If) for node in every.values())
        errors = _survey(driver, function, given) if has_branches else dict.fromkeys(every)
        is_reached = {n: n in errors and errors[n] is None for n in every}
        marks = {n: (NATIVE, "") if is_reached[n] else (PENDING, _UNREACHED) for n in every}
        return replace(report, listings=(_listing(driver, marks),))
    if (report.tasks and not driver.marks) or not driver.outline.can_split:
        marks = dict.fromkeys(driver.outline.statements, (PYTHON, reason))
    else:
        marks = _foreseen(driver.outline, _survey(driver, function, given)) | _seen(driver)
    others = (x for x in program.drivers.values() if x is not driver and x.outline and x.marks)
    listings = _listing(driver, marks), *(_listing(other, _seen(other)) for other in others)
    return replace(report, python=reason, listings=listings)


def _function_of(callee: Any, call: inspect.BoundArguments) -> tuple[Any, Mapping[str, Any]]:
    """Returns the Python function behind a callable, and its arguments by parameter."""
    args, kwargs = call.args, call.kwargs
    while type(callee) is not FunctionType:
        if type(callee) is functools.partial:
            callee, args, kwargs = callee.func, (*callee.args, *args), callee.keywords | kwargs
        elif type(callee) is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        elif type(method := inspect.getattr_static(type(callee), "__call__")) is FunctionType:
            callee, args = method, (callee, *args)
        else:
            return None, {}
    bound = inspect.signature(callee, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    return callee, bound.arguments


def _seen(driver: FunctionDriver) -> dict[int, tuple[str, str]]:
    """Returns the mark and the reason of each statement that calls have reached."""
    return {n: (NATIVE, "") if why is None else (PYTHON, why) for n, why in driver.marks.items()}


def _survey(
    driver: FunctionDriver, function: FunctionType, given: Mapping[str, Any]
) -> dict[int, Exception | None]:
    """Returns the error of each statement, or None, from a trace that goes on past graph breaks."""
    outline = driver.outline
    assert outline is not None
    cells = dict(zip(driver.code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in given.items()}
    roots = [cells.get(name) or CellType() for name in outline.variables]
    recorder = new_recorder(Subject(services, is_strict=False, is_whole=False))
    recorder.survey = {}
    to_the_end = contextlib.suppress(Exception)
    with loader.COMPILE_LOCK, recording(recorder), np.errstate(all="ignore"), to_the_end:
        code = outline.run_of(outline.rest_of_block(1), is_survey=True)
        statements(code, driver.namespace, roots, outline.variables)
    return recorder.survey


def _foreseen(
    outline: Outline, errors: Mapping[int, Exception | None]
) -> dict[int, tuple[str, str]]:
    """Returns the mark and the reason of each statement that a survey has reached."""
    marks = {
        number: (NATIVE, "")
        if error is None
        else (PENDING if isinstance(error, UnknownError) else PYTHON, describe(error))
        for number, error in errors.items()
    }
    for number in sorted(marks, reverse=True):
        if marks[number][0] == PYTHON:
            marks |= dict.fromkeys(
                _held_back(outline, number), (PYTHON, "a line inside it runs in Python")
            )
    return marks


def _held_back(outline: Outline, number: int) -> Iterator[int]:
    """Yields the enclosing statements that cannot be native because statement `number` is not."""
    owner, around = number, []
    while owner := outline.parent[owner]:
        around.append(owner)
        if isinstance(outline.statements[owner], ast.For | ast.While):
            if (first := outline.side_exit(owner, number)) is not None:
                around = [inner for inner in around if inner >= first]
            break
    return (n for n in around if not isinstance(outline.statements[n], ast.With | ast.Try))


def _listing(driver: FunctionDriver, marks: Mapping[int, tuple[str, str]]) -> Listing:
    outline, code = driver.outline, driver.code
    assert outline is not None
    by_line: dict[int, tuple[str, str]] = {}
    for number, node in outline.statements.items():
        place, reason = marks.get(number) or _without_site(node)
        if place == PYTHON and (formulas := driver.formulas.get(number)):
            reason += f"; native: {', '.join(formulas)}"
        inner = blocks_of(node)
        last = max(inner[0][0].lineno - 1, node.lineno) if inner else node.end_lineno or node.lineno
        for line in range(node.lineno, last + 1):
            if by_line.get(line, (NATIVE,))[0] == NATIVE:
                by_line[line] = place, reason if line == node.lineno else ""
    lines = []
    for line in range(outline.node.lineno, (outline.node.end_lineno or 0) + 1):
        text = linecache.getline(code.co_filename, line).rstrip()
        is_code = text.strip() and not text.lstrip().startswith("#")
        lines.append(
            SourceLine(line, text, *(by_line.get(line, ("", "")) if is_code else ("", "")))
        )
    return Listing(code.co_qualname, code.co_filename, tuple(lines))


def _without_site(node: ast.stmt) -> tuple[str, str]:
    """Returns the mark and the reason of a statement that no region has covered or declined."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return "", ""
    has_work = any(isinstance(x, ast.BinOp | ast.Call | ast.AugAssign) for x in ast.walk(node))
    if has_work and isinstance(
        node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return | ast.For | ast.While | ast.If
    ):
        return PENDING, _UNREACHED
    return PYTHON, "this kind of statement runs only in Python" if blocks_of(
        node
    ) else "it computes nothing"
