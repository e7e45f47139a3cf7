"""The base of every rewrite of the loop IR: copies statements with expressions replaced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .expressions import (
    Call,
    Expression,
    LaneOp,
    Linear,
    LoadLanes,
    Operand,
    Variable,
    apply,
    type_of,
)
from .statements import (
    Body,
    FailUnless,
    For,
    If,
    Let,
    Return,
    Set,
    Stmt,
    StoreLanes,
    UpdateTotal,
    While,
)


class Rewriter:
    """Copies statements with `replacements`. Copied variables take their new values' types."""

    def __init__(self, replacements: Mapping[Any, Operand]) -> None:
        self.replacements: dict[Expression, Operand] = dict(replacements)

    def body(self, statements: Body) -> Body:
        return list(map(self.statement, statements))

    def expression(self, x: Any) -> Any:
        if not isinstance(x, Expression):
            return x
        if x in self.replacements:
            return self.replacements[x]
        match x:
            case LaneOp():
                return apply(x.function, *map(self.expression, x.operands), to=x.type)
            case Call():
                return self.call(x)
            case Linear():
                steps = tuple((self.expression(i), self.expression(by)) for i, by in x.steps)
                return Linear(self.expression(x.base), steps, x.type, x.likely_stride)
            case LoadLanes():
                return self.load(x)
        return x

    def call(self, x: Call) -> Operand:
        arguments = tuple(map(self.expression, x.arguments))
        type_ = arguments[0].type if x.is_lanewise else x.type
        return Call(x.function, arguments, type_, x.is_lanewise)

    def load(self, x: LoadLanes) -> Expression:
        address, stride, count = map(self.expression, x.parts)
        return LoadLanes(address, x.type, stride, count)

    def store(self, s: StoreLanes) -> Stmt:
        address, value, stride, count, offsets = map(self.expression, s.expressions)
        return StoreLanes(address, value, stride, count, s.function, offsets)

    def accumulate(self, s: UpdateTotal) -> Stmt:
        return UpdateTotal(self.expression(s.total), s.function, self.expression(s.term))

    def let(self, variable: Variable, value: Operand) -> Stmt:
        self.replacements[variable] = copy = replace(variable, type=type_of(value))
        return Let(copy, value)

    def statement(self, s: Stmt) -> Stmt:
        match s:
            case Let():
                return self.let(s.variable, self.expression(s.value))
            case StoreLanes():
                return self.store(s)
            case UpdateTotal():
                return self.accumulate(s)
            case Set():
                return Set(*map(self.expression, s.expressions))
            case For():
                start, stop, step = map(self.expression, s.expressions)
                return For(s.counter, start, stop, self.body(s.body), step)
            case While():
                return While(self.expression(s.test), self.body(s.body))
            case If():
                return If(self.expression(s.test), self.body(s.then), self.body(s.otherwise))
            case FailUnless():
                return FailUnless(self.expression(s.test), s.status, self.body(s.report))
            case Return():
                return Return(self.expression(s.value))
        return s
