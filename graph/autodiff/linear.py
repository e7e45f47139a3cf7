"""Transpose rules of the linear ops. Those of views are in `cotangents.py`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.numpy_loops import fourier
from ..ir import Value
from ..numpy_api.creation import arange
from ..numpy_api.dispatch import Array, as_array, new_array
from ..ops.derivatives import Empty, Mark
from ..ops.linalg import SparseProduct
from ..shapes import TensorType
from ..symbolic import Int
from ..tracing.recorder import graph
from .rules import (
    OpCall,
    fitted,
    is_inexact,
    linear,
    or_zeros,
    reshaped,
    scatter_add,
    tangent,
    times,
    zeros,
)

_VIEWS = ops.Slice, ops.Reshape, ops.Transpose, ops.Bitcast


@tangent(*_VIEWS, ops.Concat, ops.Update, ops.Gather, ops.Scatter)
def _moved(call: OpCall, *tangents: Array) -> Array:
    """The tangent rule of ops that only move elements: the same op on the tangents."""
    pairs = enumerate(zip(tangents, call.inputs, strict=True))
    return call.again({n: or_zeros(*pair) for n, pair in pairs if is_inexact(pair[1].dtype)})


@tangent(Mark)
def _marked(call: OpCall, source: Array, _: Array) -> Array:
    return source


@linear(Mark, ops.Expand, ops.Copy, ops.OnDevice, ops.DeviceCopy, ops.Cast)
def _as_it_is(call: OpCall, cotangent: Array) -> Array:
    return cotangent


@linear(ops.Windows)
def _overlapped(call: OpCall, cotangent: Array) -> Array:
    x = call.inputs[0].value
    places = graph().add(call.op, reshaped(build.positions(graph(), x.size), x.shape))
    total = scatter_add(zeros(Value(x.dtype, (x.size,))), 0, places, cotangent.value)
    return new_array(reshaped(total, x.shape))


def of_last_writes(rows: Value, axis: int, indices: Value, table: Value) -> Value:
    """Returns the `rows` of a scatter into `table`, zeroed where a later one overwrites them."""
    order = reshaped(build.positions(graph(), indices.size), indices.shape)
    blank = graph().add(Empty(TensorType(order.dtype, (table.shape[axis],))))
    lasts = graph().add(ops.Gather(0), graph().add(ops.Scatter(0), blank, indices, order), indices)
    flags = (new_array(lasts) == new_array(order))[(..., *[None] * (table.rank - axis - 1))]
    return as_array(np.where(flags, new_array(rows), 0)).value


@linear("reduce_add", "reduce_mean")
def _spread(call: OpCall, cotangent: Array) -> Array:
    shape = call.inputs[0].value.shape
    if call.op.mean:
        count = as_array(sym.product(shape[axis] for axis in call.op.axes))
        cotangent = cotangent / count.astype(np.promote_types(cotangent.dtype, np.float32))
    return new_array(build.expand(graph(), cotangent.value, shape))


@linear("accumulate_add")
def _from_the_end(call: OpCall, cotangent: Array) -> Array:
    return new_array(graph().add(replace(call.op, reverse=not call.op.reverse), cotangent.value))


def _times_matrix(a: Array, b: Array) -> Array:
    """Returns `a @ b`. An outer product is elementwise, so it fuses with the sum it joins."""
    return times(a, b) if a.value.shape[-1] == 1 else a @ b


def _without_dropped(call: OpCall, factor: Array, cotangent: Array, axis: int) -> Array:
    """Returns `factor` with zeros for NaN and infinity in the rows or columns that a mask drops."""
    if not call.is_masked:
        return factor
    return np.where(np.isfinite(factor) | (cotangent != 0).any(axis, keepdims=True), factor, 0)


@linear(ops.MatMul, operand=0)
def _of_left_factor(call: OpCall, cotangent: Array) -> Array:
    a, b = call.inputs
    product = _times_matrix(cotangent, _without_dropped(call, b, cotangent, -2).mT)
    return new_array(fitted(product.value, (*product.value.shape[:-2], *a.value.shape[-2:])))


@linear(ops.MatMul, operand=1)
def _of_right_factor(call: OpCall, cotangent: Array) -> Array:
    a, b = call.inputs
    if a.ndim > 2 and set(b.value.shape[:-2]) <= {1}:
        # A matrix that a batch shares gets one product of all its rows.
        rows = sym.product(a.value.shape[:-1])
        a, cotangent = (x.reshape(rows, x.value.shape[-1]) for x in (a, cotangent))
    product = _times_matrix(_without_dropped(call, a, cotangent, -1).mT, cotangent)
    product = product[(None,) * (b.ndim - product.ndim)]
    return new_array(fitted(product.value, (*product.value.shape[:-2], *b.value.shape[-2:])))


@linear(SparseProduct, operand=0)
def _of_stored_elements(call: OpCall, cotangent: Array) -> Array:
    data, major, minor, x = call.inputs
    if call.op.layout != "coo":
        major = np.searchsorted(major[1:], arange(data.size), "right")
    rows, columns = (minor, major) if call.op.layout == "csc" else (major, minor)
    return new_array(fitted(times(cotangent[rows], x[columns]).sum(1).value, data.value.shape))


@linear(SparseProduct, operand=3)
def _of_dense_factor(call: OpCall, cotangent: Array) -> Array:
    data, major, minor, x = (x.value for x in call.inputs)
    layout = {"csr": "csc", "csc": "csr", "coo": "coo"}[call.op.layout]
    indices = (minor, major) if layout == "coo" else (major, minor)
    return new_array(
        graph().add(SparseProduct(layout, x.shape[0]), data, *indices, cotangent.value)
    )


@linear("fft", "ifft", "rfft_n_even", "irfft")
def _inverse_transform(call: OpCall, cotangent: Array) -> Array:
    (name, points), (x, scale) = call.op.transform, call.inputs
    if name == "rfft":
        cotangent = cotangent / _multiplicities(points, scale.dtype)
    other = name[1:] if name[0] == "i" else f"i{name}"
    result = new_array(fourier(graph(), other, cotangent.value, points, scale.value))
    if name == "irfft":
        result = result * _multiplicities(points, scale.dtype)
    # The signal was cut or padded to its points.
    size, shape = x.value.shape[-1], result.value.shape
    kept = fitted(result.value, (*shape[:-1], sym.minimum(size, shape[-1])))
    widths = [(0, 0)] * (x.ndim - 1) + [(0, size - kept.shape[-1])]
    return new_array(build.pad(graph(), kept, widths, as_array(x.dtype.type(0)).value))


def _multiplicities(points: Int, dtype: np.dtype) -> Array:
    """Returns how many frequencies of a full FFT each frequency of a real FFT stands for."""
    twice = 2 * arange(points // 2 + 1)
    return np.where((twice == 0) | (twice == as_array(points)), 1, 2).astype(dtype)
