"""The QLinear operators that are not products: bytes in, and bytes out.

Each takes its float steps in the order of ONNX Runtime's CPU kernel, so that it rounds alike.
"""

from __future__ import annotations

import numpy as np

from ... import ops
from ... import symbolic as sym
from ...builders import spatial
from ...builders.terms import Term
from ...ir import Value
from ..images.sliding import pool_op
from ..operators.conversion import OperatorCall, converts, only_result
from .operands import QuantizationGrid, channels_first, channels_restored, grid_at, quantized_input


@converts("com.microsoft::QuantizeLinear", "com.microsoft::DequantizeLinear", as_stored=True)
def _as_standard(call: OperatorCall) -> Term:
    return only_result(call, _standard_name(call))


@converts("com.microsoft::QLinearAdd", as_stored=True)
def _add(call: OperatorCall) -> Term:
    (a, a_grid), (b, b_grid) = quantized_input(call, 0), quantized_input(call, 3)
    target = grid_at(call, 6, a.dtype)
    if a.shape[-1:] in ((), (1,)) and b.shape[-1:] not in ((), (1,)):
        a, a_grid, b, b_grid = b, b_grid, a, a_grid  # The one that repeats is added first.
    a_ratio, b_ratio = a_grid.scale / target.scale, b_grid.scale / target.scale
    a, b, a_zero, b_zero, zero = (
        x.cast(np.float32) for x in (a, b, a_grid.zero, b_grid.zero, target.zero)
    )
    offset = zero - a_zero.apply("multiply_add", a_ratio, b_zero * b_ratio)
    level = a.apply("multiply_add", a_ratio, b.apply("multiply_add", b_ratio, offset))
    return target.nearest(level)


@converts("com.microsoft::QLinearMul", as_stored=True)
def _multiply(call: OperatorCall) -> Term:
    (a, a_grid), (b, b_grid) = quantized_input(call, 0), quantized_input(call, 3)
    target = grid_at(call, 6, a.dtype)
    product = (a_grid.centred(a) * b_grid.centred(b)).cast(np.float32)
    ratio = a_grid.scale * b_grid.scale / target.scale
    return target.nearest(product * ratio + target.zero.cast(np.float32))


@converts("com.microsoft::QLinearLeakyRelu", "com.microsoft::QLinearSigmoid", as_stored=True)
def _activation(call: OperatorCall) -> Term:
    x, source = quantized_input(call, 0)
    result = only_result(call.with_inputs(source.dequantize(x).value), _standard_name(call))
    return grid_at(call, 3, x.dtype).quantize(result)


@converts("com.microsoft::QLinearSoftmax", as_stored=True)
def _softmax(call: OperatorCall) -> Term:
    x, source = quantized_input(call, 0)
    target = grid_at(call, 3, x.dtype)
    axis = call.axis(-1)
    axes = (axis,) if call.attribute("opset") >= 13 else tuple(range(axis, x.rank))
    shares = source.dequantize(x).then(ops.Softmax(axes))
    # ONNX Runtime takes 1 to be a whole number of steps.
    return target.level(shares * (1 / target.scale).apply("floor"))


@converts("com.microsoft::QLinearConcat", as_stored=True)
def _concatenate(call: OperatorCall) -> Value:
    count = len(call.node.inputs)
    message = "expected a scale and a zero point, and then inputs in threes"
    call.graph.require(int(count > 2 and count % 3 == 2), message)
    target = grid_at(call, 0, call[2].dtype)
    parts = [_requantized(call, position, target).value for position in range(2, count, 3)]
    axis = call.graph.axis(call.attribute("axis"), parts[0].rank)
    return call.graph.add(ops.Concat(axis), *parts)


@converts("com.microsoft::QLinearWhere", as_stored=True)
def _where(call: OperatorCall) -> Term:
    target = grid_at(call, 7, call[1].dtype)
    return call.term(0).choose(_requantized(call, 1, target), _requantized(call, 4, target))


@converts("com.microsoft::QLinearGlobalAveragePool", as_stored=True)
def _global_average_pool(call: OperatorCall) -> Term:
    x, source = quantized_input(call, 0)
    target = grid_at(call, 3, x.dtype)
    return channels_restored(call, _image_mean(channels_first(call, x), source, target))


@converts("com.microsoft::QLinearAveragePool", as_stored=True)
def _average_pool(call: OperatorCall) -> Term:
    x, source = quantized_input(call, 0)
    target, x = grid_at(call, 3, x.dtype), channels_first(call, x)
    op = pool_op(call, "add")
    if op.sizes == x.shape[2:] and all(pair == (0, 0) for pair in op.motion.widths):
        return channels_restored(call, _image_mean(x, source, target))
    image = source.dequantize(x)
    if call.attribute("count_include_pad", 0):  # Unlike AveragePool, also what `ceil_mode` adds.
        mean = image.like(spatial.pool(call.graph, op, image.value)) / sym.product(op.sizes)
    else:
        mean = only_result(call.with_inputs(image.value), "AveragePool")
    level = target.nearest(mean / target.scale + target.zero.cast(np.float32))
    return channels_restored(call, level)


def _standard_name(call: OperatorCall) -> str:
    return call.node.operator.removeprefix("com.microsoft::").removeprefix("QLinear")


def _image_mean(x: Term, source: QuantizationGrid, target: QuantizationGrid) -> Term:
    count = Term.number(x.graph, sym.product(x.shape[2:]), np.float32)
    total = source.centred(x).reduce("add", range(2, x.rank))
    return target.level(total.cast(np.float32) * (source.scale / (target.scale * count)))


def _requantized(call: OperatorCall, position: int, target: QuantizationGrid) -> Term:
    x, source = quantized_input(call, position)
    call.graph.require(int(x.dtype == target.zero.dtype), "dtypes differ")
    return x if source.is_same(target) else target.quantize(source.dequantize(x))
