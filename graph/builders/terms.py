"""Values with Python's operators, so that a builder's formulas read as formulas.

Unlike a traced tensor, a term never promotes: numbers and sizes take the dtype of the tensor that
they meet, and tensors must already agree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ...base.dtypes import is_narrow_float
from .. import ops
from ..ir import Graph, Op, Value, constant
from ..symbolic import Int, Number, Shape, Sym
from . import build

Operand: TypeAlias = "Term | Value | Number"


def _binary(function: str, reflected: bool = False) -> Callable[[Term, Operand], Term]:
    def operator(self: Term, other: Operand) -> Term:
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return a.then(ops.Elementwise(function), b)

    return operator


@dataclass(frozen=True, eq=False)
class Term:
    """A graph's value with Python's operators, each of which adds a node."""

    graph: Graph
    value: Value

    @staticmethod
    def positions(graph: Graph, count: Int, axis: int = 0, rank: int = 1) -> Term:
        """Returns the integers 0 to `count - 1`, along `axis` of a tensor of `rank` axes."""
        return Term(graph, build.positions(graph, count, axis, rank))

    @staticmethod
    def number(graph: Graph, number: Number, dtype: DTypeLike) -> Term:
        if isinstance(number, Sym):
            return Term(graph, build.scalars(graph, [number])).cast(dtype)
        return Term(graph, constant(number, dtype))

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.rank

    def like(self, operand: Operand) -> Term:
        """Returns `operand` as a term of this graph. A number takes this term's dtype."""
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Value):
            return Term(self.graph, operand)
        return Term.number(self.graph, operand, self.dtype)

    def then(self, op: Op, *others: Term) -> Term:
        """Adds `op` with this term as its first operand, and returns the result."""
        return self.like(self.graph.add(op, self.value, *(other.value for other in others)))

    def apply(self, function: str, *others: Operand) -> Term:
        return self.then(ops.Elementwise(function), *map(self.like, others))

    def choose(self, chosen: Operand, other: Operand) -> Term:
        """Returns `chosen` where this term is true, and else `other`.

        One of them may be a number.
        """
        model = self.like(chosen if isinstance(chosen, Term | Value) else other)
        return self.apply("where", model.like(chosen), model.like(other))

    def clip(self, low: Operand, high: Operand) -> Term:
        return self.apply("maximum", low).apply("minimum", high)

    def cast(self, dtype: DTypeLike) -> Term:
        return self.like(build.cast(self.graph, self.value, dtype))

    def widened(self) -> Term:
        """Returns 16-bit floats as float32, unrounded if they were only just `stored`."""
        if not is_narrow_float(self.dtype):
            return self
        source, views = self.value, []
        while isinstance(source.op, ops.View):
            views.append(source.op)
            [source] = source.operands
        if source.op != ops.Cast(self.dtype, to_store=True):
            return self.cast(np.float32)
        return functools.reduce(Term.then, reversed(views), self.like(*source.operands))

    def stored(self, dtype: np.dtype) -> Term:
        """Returns a computed result in the dtype that it has in the model."""
        if self.dtype == np.float32 and is_narrow_float(dtype):
            return self.then(ops.Cast(dtype, to_store=True))
        return self.cast(dtype)

    def reduce(self, function: str, axes: Sequence[int] | None, keep: bool = True) -> Term:
        return self.like(build.reduce(self.graph, function, self.value, axes, keep))

    def reshape(self, *shape: Int) -> Term:
        return self.like(build.reshape(self.graph, self.value, shape))

    def expand(self, *shape: Int) -> Term:
        return self.like(build.expand(self.graph, self.value, shape))

    def transpose(self, *order: int) -> Term:
        is_identity = order == tuple(range(self.rank))
        return self if is_identity else self.then(ops.Transpose(order))

    def move_axis(self, source: int, target: int) -> Term:
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(target % self.rank, source % self.rank)
        return self.transpose(*order)

    def narrow(self, axis: int, start: Int, count: Int, step: Int = 1) -> Term:
        """Returns `count` elements of `axis` from `start`. The caller keeps them in bounds."""
        return self.then(build.region(self.shape, {axis % self.rank: (start, step, count)}))

    def entry(self, axis: int, index: int) -> Term:
        """Returns the slice at `index` of `axis`, without that axis."""
        return self.take(self.like(constant(index, np.int64)), axis)

    def take(self, indices: Term, axis: int) -> Term:
        return self.like(build.take(self.graph, self.value, indices.value, axis % self.rank))

    def join(self, axis: int, *others: Term) -> Term:
        return self.then(ops.Concat(axis % self.rank), *others) if others else self

    def pad(self, axis: int, before: Int, after: Int, fill: Operand = 0) -> Term:
        widths = [(before, after) if a == axis % self.rank else (0, 0) for a in range(self.rank)]
        return self.like(build.pad(self.graph, self.value, widths, self.like(fill).value))

    def __matmul__(self, other: Term) -> Term:
        return self.like(build.matmul(self.graph, self.value, other.value))

    def __neg__(self) -> Term:
        return self.apply("negative")

    def __abs__(self) -> Term:
        return self.apply("absolute")

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __mod__ = _binary("floor_divide"), _binary("remainder")
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    __and__ = _binary("logical_and")
    __xor__, __rshift__ = _binary("bitwise_xor"), _binary("right_shift")
