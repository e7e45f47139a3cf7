"""Checks that a kernel's variables are in scope, and that its types agree."""

from __future__ import annotations

from collections.abc import Iterable

from ...errors import InternalError
from .expressions import WORD, Call, Expression, LaneOp, LoadLanes, Operand, Variable, type_of, walk
from .statements import (
    Body,
    FailUnless,
    For,
    If,
    Let,
    LoopJump,
    Set,
    Stmt,
    StoreLanes,
    UpdateTotal,
    While,
)


def verify(body: Body, parameters: Iterable[Variable]) -> None:
    """Raises `InternalError` at the first fault."""
    _verify_body(body, set(parameters), is_in_loop=False)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InternalError(f"a generated kernel is malformed: {problem}")


def _verify_body(body: Body, scope: set[Variable], is_in_loop: bool) -> None:
    own: list[Variable] = []
    for statement in body:
        for root in statement.expressions:
            for part in walk(root):
                _verify_expression(part, scope)
        _verify_types(statement)
        _require(is_in_loop or not isinstance(statement, LoopJump), "a jump is outside any loop")
        counters = {statement.counter} if isinstance(statement, For) else set()
        _require(scope.isdisjoint(counters), "a loop is inside one with the same counter")
        scope |= counters
        for inner in statement.bodies:
            _verify_body(inner, scope, is_in_loop or isinstance(statement, For | While))
        scope -= counters
        if isinstance(statement, Let):
            _require(statement.variable not in scope, f"{statement.variable.stem} is defined twice")
            scope.add(statement.variable)
            own.append(statement.variable)
    scope.difference_update(own)


def _verify_types(statement: Stmt) -> None:
    match statement:
        case Let(variable=target, value=value) | Set(target=target, value=value):
            is_word = not (target.type.is_element or type_of(value).is_element)
            _require(is_word or target.type == type_of(value), "a variable changes its type")
            is_constant = isinstance(target, Variable) and not target.is_mutable
            _require(isinstance(statement, Let) or not is_constant, "a constant is changed")
        case UpdateTotal(total=total, term=term):
            _require(total.is_mutable, "a constant is changed")
            _require(term.type.lanes in (1, total.type.lanes), "a total has too few lanes")
        case StoreLanes(address=address, value=value):
            _require(value.type.is_element, "a word is stored as an element")
            _require_words([address])
        case For() | While() | If() | FailUnless():
            _require(all(type_of(x) == WORD for x in statement.expressions), "expected a word")


def _verify_expression(x: Expression, scope: set[Variable]) -> None:
    match x:
        case Variable():
            _require(x in scope, f"{x.stem} is not in scope")
        case LaneOp(function=function, operands=operands):
            _require(all(a.type.is_element for a in operands), f"{function} is given a word")
            _require({a.type.lanes for a in operands} <= {1, x.type.lanes}, "lanes differ")
            dtypes = {a.type.name for a in operands[function == "where" :]}
            _require(len(dtypes) == 1, f"the dtypes of {function} differ")
        case LoadLanes():
            _require_words([x.address, x.stride])
        case Call() if not x.function[0].isalpha():
            _require_words(a for a in x.arguments if not isinstance(a, str))


def _require_words(operands: Iterable[Operand]) -> None:
    _require(not any(type_of(x).is_element for x in operands), "lanes are used as a word")
