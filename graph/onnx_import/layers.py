"""ONNX's neural-network layers."""

from __future__ import annotations

from .. import build, ops
from .. import symbolic as sym
from ..ir import Value
from ..shapes import require_broadcast_to
from .conversion import Call, converts
from .protobuf import dtype_of


@converts("MatMul")
def _matmul(call: Call) -> Value:
    return build.matmul(call.graph, call[0], call[1])


@converts("Gemm")
def _gemm(call: Call) -> Value:
    graph = call.graph

    def scaled(x: Value, name: str) -> Value:
        factor = call.attribute(name, 1.0)
        return x if factor == 1 else call.apply("multiply", x, factor)

    a, b = (
        build.transpose(graph, call[position], (1, 0) if call.attribute(name, 0) else (0, 1))
        for position, name in enumerate(("transA", "transB"))
    )
    product = scaled(build.matmul(graph, a, b), "alpha")
    if (bias := call.optional(2)) is None:
        return product
    require_broadcast_to(graph.require, bias.shape, product.shape)
    return call.apply("add", product, scaled(bias, "beta"))


@converts("Conv")
def _convolve(call: Call) -> Value:
    x, weights = call[0], call[1]
    rank = x.rank - 2
    call.graph.require(
        int(rank > 0 and weights.rank == x.rank), "expected equal ranks of 3 or more"
    )
    steps, dilations = (
        tuple(call.attribute(name, [1] * rank)) for name in ("strides", "dilations")
    )
    groups = call.attribute("group", 1)
    positive = min(groups, *steps, *dilations) > 0
    call.graph.require(int(positive), "expected positive strides, dilations and group")
    pads = call.attribute("pads", [0] * 2 * rank)
    widths = list(zip(pads[:rank], pads[rank:], strict=True))
    mode = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode.startswith("SAME"):
        for axis, (step, dilation) in enumerate(zip(steps, dilations, strict=True)):
            size, span = x.shape[axis + 2], (weights.shape[axis + 2] - 1) * dilation + 1
            total = sym.maximum((sym.ceil_divide(size, step) - 1) * step + span - size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            widths[axis] = before, total - before
    options = {"steps": steps, "dilations": dilations, "widths": widths, "groups": groups}
    return build.convolve(call.graph, x, weights, call.optional(2), **options)


@converts("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    x = call[0]
    axes = (call.axis(-1),) if call.opset >= 13 else tuple(range(call.axis(1), x.rank))
    if call.node.operator == "LogSoftmax":
        return build.log_softmax(call.graph, x, axes)
    return call.graph.add(ops.Softmax(axes), x)


@converts("LayerNormalization")
def _layer_norm(call: Call) -> list[Value]:
    graph, x = call.graph, call[0]
    axes, epsilon = tuple(range(call.axis(-1), x.rank)), call.attribute("epsilon", 1e-5)
    wide = build.cast(graph, x, dtype_of(call.attribute("stash_type", 1), call.node.place))
    normal = graph.add(ops.LayerNorm(axes, epsilon), max(x, wide, key=lambda v: v.dtype.itemsize))
    result = call.apply("multiply", build.cast(graph, normal, x.dtype), call[1])
    if bias := call.optional(2):
        result = call.apply("add", result, bias)
    mean = build.reduce(graph, "mean", wide, axes)
    centred = call.apply("subtract", wide, mean)
    variance = build.reduce(graph, "mean", call.apply("multiply", centred, centred), axes)
    return [
        result,
        mean,
        call.apply("divide", 1, call.apply("sqrt", call.apply("add", variance, epsilon))),
    ]


@converts("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    if call.attribute("training_mode", 0) or not call.attribute("spatial", 1):
        raise call.unsupported("training mode or spatial=0")
    graph, x = call.graph, call[0]
    shape = (x.shape[1], *[1] * (x.rank - 2))
    scale, bias, mean, variance = (
        build.reshape(graph, build.cast(graph, value, x.dtype), shape) for value in call.inputs[1:]
    )
    deviation = call.apply("sqrt", call.apply("add", variance, call.attribute("epsilon", 1e-5)))
    factor = call.apply("divide", scale, deviation)
    return call.apply("add", call.apply("multiply", call.apply("subtract", x, mean), factor), bias)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Value:
    function = "maximum" if call.node.operator == "GlobalMaxPool" else "mean"
    return build.reduce(call.graph, function, call[0], range(2, call[0].rank))
