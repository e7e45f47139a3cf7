"""ONNX's random operators.

Each node has a stream of its own, which goes on from call to call. Its numbers are those of the
SplitMix64 generator, a hash of the position, so they are elementwise work like any other.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from ... import ops
from ... import symbolic as sym
from ...builders import low_bits
from ...builders.terms import Term
from ...ops.views import require_sizes
from ...random_streams import RandomStreams
from ...symbolic import Shape
from .conversion import OperatorCall, converts


def _bits(call: OperatorCall, shape: Shape) -> Term:
    node, seed = call.node, call.attribute("seed", None)
    streams = node.memory.setdefault("streams", RandomStreams())
    stream = streams[f"{node.location} {node.outputs}", seed if seed is None else float(seed)]
    require_sizes(call.graph.require, shape)
    count = sym.product(shape)
    start = call.graph.add(ops.Draw(stream, count))
    x = Term.positions(call.graph, count).reshape(*shape).cast(np.uint64) + start
    x = x * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def _uniform(call: OperatorCall, shape: Shape, dtype: DTypeLike) -> Term:
    """Returns uniform numbers in [0, 1) with the bits of `dtype`, as float32 or float64."""
    bits = {"float16": 11, "bfloat16": 8, "float64": 53}.get(np.dtype(dtype).name, 24)
    wide = np.float64 if bits == 53 else np.float32
    return (_bits(call, shape) >> 64 - bits).cast(np.int64).cast(wide) * 2.0**-bits


def _wanted(call: OperatorCall) -> tuple[Shape, np.dtype]:
    if call.node.operator.endswith("Like"):
        shape, dtype = call[0].shape, call.dtype("dtype", call[0].dtype)
    else:
        shape, dtype = tuple(call.attribute("shape")), call.dtype("dtype", np.float32)
    call.graph.require(int(dtype.kind not in "biuc"), f"expected a float type, got {dtype}")
    return shape, dtype


@converts("RandomUniform", "RandomUniformLike", as_stored=True)
def _random_uniform(call: OperatorCall) -> Term:
    (shape, dtype), low, high = _wanted(call), call.attribute("low", 0), call.attribute("high", 1)
    return (_uniform(call, shape, dtype) * (high - low) + low).cast(dtype)


@converts("RandomNormal", "RandomNormalLike", as_stored=True)
def _random_normal(call: OperatorCall) -> Term:
    """Converts RandomNormal and RandomNormalLike, by the Box-Muller transform."""
    shape, dtype = _wanted(call)
    u, v = (_uniform(call, shape, dtype if dtype.itemsize > 4 else np.float32) for _ in range(2))
    normal = (-2 * (1 - u).apply("log")).apply("sqrt") * (v * math.tau).apply("cos")
    return (normal * call.attribute("scale", 1) + call.attribute("mean", 0)).cast(dtype)


@converts("Bernoulli", as_stored=True)
def _bernoulli(call: OperatorCall) -> Term:
    chance = call.term(0).widened()
    hits = _uniform(call, chance.shape, chance.dtype) < chance
    return hits.cast(call.dtype("dtype", call[0].dtype))


@converts("Multinomial")
def _multinomial(call: OperatorCall) -> Term:
    """Converts Multinomial, by finding a uniform draw among the cumulative weights."""
    logits = call.term(0).cast(np.float64)
    batch, classes = logits.shape
    call.graph.require(sym.less(0, classes), "expected at least one class")
    weights = (logits - logits.reduce("maximum", [1])).apply("exp")
    running = weights.then(ops.Accumulate("add", 1)).reshape(batch, 1, classes)
    shares = _uniform(call, (batch, call.attribute("sample_size", 1), 1), np.float64)
    passed = running <= shares * running.narrow(2, classes - 1, 1)
    return passed.cast(call.dtype("dtype", np.int32)).reduce("add", [2], keep=False)


@converts("Dropout", as_stored=True)
def _dropout(call: OperatorCall) -> list[Term]:
    graph, x, training = call.graph, call.term(0), call.optional(2)
    if not (training and graph.shapes.guard(call.size(2, "training_mode"))):
        return [x, Term.number(graph, 1, bool if call.opset >= 10 else x.dtype).expand(*x.shape)]
    wide = low_bits.decoded(x).widened()
    ratio = low_bits.converted(call.optional_term(1) or wide.like(0.5), wide.dtype).reshape()
    kept = _uniform(call, x.shape, wide.dtype) >= ratio
    return [low_bits.converted(wide * kept.cast(wide.dtype) * (1 / (1 - ratio)), x.dtype), kept]
