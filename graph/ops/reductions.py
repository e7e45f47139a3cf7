"""Reductions, and the ops that are made of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ..contents import object_array
from ..ir import Graph, Node, Op, Value, constant
from ..shapes import Require, TensorType
from .elementwise import FUNCTIONS, Elementwise, convert


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces along sorted `axes` by an elementwise function. The axes stay, with size 1."""

    function: str
    axes: tuple[int, ...]
    mean: bool = False

    reduces = True

    @property
    def name(self) -> str:
        return "reduce_mean" if self.mean else f"reduce_{self.function}"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        supported = x.dtype.kind in ("f" if self.mean else FUNCTIONS[self.function].kinds)
        require(int(supported), f"{self.name} has no kernel for {x.dtype}")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(x.dtype, shape)

    def fold(self, node: Node, *contents: np.ndarray) -> np.ndarray | None:
        [x], dtype = contents, node.output.dtype
        combine = FUNCTIONS[self.function].on_integers
        if self.mean or dtype.kind == "f" or node.output.size != 1 or not x.size or not combine:
            return None
        return object_array([convert(functools.reduce(combine, x.flat), dtype)], (1,) * x.ndim)


@dataclass(frozen=True)
class FindExtreme(Op):
    """Argmax or argmin: the first or last position of the extreme along `axis`, which stays as 1.

    A NaN beats every number.
    """

    function: str
    axis: int
    last: bool

    @property
    def name(self) -> str:
        return f"arg{self.function[:3]}"

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        shape = inputs[0].shape
        return TensorType(np.dtype(np.int64), (*shape[: self.axis], 1, *shape[self.axis + 1 :]))


@dataclass(frozen=True)
class Composite(Op):
    """An op on floats along sorted `axes`. Passes see it whole; kernels get its expansion."""

    axes: tuple[int, ...]

    def infer(self, require: Require, *inputs: Value) -> TensorType:
        [x] = inputs
        require(int(x.dtype.kind == "f"), f"{self.name} has kernels for floats; none for {x.dtype}")
        return x.type

    def expand(self, graph: Graph, x: Value) -> Value:
        """Adds the elementwise ops and reductions that compute this op."""
        raise NotImplementedError


def _divide_rows(graph: Graph, x: Value, divisors: Value) -> Value:
    scales = graph.add(Elementwise("divide"), constant(1, x.dtype), divisors)
    return graph.add(Elementwise("multiply"), x, scales)


@dataclass(frozen=True)
class Softmax(Composite):
    def expand(self, graph: Graph, x: Value) -> Value:
        shifted = graph.add(Elementwise("subtract"), x, graph.add(Reduce("maximum", self.axes), x))
        weights = graph.add(Elementwise("exp"), shifted)
        return _divide_rows(graph, weights, graph.add(Reduce("add", self.axes), weights))


@dataclass(frozen=True)
class LayerNorm(Composite):
    """Normalises to zero mean and unit variance. A scale and a bias are separate ops that fuse."""

    epsilon: float

    def expand(self, graph: Graph, x: Value) -> Value:
        mean = Reduce("add", self.axes, mean=True)
        centred = graph.add(Elementwise("subtract"), x, graph.add(mean, x))
        variance = graph.add(mean, graph.add(Elementwise("multiply"), centred, centred))
        padded = graph.add(Elementwise("add"), variance, constant(self.epsilon, x.dtype))
        return _divide_rows(graph, centred, graph.add(Elementwise("sqrt"), padded))
