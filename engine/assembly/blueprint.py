"""The schedule that a plan was made from, through which reports and the checker read binds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...base.messages import UnknownNumber
from ...errors import InternalError
from ...graph import symbolic as sym
from ...graph.shapes import Evaluator
from ...graph.symbolic import Sym
from ..runtime.frames import Frame
from ..runtime.instances import PlanInstance
from ..schedule.checker import Locate, find_fault
from ..schedule.scheduler import Schedule
from .tables import SectionTables


class Blueprint(NamedTuple):
    schedule: Schedule
    sections: Sequence[SectionTables]
    #: Why the plan serves only some sizes or numbers, if so.
    guards: tuple[str, ...]

    def evaluator(
        self, instance: PlanInstance, section: int | None = None, data_dependent: bool = True
    ) -> Evaluator:
        """Returns an evaluator at the sizes of the instance's last call, as `section` bound them.

        Without `data_dependent`, the numbers that depend on data are unknown.
        """
        pairs = zip(self.schedule.program.variables, instance.variables.tolist(), strict=True)
        words = {
            symbol: word
            for symbol, word in pairs
            if data_dependent or not sym.is_data_dependent(symbol)
        }
        if section is not None:
            tables, state = self.sections[section], instance.sections[section]
            known = tables.key | (tables.sized if state.is_bound else {})
            words |= {symbol: state.registers.item(number) for symbol, number in known.items()}
        return evaluator(words)

    def locator(self, instance: PlanInstance, section: int, evaluate: Evaluator) -> Locate:
        offsets, numbers = instance.sections[section].offsets, self.sections[section].buffers
        return lambda buffer: (evaluate(buffer.allocation), offsets[numbers[buffer]])

    def assume_small_sizes(self, instance: PlanInstance) -> None:
        """Gives small values to data-dependent numbers, so that any section can be bound early."""
        for symbol, number in self.schedule.program.variables.items():
            if sym.is_data_dependent(symbol):
                instance.variables[number] = 0 if symbol.is_float else min(symbol.high, 2)

    def check(self, frame: Frame, name: str) -> None:
        """Raises if a section is unsafe where the numbers that depend on data are small.

        A section that refuses those numbers is skipped. So are the later ones that use them, since
        they may rely on its checks.
        """
        instance = frame.instance
        self.assume_small_sizes(instance)
        refused: set[Sym] = set()
        for number, tables in enumerate(self.sections):
            if not refused.isdisjoint(tables.key):
                continue
            if not frame.bind_section(number):
                refused.update([*filter(sym.is_data_dependent, tables.key)] or tables.key)
                continue
            evaluate = self.evaluator(instance, number)
            locate = self.locator(instance, number, evaluate)
            if fault := find_fault(tables.order.steps, evaluate, locate):
                raise InternalError(f"the plan of {name} is unsafe: {fault}")


def evaluator(words: Mapping[Sym, int]) -> Evaluator:
    """Returns a function that evaluates symbolic numbers, given the bits of some symbols."""
    values: dict[Sym, int | float] = {
        symbol: float(np.int64(word).view(np.float64)) if symbol.is_float else word
        for symbol, word in words.items()
    }

    def evaluate(number: sym.Number) -> int | float | UnknownNumber:
        try:
            return sym.evaluate(number, values)
        except KeyError:
            return UnknownNumber()

    return evaluate
