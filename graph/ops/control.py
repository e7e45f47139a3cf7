"""Branches and loops. A body is a graph of its own, and all that it reads is an operand."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import Graph, Node, Op, Value
from ..shapes import Require, TensorType
from ..symbolic import DataDependent


@dataclass(frozen=True)
class Control(Op):
    """The first operands decide what runs, and the rest are the inputs of each body."""

    bodies: tuple[Graph, ...]
    types: tuple[TensorType, ...]
    #: The sizes in `types` that depend on what has run.
    sizes: frozenset[DataDependent]
    #: The operands that the host reads, or that kernels are likely to take by value.
    hosted: frozenset[int]

    deterministic = False

    @property
    def has_effects(self) -> bool:
        nodes = (node for body in self.bodies for node in body.nodes)
        return bool(self.sizes) or any(node.op.has_effects for node in nodes)

    def host_operands(self, node: Node) -> set[int]:
        return set(self.hosted)

    def infer(self, require: Require, *inputs: Value) -> tuple[TensorType, ...]:
        return self.types


@dataclass(frozen=True)
class Cond(Control):
    """Runs the first body if the first operand is true, and otherwise the second."""


@dataclass(frozen=True)
class Loop(Control):
    """The operands are the most trips, whether to start, the state, and what else the body reads.

    The body gives whether to go on, and then the next state.
    """
