"""A kernel that is being written: its statements, its argument block, and how it may fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...graph.symbolic import Int
from ..loop_ir.expressions import ADDRESS, Call, Expression, Operand, Variable, item
from ..loop_ir.printer import Printer
from ..loop_ir.statements import Body, Builder, FailUnless, Let, Return
from ..native.routines import Routine, generated
from ..plan.failures import LoopFailure
from ..tasks.blocks import Word

#: Makes an error from the block that a failed kernel has left.
Cause = Callable[[np.ndarray], BaseException]


class KernelBuilder(Builder):
    """Builds a generated kernel, whose argument block begins with `arguments`.

    Sizes are arguments too, so one kernel serves them all.
    """

    def __init__(self, arguments: Sequence[Word] = (), block: str = "block") -> None:
        super().__init__()
        self.arguments, self.block = list(arguments), Variable(block)
        #: The statements that come before all others.
        self.prologue: Body = []
        #: The causes of failure by status, which counts from 1.
        self.causes: list[Cause] = []

    def append(self, word: Word) -> Expression:
        """Adds a word to the block."""
        self.arguments.append(word)
        return item(self.block, len(self.arguments) - 1)

    def at_start(self, value: Expression, stem: str) -> Variable:
        self.prologue.append(Let(variable := Variable(stem, value.type), value))
        return variable

    def address(self, word: Word) -> Variable:
        return self.at_start(Call("address", (self.append(word),), ADDRESS), "x")

    def number(self, number: Int, stem: str = "n") -> Operand:
        return self.at_start(self.append(number), stem)

    def check(self, test: Operand, cause: Cause, report: Body | None = None) -> None:
        """Ends the kernel unless `test` holds. `report` leaves in the block what `cause` shows."""
        self.causes += [] if cause in self.causes[:1] else [cause]
        self.emit(
            FailUnless(test, 1 if cause is self.causes[0] else len(self.causes), report or [])
        )

    @property
    def failure(self) -> LoopFailure | None:
        return LoopFailure(self.causes) if self.causes else None

    def routine(self, name: str, *parameters: Variable) -> Routine:
        """Returns the kernel as a CPU routine, whose `parameters` follow the block."""
        body = [*self.prologue, *self.body, Return(0)]
        return generated(name, Printer([self.block, *parameters]).function("kernel", body))
