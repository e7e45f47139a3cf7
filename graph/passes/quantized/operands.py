"""Recognises quantised operands: values of the form `(levels - zero) * scale`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...builders.rewriting import operands_of, pairs_of, scalar_of
from ...builders.terms import Term
from ...ir import Graph, Value
from ...shapes import with_rank


@dataclass(frozen=True)
class Weights:
    """Constant weights as `(levels - zero) * scale`, where `levels` are bytes or floats.

    `zero` and `scale` have the rank of `levels`, and broadcast.
    """

    levels: np.ndarray
    zero: np.ndarray
    scale: np.ndarray
    #: If not 0, this many levels along `axis` share an element of `zero` and `scale`.
    block: int = 0
    axis: int = 0

    @staticmethod
    def plain(levels: np.ndarray) -> Weights:
        units = (1,) * levels.ndim
        return Weights(levels, np.zeros(units, np.int16), np.ones(units, np.float32))

    @property
    def is_scaled(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def is_by_row(self) -> bool:
        """Whether `zero` and `scale` vary along the first axis alone."""
        return not self.block and all(x.size == len(x) for x in (self.zero, self.scale))

    def viewed(self, view: ops.View) -> Weights | None:
        if not view.is_static:
            return None
        levels, parameters = view.of_array(self.levels), (self.zero, self.scale)
        if not self.block and all(x.size == 1 for x in parameters):
            zero, scale = (x.reshape([1] * levels.ndim) for x in parameters)
            return Weights(levels, zero, scale)
        if isinstance(view, ops.Transpose):
            zero, scale = (x.transpose(view.order) for x in parameters)
            return Weights(levels, zero, scale, self.block, view.order.index(self.axis))
        if isinstance(view, ops.Slice):
            if any(view.starts) or set(view.steps) != {1}:
                return None
            counts = list(levels.shape)
            counts[self.axis] = -(-counts[self.axis] // (self.block or 1))
            zero, scale = (x[*map(slice, counts)] for x in parameters)
            return replace(self, levels=levels, zero=zero, scale=scale)
        return self._joined(levels) if isinstance(view, ops.Reshape) and not self.block else None

    def _joined(self, levels: np.ndarray) -> Weights | None:
        """Returns block-quantised weights, if the reshape to `levels` merges two such axes."""
        shape = self.levels.shape
        for axis in range(len(shape) - 1):
            joined = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
            if (
                joined == levels.shape
                and self.zero.shape[axis + 1] == self.scale.shape[axis + 1] == 1
            ):
                zero, scale = (x.squeeze(axis + 1) for x in (self.zero, self.scale))
                varies = shape[axis + 1] > 1 and max(zero.shape[axis], scale.shape[axis]) > 1
                return Weights(levels, zero, scale, shape[axis + 1] if varies else 0, axis)
        return None


def weights_of(value: Value) -> Weights | None:
    """Reads an int32 or float32 `value` as constant weights, or returns None.

    It matches the steps of ONNX's `DequantizeLinear`, any of which may be missing.
    """
    op = value.op
    if value.dtype not in (np.int32, np.float32) or value.size == 0:
        return None
    if value.data is not None and value.dtype == np.float32:
        return Weights.plain(value.data)
    if isinstance(op, ops.View):
        inner = weights_of(*value.operands)
        return inner and inner.viewed(op)
    if isinstance(op, ops.Cast):
        return _widened(value.operands[0], value.dtype)
    function = "subtract" if value.dtype == np.int32 else "multiply"
    for source, parameter in pairs_of(value, function):
        numbers = _numbers(parameter)
        if numbers is None or source.shape != value.shape or not (inner := weights_of(source)):
            continue
        numbers = numbers.reshape(with_rank(numbers.shape, value.rank))  # type: ignore[arg-type]
        if inner.block or inner.is_scaled or inner.levels.dtype.kind not in "iu":
            continue
        if function == "multiply":
            return replace(inner, scale=numbers) if np.isfinite(numbers).all() else None
        zero, limits = inner.zero + numbers.astype(np.int64), np.iinfo(inner.levels.dtype)
        fits = limits.min <= zero.min() and zero.max() <= limits.max
        return replace(inner, zero=zero.astype(np.int16)) if fits else None
    return None


def _widened(source: Value, dtype: np.dtype) -> Weights | None:
    if source.data is None:
        return weights_of(source) if source.dtype == np.int32 else None
    floats = ("float16", "bfloat16") if dtype == np.float32 else ()
    if source.dtype.name not in ("int8", "uint8", *floats):
        return None
    return Weights.plain(source.data)


def _numbers(value: Value) -> np.ndarray | None:
    """Returns the elements of a constant, through the casts and views that folding has left."""
    if isinstance(value.op, ops.Cast | ops.View):
        if (data := _numbers(*value.operands)) is None:
            return None
        if isinstance(value.op, ops.View):
            return value.op.of_array(data) if value.op.is_static else None
        return data.astype(value.dtype) if np.can_cast(data.dtype, value.dtype) else None
    return value.data


class Activations(NamedTuple):
    """Quantised activations: `(levels - sum(zeros)) * scale`, seen through `views`.

    Each of `zeros`, and `scale`, has one element.
    """

    levels: Value
    views: Sequence[ops.View] = ()
    zeros: Sequence[Value] = ()
    scale: Value | None = None

    def seen(self, graph: Graph, levels: Value) -> Value:
        """Returns other `levels` through the same views."""
        return functools.reduce(lambda x, view: graph.add(view, x), self.views, levels)


def activations_of(value: Value) -> Activations | None:
    op = value.op
    if value.dtype not in (np.int32, np.float32):
        return None
    if isinstance(op, ops.View):
        inner = activations_of(*value.operands)
        return inner and inner._replace(views=[*inner.views, op])
    if isinstance(op, ops.Cast):
        [source] = value.operands
        if source.dtype in (np.int8, np.uint8):
            return Activations(source)
        return activations_of(source) if source.dtype == np.int32 else None
    function = "subtract" if value.dtype == np.int32 else "multiply"
    for source, number in pairs_of(value, function):
        if number.size == 1 and source.shape == value.shape and (inner := activations_of(source)):
            if function == "subtract":
                return inner._replace(zeros=[*inner.zeros, number])
            return None if inner.scale else inner._replace(scale=number)
    return None


class Rounding(NamedTuple):
    """A quantisation to the bytes that are nearest to `steps + zero`."""

    steps: Value
    zero: float

    def levels(self, graph: Graph, dtype: np.dtype | type[np.integer]) -> Value:
        """Adds the nodes that `rounding_of` reads."""
        limits, level = np.iinfo(dtype), Term(graph, self.steps).apply("rint") + self.zero
        return level.apply("saturate", limits.min, limits.max).cast(dtype).value


def rounding_of(value: Value) -> Rounding | None:
    """Matches `value` as the result of ONNX's `QuantizeLinear` with a constant zero point."""
    if not isinstance(value.op, ops.Cast) or value.dtype not in (np.int8, np.uint8):
        return None
    [level], limits = value.operands, np.iinfo(value.dtype)
    numbers: list[Any] = []
    for function in ("saturate", "add"):
        operands = operands_of(level, function)
        if not operands or any(x.data is None or x.shape != () for x in operands[1:]):
            return None
        level, numbers = operands[0], [*numbers, *map(scalar_of, operands[1:])]
    low, high, zero = numbers
    steps = operands_of(level, "rint")
    is_whole = (low, high) == (limits.min, limits.max) and zero in range(limits.min, limits.max + 1)
    return Rounding(steps[0], zero) if steps and is_whole and level.dtype == np.float32 else None


def has_narrow_values(graph: Graph) -> bool:
    dtypes = {value.dtype for node in graph.nodes for value in node.inputs}
    return any(dtype.itemsize <= 2 and dtype.kind != "b" for dtype in dtypes)
