"""Derivative rules of reductions, scans and sorts. Ties share a derivative equally."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build, control, spatial
from ..builders.control import TRUE
from ..builders.formats import NHWC
from ..ir import Value
from ..numpy_api.dispatch import Array, new_array
from ..ops.selection import Sort
from ..ops.sliding import Convolution, Pooling
from ..ops.ufuncs import UfuncAccumulate
from ..symbolic import Int
from ..tracing.recorder import graph
from .rules import OpCall, expansion, fitted, reshaped, summed_to, tangent, times


@tangent("reduce_maximum", "reduce_minimum")
def _extreme(call: OpCall, dx: Array) -> Array:
    ties = (call.inputs[0] == call.output).astype(dx.dtype)
    return times(
        times(dx, ties).sum(call.op.axes, keepdims=True), 1 / ties.sum(call.op.axes, keepdims=True)
    )


@tangent("logsumexp")
def _logsumexp(call: OpCall, dx: Array, _: Array) -> Array:
    x, y = call.inputs[0], call.output
    return new_array(summed_to(times(dx, np.exp(x - y)).value, y.value.shape))


@tangent("reduce_multiply")
def _product(call: OpCall, dx: Array) -> Array:
    """The tangent of `prod`. Each slope multiplies the other factors, since one may be zero."""
    axes, shape = call.op.axes, dx.value.shape
    order = ops.Transpose((*(axis for axis in range(dx.ndim) if axis not in axes), *axes))
    moved, last = graph().add(order, call.inputs[0].value), dx.ndim - len(axes)
    rows = reshaped(moved, (*moved.shape[:last], sym.product(shape[axis] for axis in axes)))
    before, after = (
        graph().add(ops.Accumulate("multiply", last, True, reverse), rows)
        for reverse in (False, True)
    )
    others = reshaped(build.apply(graph(), "multiply", before, after), moved.shape)
    return times(dx, new_array(graph().add(order.inverse, others))).sum(axes, keepdims=True)


@tangent(Sort)
def _sorted(call: OpCall, dx: Array) -> Array:
    y = call.output
    moved = np.take_along_axis(dx, np.argsort(call.inputs[0], -1), -1).ravel()
    is_first = np.ones_like(y, bool)
    is_first[..., 1:] = y[..., 1:] != y[..., :-1]
    runs = is_first.ravel().cumsum() - 1
    totals, counts = np.zeros_like(moved), np.zeros_like(moved)
    np.add.at(totals, runs, moved)
    np.add.at(counts, runs, 1)
    return new_array(reshaped((totals[runs] / counts[runs]).value, y.value.shape))


def _repeated(count: Int, state: Value, trip: Callable[[Value, Int], Value]) -> Value:
    index, most = graph().shapes.new_index(sym.SIZE_LIMIT), build.scalars(graph(), [count])
    [last] = control.loop(
        graph(), most, TRUE, [state], lambda x: (TRUE, [trip(x[0], index)]), index
    )
    return last


def _running(function: np.ufunc, x: Array, axis: int) -> Array:
    """Builds `function.accumulate` as a loop."""

    def trip(totals: Value, index: Int) -> Value:
        earlier, own = (build.narrow(graph(), totals, axis, index + n, 1) for n in (0, 1))
        total = function(new_array(earlier), new_array(own)).value
        return graph().add(ops.Update(own.op), totals, total)  # type: ignore[arg-type]

    return new_array(_repeated(x.value.shape[axis] - 1, x.value, trip))


@expansion("accumulate_multiply", "accumulate_maximum", "accumulate_minimum")
def _accumulated(call: OpCall, x: Array) -> Array:
    op, shape = call.op, x.value.shape
    x = np.flip(x, op.axis) if op.reverse else x
    if op.exclusive:
        widths = [(int(axis == op.axis), 0) for axis in range(x.ndim)]
        padded = build.pad(graph(), x.value, widths, build.neutral(op.function, x.dtype))
        x = new_array(fitted(padded, shape))
    totals = _running(getattr(np, op.function), x, op.axis)
    return np.flip(totals, op.axis) if op.reverse else totals


@expansion(UfuncAccumulate)
def _accumulated_by_ufunc(call: OpCall, x: Array) -> Array:
    totals = _running(call.op.loop.ufunc, x, 0)
    return totals[-1][None] if call.op.only_last else totals


@expansion("scatter by a function")
def _scattered(call: OpCall, data: Array, indices: Array, new: Array) -> Array:
    axis, shape, count = call.op.axis, data.value.shape, indices.value.size
    before, after = shape[:axis], shape[axis + 1 :]
    rows = build.expand(graph(), new.value, (*before, *indices.value.shape, *after))
    rows, places = reshaped(rows, (*before, count, *after)), reshaped(indices.value, (count,))

    def trip(table: Value, index: Int) -> Value:
        place = build.narrow(graph(), places, 0, index, 1)
        operands = (
            graph().add(ops.Gather(axis), table, place),
            build.narrow(graph(), rows, axis, index, 1),
        )
        return graph().add(
            ops.Scatter(axis), table, place, build.apply(graph(), call.op.function, *operands)
        )

    return new_array(_repeated(count, data.value, trip))


@tangent(ops.Softmax)
def _softmax(call: OpCall, dx: Array) -> Array:
    weighted = times(dx, call.output)
    return weighted - times(weighted.sum(call.op.axes, keepdims=True), call.output)


expansion(ops.LayerNorm)(lambda call, x: call.op.expand(graph(), x.value))
expansion(Pooling)(lambda call, x: spatial.pool_by_reduction(graph(), call.op, x.value))


@expansion(Convolution)
def _convolved(call: OpCall, image: Array, weights: Array, bias: Array) -> Value:
    operands = (spatial.loaded(graph(), x.value) for x in (image, weights))
    op, (x, kernel) = call.op, operands
    result = spatial.convolve_by_product(graph(), x, kernel, bias.value, op.motion, op.groups)
    return NHWC.store(graph(), result)
