"""The statements of the loop IR, and the builder that appends them."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .expressions import Expression, Operand, Variable, apply, cast, type_of, walk

Body: TypeAlias = "list[Stmt]"


class Stmt:
    @property
    def expressions(self) -> tuple[Operand | None, ...]:
        """The expressions that the statement evaluates itself, without those of its bodies."""
        return ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()


@dataclass
class Let(Stmt):
    """Defines a variable until the end of the enclosing body."""

    variable: Variable
    value: Operand

    @property
    def expressions(self) -> tuple[Operand]:
        return (self.value,)


@dataclass
class Set(Stmt):
    """Changes a mutable variable, or a word of the argument block."""

    target: Expression
    value: Operand

    @property
    def expressions(self) -> tuple[Operand, ...]:
        return self.target, self.value


@dataclass
class UpdateTotal(Stmt):
    """Combines a term with a total. A rewrite may change the order of the terms."""

    total: Variable
    function: str
    term: Expression

    @property
    def expressions(self) -> tuple[Operand, ...]:
        return self.total, self.term

    @property
    def combined(self) -> Expression:
        return apply(self.function, self.total, cast(self.term, self.total.type))


@dataclass
class StoreLanes(Stmt):
    """Writes lanes to memory. With a `function`, it combines each with what is there.

    `offsets` are added to the lanes' addresses, which may then repeat: the lanes go in order.
    """

    address: Operand
    value: Expression
    stride: Operand = 0
    count: Operand | None = None
    function: str | None = None
    offsets: Expression | None = None

    @property
    def expressions(self) -> tuple[Operand | None, ...]:
        return self.address, self.value, self.stride, self.count, self.offsets


@dataclass
class For(Stmt):
    counter: Variable
    start: Operand
    stop: Operand
    body: Body
    step: Operand = 1

    @property
    def expressions(self) -> tuple[Operand, ...]:
        return self.start, self.stop, self.step

    @property
    def bodies(self) -> tuple[Body]:
        return (self.body,)


@dataclass
class While(Stmt):
    test: Operand
    body: Body

    @property
    def expressions(self) -> tuple[Operand]:
        return (self.test,)

    @property
    def bodies(self) -> tuple[Body]:
        return (self.body,)


@dataclass
class If(Stmt):
    test: Operand
    then: Body
    otherwise: Body = field(default_factory=list)

    @property
    def expressions(self) -> tuple[Operand]:
        return (self.test,)

    @property
    def bodies(self) -> tuple[Body, Body]:
        return self.then, self.otherwise


@dataclass
class FailUnless(Stmt):
    """Unless `test` holds, runs `report` and ends the kernel with `status`."""

    test: Operand
    status: int
    report: Body

    @property
    def expressions(self) -> tuple[Operand]:
        return (self.test,)

    @property
    def bodies(self) -> tuple[Body]:
        return (self.report,)


@dataclass
class LoopJump(Stmt):
    keyword: Literal["break", "continue"]


@dataclass
class Return(Stmt):
    value: Operand

    @property
    def expressions(self) -> tuple[Operand]:
        return (self.value,)


def statements_in(body: Iterable[Stmt]) -> Iterator[Stmt]:
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from statements_in(inner)


def expressions_in(body: Iterable[Stmt]) -> Iterator[Expression]:
    for statement in statements_in(body):
        for root in statement.expressions:
            yield from walk(root)


class Builder:
    """Appends statements to the innermost body that is open."""

    def __init__(self) -> None:
        self.body: Body = []
        #: A cache, for callers, of what has been computed in this body or an enclosing one.
        self.names: ChainMap[Any, Any] = ChainMap()

    def emit(self, *statements: Stmt) -> None:
        self.body.extend(statements)

    def let(self, value: Operand, stem: str = "v", is_mutable: bool = False) -> Variable:
        self.emit(Let(variable := Variable(stem, type_of(value), is_mutable), value))
        return variable

    def set(self, target: Expression, value: Operand) -> None:
        self.emit(Set(target, value))

    @contextlib.contextmanager
    def within(self, body: Body, names: ChainMap[Any, Any]) -> Iterator[Body]:
        outer, self.body, self.names = (self.body, self.names), body, names
        yield body
        self.body, self.names = outer

    def aside(self, body: Body | None = None) -> contextlib.AbstractContextManager[Body]:
        """Collects statements, and the names that they define, apart from the present body."""
        return self.within([] if body is None else body, self.names.new_child())

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, counter: Variable | str = "i"
    ) -> Iterator[Variable]:
        counter = Variable(counter) if isinstance(counter, str) else counter
        with self.aside() as body:
            yield counter
        self.emit(For(counter, start, stop, body, step))

    @contextlib.contextmanager
    def when(self, test: Operand) -> Iterator[None]:
        with self.aside() as body:
            yield
        self.emit(If(test, body))

    def otherwise(self) -> contextlib.AbstractContextManager[Sequence[Stmt]]:
        """Opens the other side of the `when` that has just ended."""
        branch = self.body[-1]
        assert isinstance(branch, If)
        return self.aside(branch.otherwise)
