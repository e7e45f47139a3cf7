"""Rewrites matmuls, convolutions and gathers to read quantised weights without widening them."""

from __future__ import annotations

import math

import numpy as np

from ....base.device_names import CPU
from ... import ops
from ...builders import build
from ...builders.rewriting import node_pass
from ...builders.terms import Term
from ...ir import Graph, Node, Op, Value, constant
from ...ops.quantized import QuantizedProduct, RoundBlocks
from ...ops.sliding import Convolution
from ...symbolic import Int
from . import formats
from .operands import Activations, Weights, activations_of, weights_of

# Fewer 16-bit weights than this stay in the cache even when they are widened.
_LEAST_HALVES = 1 << 16
# Fewer columns would leave lanes idle, which the kernels for float32 avoid.
_LEAST_COLUMNS = 16
# Half of an int32 is for the products, and half for the bias.
_MOST_SUM = 1 << 30


@node_pass
def find_quantized_products(graph: Graph, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, ops.MatMul | Convolution) or node.device != CPU:
        return None
    if (weights := weights_of(node.inputs[1])) and isinstance(op, ops.MatMul):
        weights = weights.viewed(ops.Transpose((1, 0))) if weights.levels.ndim == 2 else None
    if weights is None:
        return None
    activations = activations_of(node.inputs[0])
    if activations and _suits_integers(node, activations, weights):
        return _in_integers(graph, node, activations, weights).value
    if isinstance(op, ops.MatMul) and node.output.dtype == np.float32:
        return _in_floats(Term(graph, node.inputs[0]), weights, op.rounds_in)
    return None


def _in_floats(x: Term, weights: Weights, rounds_in: int) -> Value | None:
    depth = weights.levels.shape[1]
    if weights.levels.itemsize > 1:
        is_large = weights.levels.size >= _LEAST_HALVES and len(weights.levels) >= _LEAST_COLUMNS
        if not (is_large and (packed := formats.as_halves(weights.levels))):
            return None
    elif weights.is_by_row:
        size = rounds_in or depth
        packed = formats.as_blocks(weights, next((n for n in formats.BLOCKS if size % n == 0), 16))
    elif weights.block and weights.axis == 1 and weights.block % min(formats.BLOCKS) == 0:
        packed = formats.as_blocks(weights, math.gcd(weights.block, max(formats.BLOCKS)))
    else:
        return None
    x = x.pad(-1, 0, packed.depth - depth)
    if rounds_in and packed.format.block:
        x = x.then(RoundBlocks(packed.format.block))
    return x.then(QuantizedProduct(packed.format), x.like(constant(packed.words))).value


def _suits_integers(node: Node, activations: Activations, weights: Weights) -> bool:
    levels, zero, op = weights.levels, weights.zero, node.op
    if levels.itemsize != 1 or not weights.is_by_row or not _has_level_for_zero(activations):
        return False
    spread = max(int(levels.max()) - int(zero.min()), int(zero.max()) - int(levels.min()))
    # Sums of floats do not wrap around.
    if node.output.dtype == np.float32 and 255 * spread * levels[0].size >= _MOST_SUM:
        return False
    if not isinstance(op, Convolution):
        return True
    if math.prod(levels.shape[1:-1]) > QuantizedProduct.MOST_TAPS:
        return False
    if op.groups == 1 or _is_depthwise(op, levels):
        return True
    return levels.shape[-1] % 4 == 0 and not _signed(weights)[1].any()


def _is_depthwise(op: Op, levels: np.ndarray) -> bool:
    return isinstance(op, Convolution) and levels.shape[-1] == 1 and len(levels) == op.groups > 1


def _signed(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weights as int8, and each column's zero point: 0 if the range allows."""
    levels, zero = weights.levels, weights.zero
    ends = [
        end(levels, tuple(range(1, levels.ndim)), keepdims=True) - zero for end in (np.min, np.max)
    ]
    if ends[0].min() < -128 or ends[1].max() > 127:
        middle = np.full_like(zero, 128 if levels.dtype == np.uint8 else 0)
    else:
        middle = zero
    return (levels.view(np.uint8) - middle.astype(np.uint8)).view(np.int8), (zero - middle).ravel()


def _in_integers(graph: Graph, node: Node, activations: Activations, weights: Weights) -> Term:
    """Builds an integer matmul or convolution of the raw bytes, corrected for the zero points."""
    op, x = node.op, Term(graph, activations.seen(graph, activations.levels))
    zero = Term.number(graph, 0, np.int32)
    for number in activations.zeros:
        zero += x.like(number).reshape()
    if x.dtype == np.int8:
        x, zero = (x.cast(np.int32) + 128).cast(np.uint8), zero + 128
    if is_depthwise := _is_depthwise(op, weights.levels):
        levels, weight_zero = weights.levels - weights.zero, np.zeros(1, np.int16)
        packed = formats.as_taps(levels)
        filling = packed.depth - len(levels)
    else:
        levels, weight_zero = _signed(weights)
        packed = formats.as_bytes(levels)
        filling = packed.depth - levels.shape[-1]
    product = QuantizedProduct(packed.format)
    widths: list[tuple[Int, Int]] = [(0, 0)] * (x.rank - 1)
    if isinstance(op, Convolution):
        windows, groups = op.motion.windows(levels.shape[1:-1]), 1 if is_depthwise else op.groups
        product = QuantizedProduct(packed.format, windows, groups)
        widths = [(0, 0), *op.motion.widths]
    x = x.like(build.pad(graph, x.value, [*widths, (0, filling)], zero.cast(np.uint8).value))
    sums = x.then(product, x.like(constant(packed.words)))

    rows = levels.reshape(len(levels), -1)
    totals = rows.sum(1, np.int32) - weight_zero.astype(np.int32) * np.int32(rows.shape[1])
    offsets = zero * constant(-totals)
    if weight_zero.any():
        own = x.narrow(-1, 0, levels.shape[-1]) if filling else x
        sums -= _row_sums(own, product) * constant(weight_zero, np.int32)
    bias = x.like(node.inputs[2]) if isinstance(op, Convolution) else None
    if node.output.dtype == np.int32:
        return sums + (offsets + bias if bias else offsets)

    scale = x.like(constant(weights.scale.ravel()))
    if activations.scale:
        scale = x.like(activations.scale).reshape() * scale
    if bias and (whole := _in_steps(bias.value, activations, weights)):
        offsets, bias = offsets + whole, None
    result = (sums + offsets).cast(np.float32) * scale
    return result + bias if bias else result


def _has_level_for_zero(activations: Activations) -> bool:
    """Whether the zero point is sure to be one of the levels, so that padding can hold it."""
    limits, zeros = np.iinfo(activations.levels.dtype), activations.zeros
    if all(zero.data is not None for zero in zeros):
        return limits.min <= sum(zero.data.item() for zero in zeros) <= limits.max  # type: ignore[union-attr]
    found = activations_of(zeros[0])
    is_plain = found and not found.zeros and found.levels.dtype == activations.levels.dtype
    return len(zeros) == 1 and bool(is_plain)


def _row_sums(x: Term, product: QuantizedProduct) -> Term:
    sums = x.cast(np.int32).reduce("add", [-1])
    if product.windows is None:
        return sums
    taps = range(x.rank - 1, 2 * x.rank - 3)
    return sums.then(product.windows).reduce("add", taps, keep=False)


def _in_steps(bias: Value, activations: Activations, weights: Weights) -> Value | None:
    """Returns the bias in units of the integer sums' scale, or None if that is not exact."""
    step = weights.scale.ravel()
    if activations.scale and activations.scale.data is not None:
        step = activations.scale.data.ravel() * step
    elif activations.scale:
        return None
    if bias.data is None:
        return None
    with np.errstate(all="ignore"):
        count = np.rint(bias.data.astype(np.float64) / step)
        is_whole = np.array_equal(count.astype(np.float32) * step, bias.data)
    return constant(count, np.int32) if is_whole and np.abs(count).max() < _MOST_SUM else None


@node_pass
def gather_narrow_rows(graph: Graph, node: Node) -> Value | None:
    """Gathers rows of quantised weights first, so that only those are dequantised."""
    op = node.op
    if not isinstance(op, ops.Gather) or node.output.dtype != np.float32:
        return None
    if not (weights := weights_of(node.inputs[0])) or weights.block or weights.levels.itemsize > 2:
        return None
    indices = Term(graph, node.inputs[1])

    def rows(numbers: np.ndarray) -> Term:
        table, shape = indices.like(constant(numbers)), numbers.shape
        if numbers is weights.levels or shape[op.axis] > 1:
            return table.then(op, indices)
        return table.reshape(*shape[: op.axis], *[1] * indices.rank, *shape[op.axis + 1 :])

    levels = rows(weights.levels)
    if weights.zero.any():
        levels = levels.cast(np.int32) - rows(weights.zero).cast(np.int32)
    return (levels.cast(np.float32) * rows(weights.scale)).value
