"""Several elementwise ops and reductions as one loop nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import Graph, Input, Node, Op, Value
from ..shapes import Require, TensorType
from ..symbolic import Int
from .reductions import Composite
from .views import Reshape, Slice, Transpose

_MOST_NAMED = 48


class Roll(NamedTuple):
    """An operand is read as `np.roll` would give it. `axis` counts from the back."""

    position: int
    axis: int
    shift: Int


@dataclass(frozen=True)
class Fused(Op):
    """`body` has only `Elementwise`, `Cast` and `Reduce` nodes. `parts` names what was fused.

    All its reductions are over the same axes, of the same sizes. Without any it may have `rolls`
    and several results, whose sizes are equal, and to which the body's are broadcast.
    """

    body: Graph
    parts: tuple[str, ...]
    types: tuple[TensorType, ...]
    rolls: tuple[Roll, ...] = ()

    @property
    def name(self) -> str:
        more = len(self.parts) - _MOST_NAMED
        return " + ".join(self.parts[:_MOST_NAMED]) + f" + {more} more" * (more > 0)

    @property
    def is_elementwise(self) -> bool:
        return not any(node.op.reduces for node in self.body.nodes)

    def infer(self, require: Require, *inputs: Value) -> tuple[TensorType, ...]:
        return self.types

    @staticmethod
    def of(graph: Graph, nodes: Sequence[Node]) -> tuple[Fused, tuple[Value, ...]]:
        """The op that computes the last of `nodes`, and the operands that it takes."""
        body = Graph(graph.shapes)
        inner: dict[Value, Value] = {}
        operands = []
        for node in nodes:
            for value in node.inputs:
                if value not in inner:
                    inner[value] = body.add_input("", value.dtype, value.shape)
                    operands.append(value)
            inputs = [inner[value] for value in node.inputs]
            with body.at(node.location):
                if isinstance(node.op, Composite):
                    inner[node.output] = node.op.expand(body, *inputs)
                else:
                    inner[node.output] = body.add(node.op, *inputs)
        # Constants that an expansion brought are operands too, so that they key no kernel.
        for value in body.use_counts():
            if value.data is not None:
                operands.append(value)
                body.inputs.append(Input("", value, None))
        body.outputs = [inner[nodes[-1].output]]
        parts = tuple(node.op.name for node in nodes)
        return Fused(body, parts, (body.outputs[0].type,)), tuple(operands)


@dataclass(frozen=True)
class Assign(Op):
    """An `Update` of the first operand with a fusion of the others, seen through `views`."""

    region: Slice
    fusion: Fused
    views: tuple[Reshape | Transpose, ...]

    @property
    def name(self) -> str:
        return f"{self.fusion.name} + Update"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return inputs[0].type


@dataclass(frozen=True, kw_only=True)
class TakesEpilogue(Op):
    """An op whose kernel applies an `epilogue` to each part of its result while that is at hand.

    The epilogue's operand number `position` is that result. Its others follow the op's own.
    """

    epilogue: Fused | None = None
    position: int = 0

    @property
    def own_name(self) -> str:
        return type(self).__name__

    @property
    def name(self) -> str:
        return f"{self.own_name} + {self.epilogue.name}" if self.epilogue else self.own_name

    def own_type(self, require: Require, *inputs: Value) -> TensorType:
        raise NotImplementedError

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        return self.epilogue.types[0] if self.epilogue else self.own_type(require, *inputs)
