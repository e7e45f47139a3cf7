"""The steps of a loop that becomes one kernel. Any other step there is a task, which it calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...graph.formulas import Formula
from ...graph.shapes import Check
from ...graph.symbolic import Int, Sym
from ..tasks.steps import Step


@dataclass(eq=False, kw_only=True)
class Compute(Step):
    """Evaluates a formula from the step's reads into its writes."""

    formula: Formula


@dataclass(eq=False, kw_only=True)
class Read(Step):
    """Gives `symbol` the value of the one element that it reads."""

    symbol: Sym


@dataclass(eq=False, kw_only=True)
class Require(Step):
    check: Check


@dataclass(eq=False, kw_only=True)
class BranchStep(Step):
    condition: Int
    sides: Sequence[Sequence[Step]]


@dataclass(eq=False, kw_only=True)
class Repeat(Step):
    """A loop of at most `most` trips, counted by `index`, while each ends with `goes_on`."""

    most: Int
    index: Sym
    steps: Sequence[Step]
    goes_on: Int
    #: Whether no trip depends on another.
    is_independent: Int = 0
