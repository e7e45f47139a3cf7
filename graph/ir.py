"""Values, nodes and graphs.

A graph is pure dataflow in program order: no node changes a value. Mutation is a node that makes
the next version of an operand, and lowering puts both versions in one buffer where it safely can.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ..base.abi import MemoryOrder
from ..base.device_names import CPU
from ..errors import InputError, ThunklineError, UnsupportedError
from .shapes import Message, Require, Shapes, TensorType
from .symbolic import Int, Number, Shape, Symbol, product


class Op:
    """What a node computes. Subclasses are frozen dataclasses, so that equal ops compare equal."""

    #: Whether equal operands give equal results, so that the op may be merged or run early.
    deterministic: ClassVar[bool] = True
    #: Whether the op concatenates its operands, and whether it reduces one.
    joins: ClassVar[bool] = False
    reduces: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def has_effects(self) -> bool:
        """Whether the op must run even if nothing reads its results."""
        return False

    def host_operands(self, node: Node) -> set[int]:
        """Returns the positions of the operands that stay on the host, wherever the op runs."""
        return set()

    def infer(self, require: Require, *inputs: Any) -> TensorType | Sequence[TensorType]:
        """Returns the types of the results, and records what the inputs' shapes must satisfy."""
        raise NotImplementedError

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray | None:
        """Returns the result as an object array of symbolic numbers, or None if it cannot."""
        return None


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: a node's result, a constant (it has `data`) or else an input."""

    dtype: np.dtype
    shape: Shape
    node: Node | None = None
    data: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Int:
        return product(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()


@dataclass(eq=False, repr=False)
class Node:
    """One application of an op. `location` is its origin in the user's model or source."""

    op: Op
    inputs: tuple[Value, ...]
    location: str
    outputs: tuple[Value, ...] = ()
    #: Set by placement, and inherited by the nodes that replace this one in a pass.
    device: str | None = None

    @property
    def output(self) -> Value:
        [only] = self.outputs
        return only


@dataclass(eq=False)
class Input:
    """An input of a graph. `example` is its argument in the call being compiled, if on the host."""

    name: str
    value: Value
    example: Any
    device: str = CPU
    #: Whether the argument is staged, and its strides if so, where a guard depends on them.
    strides: tuple[Symbol, ...] | None = None
    #: If `FORTRAN`, `value` is the argument's transpose.
    order: MemoryOrder = MemoryOrder.ANY


@dataclass(eq=False)
class _Subjects:
    """The operands that errors describe. All checks of a node share one description."""

    types: Sequence[TensorType]

    @functools.cached_property
    def message(self) -> Message:
        return Message.of_operands(self.types)


@dataclass(eq=False)
class Graph:
    """Inputs, nodes in program order and results, over the symbolic sizes in `shapes`."""

    shapes: Shapes = field(default_factory=Shapes)
    inputs: list[Input] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    #: The final version of each input that the graph changes, by the input's position.
    updates: dict[int, Value] = field(default_factory=dict)
    #: For each output that is an updated input, that input. Both are given by position.
    aliases: dict[int, int] = field(default_factory=dict)
    #: The type of each output that the caller gets as a `float` or a NumPy scalar, by position.
    scalar_outputs: dict[int, type] = field(default_factory=dict)
    #: For each output that NumPy may leave in Fortran order: the inputs that must then be in that
    #: order (True) or in C order (False), by position.
    fortran_conditions: dict[int, dict[int, bool]] = field(default_factory=dict)
    #: The positions of the outputs whose transposes the caller gets.
    fortran_outputs: set[int] = field(default_factory=set)
    #: Memo of `contents.py`.
    contents: dict[Hashable, dict[Value, np.ndarray | None]] = field(default_factory=dict)
    #: Memo of `builders/selection.py`, while the graph is built.
    nonzeros: dict[Hashable, Value] = field(default_factory=dict)
    location: str = "graph"
    device: str | None = None
    #: How many nodes have been added, also to regions that were then dropped, and how many may be.
    added: int = 0
    most_added: float = math.inf
    #: How many more elements constant folding may make, once it has begun.
    foldable: int | None = None
    _subjects: _Subjects | None = None

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.updates.values()]

    def add_input(
        self, name: str, dtype: np.dtype, shape: Shape, example: Any = None, device: str = CPU
    ) -> Value:
        self.inputs.append(Input(name, Value(dtype, shape), example, device))
        return self.inputs[-1].value

    def add(self, op: Op, *inputs: Value) -> Value:
        return self.add_node(op, *inputs).output

    def add_node(self, op: Op, *inputs: Value) -> Node:
        with self.at(self.location, () if self._subjects else inputs):
            types = op.infer(self.require, *inputs)
        node = Node(op, inputs, self.location, device=self.device)
        types = [types] if isinstance(types, TensorType) else types
        node.outputs = tuple(Value(type_.dtype, type_.shape, node) for type_ in types)
        self.nodes.append(node)
        self.added += 1
        if self.added > self.most_added:
            raise UnsupportedError(
                f"{self.location}: it takes too many operations; check its attributes and ranks"
            )
        return node

    @contextmanager
    def at(self, location: str, operands: Sequence[Value] = ()) -> Iterator[None]:
        """Attributes new nodes and checks to `location`. Errors there describe `operands`."""
        outer = self.location, self._subjects
        self.location = location
        self._subjects = _Subjects([x.type for x in operands]) if operands else self._subjects
        try:
            yield
        finally:
            self.location, self._subjects = outer

    @contextmanager
    def region(self, body: Graph | None = None) -> Iterator[Graph]:
        """Sends new nodes and checks to a body, whose nodes may read this graph's values."""
        outer = self.nodes, self.shapes, self.nonzeros
        body = body or Graph(Shapes(self.shapes), location=self.location)
        self.nodes, self.shapes, self.nonzeros = body.nodes, body.shapes, dict(self.nonzeros)
        try:
            yield body
        finally:
            self.nodes, self.shapes, self.nonzeros = outer

    def require(
        self,
        condition: Int,
        message: str,
        *numbers: Number,
        error: type[ThunklineError] = InputError,
    ) -> None:
        """Records a condition on sizes, whose failure raises `error` at the current location.

        `numbers` fill the `{}`s of `message`. It raises at once if the call being compiled fails
        it.
        """
        if condition == 1 or condition in self.shapes.checks:
            return
        parts = [Message.of(self.location)] if self.location else []
        parts.append(Message(message, numbers) if numbers else Message.of(message))
        if self._subjects:
            parts.append(self._subjects.message)
        self.shapes.require(condition, Message(": ".join(["{}"] * len(parts)), tuple(parts)), error)

    def axis(self, axis: int, rank: int) -> int:
        """Returns `axis` counted from the front. Raises `InputError` if it is out of range."""
        if not -rank <= axis < rank:
            raise InputError(f"{self.location}: axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> tuple[int, ...]:
        result = tuple(self.axis(axis, rank) for axis in axes)
        if len(set(result)) < len(result):
            raise InputError(f"{self.location}: axes {list(axes)} name an axis twice")
        return result

    def substitute(self, values: Mapping[Value, Value]) -> None:
        """Makes nodes and results read each of `values` in place of its key."""
        for node in self.nodes:
            node.inputs = tuple(values.get(value, value) for value in node.inputs)
        self.outputs = [values.get(value, value) for value in self.outputs]
        self.updates = {key: values.get(value, value) for key, value in self.updates.items()}

    def use_counts(self) -> Counter[Value]:
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.results])


def constant(data: Any, dtype: DTypeLike | None = None) -> Value:
    """Returns a constant that keeps `data` without copying it."""
    array = np.asarray(data, dtype)
    return Value(array.dtype, array.shape, data=array)
