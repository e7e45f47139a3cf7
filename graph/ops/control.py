"""Branches and loops. A body is a graph of its own, and all that it reads is an operand."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from ...errors import InputError, ThunklineError
from ..ir import Graph, Node, Op, Value
from ..shapes import Require, TensorType
from ..symbolic import DataDependent, Int
from .fused import Assign
from .movement import Bitcast, Scatter, Update
from .views import Reshape, Slice, Transpose, View


@dataclass(frozen=True)
class Control(Op):
    """An op with subgraphs.

    Its first operands decide what runs; the rest are the bodies' inputs.
    """

    bodies: tuple[Graph, ...]
    types: tuple[TensorType, ...]
    #: The sizes in `types` that depend on what has run.
    sizes: frozenset[DataDependent]
    #: The operands that the host reads, or that kernels are likely to take by value.
    hosted: frozenset[int]
    #: Whether it runs for the errors of its bodies alone, though nothing reads its results.
    is_kept: bool = field(default=False, kw_only=True)

    deterministic = False

    @property
    def has_effects(self) -> bool:
        nodes = (node for body in self.bodies for node in body.nodes)
        checks = (check for body in self.bodies for check in body.shapes.checks.values())
        # A plain check only protects the nodes that rely on it. The others are the program's own.
        raises = any(check.error is not InputError for check in checks)
        return (
            self.is_kept or bool(self.sizes) or raises or any(node.op.has_effects for node in nodes)
        )

    def captured(self, node: Node) -> range:
        """Returns the positions of the operands that are neither conditions nor loop state."""
        return range(1, len(node.inputs))

    def host_operands(self, node: Node) -> set[int]:
        return set(self.hosted)

    def infer(self, require: Require, *inputs: Value) -> tuple[TensorType, ...]:
        return self.types


@dataclass(frozen=True)
class Cond(Control):
    """Runs the first body if the first operand is true, and otherwise the second."""

    @functools.cached_property
    def origins(self) -> dict[int, int]:
        """Maps a result's position to that of the body input which it updates or passes through."""
        found: dict[int, int] = {}
        for body in self.bodies:
            inputs = {given.value: position for position, given in enumerate(body.inputs)}
            for index, value in enumerate(body.outputs):
                position = inputs.get(first_version(value))
                if position is not None and position not in found.values():
                    found.setdefault(index, position)
        return found


@dataclass(frozen=True)
class Loop(Control):
    """A loop over one body, which returns whether to go on and then the next state.

    The operands are the most trips, whether to start, the state, and what else the body reads.
    """

    #: In the body, the number of trips before the present one.
    index: DataDependent | None = None

    def captured(self, node: Node) -> range:
        return range(2 + len(self.types), len(node.inputs))


@dataclass(frozen=True)
class Tiles(Control):
    """Computes its result in `count` independent tiles. The body gives the `region` of each."""

    #: In the body and the region, the number of the tile.
    index: DataDependent
    count: Int
    region: Slice

    @property
    def name(self) -> str:
        parts = (node.op.name for node in self.bodies[0].nodes if not isinstance(node.op, View))
        return f"in tiles: {', '.join(parts)}"

    def captured(self, node: Node) -> range:
        return range(len(node.inputs))


@dataclass(frozen=True)
class Assert(Op):
    """Ends the call with an error unless its operand, one boolean, is true."""

    message: str
    error: type[ThunklineError]

    deterministic = False

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return []


def first_version(value: Value) -> Value:
    """Returns the value that `value` descends from by in-place updates, reshapes and loop state."""
    while node := value.node:
        index = node.outputs.index(value)
        if isinstance(node.op, Update | Assign | Scatter | Reshape | Transpose | Bitcast):
            value = node.inputs[0]
        elif isinstance(node.op, Loop):
            value = node.inputs[2 + index]
        elif isinstance(node.op, Cond) and index in node.op.origins:
            value = node.inputs[1 + node.op.origins[index]]
        else:
            break
    return value
