"""Operations that both front ends offer, written in terms of the primitive ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.abi import Opcode
from ...base.dtypes import is_narrow_float
from .. import ops
from .. import symbolic as sym
from ..contents import known_contents
from ..ir import Graph, Value, constant
from ..layout import Layout
from ..shapes import integer_range
from ..symbolic import SIZE_LIMIT, Int, Number, Shape, Sym

INT64 = np.dtype(np.int64)


def scalars(graph: Graph, numbers: Sequence[Number], shape: tuple[int, ...] = ()) -> Value:
    """Returns numbers of the shape program as an int64 or float64 tensor."""
    if any(isinstance(number, Sym) for number in numbers):
        return graph.add(ops.Scalars(tuple(numbers), shape))
    dtype = np.float64 if any(map(sym.is_float, numbers)) else INT64
    return constant(np.array(numbers, dtype).reshape(shape))


def cast(graph: Graph, x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else graph.add(ops.Cast(np.dtype(dtype)), x)


def apply(graph: Graph, function: str, *operands: Value | float) -> Value:
    """Adds an elementwise function. Plain numbers take the dtype of the last tensor."""
    dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
    values = (o if isinstance(o, Value) else constant(o, dtype) for o in operands)
    return graph.add(ops.Elementwise(function), *values)


def reshape(graph: Graph, x: Value, shape: Sequence[Int]) -> Value:
    return x if x.shape == tuple(shape) else graph.add(ops.Reshape(tuple(shape)), x)


def infer_size(graph: Graph, x: Value, shape: Sequence[Int]) -> Shape:
    """Returns `shape` with its -1 replaced by the size that fits the elements of `x`."""
    open_ = [sym.equal(size, -1) for size in shape]
    graph.require(sym.at_most(sum(open_), 1), "only one size may be -1")
    given = sym.product(sym.select(o, 1, size) for o, size in zip(open_, shape, strict=True))
    rest = sym.exact_divide(x.size, given)
    return tuple(sym.select(o, rest, size) for o, size in zip(open_, shape, strict=True))


def transpose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    return graph.add(ops.Transpose(tuple(order)), x)


def expand(graph: Graph, x: Value, shape: Sequence[Int]) -> Value:
    return x if x.shape == tuple(shape) else graph.add(ops.Expand(tuple(shape)), x)


def with_axes(graph: Graph, shape: Shape, axes: Sequence[int]) -> Shape:
    """Returns `shape` with new axes of size 1, whose positions count in the result."""
    rank = len(shape) + len(axes)
    new, sizes = graph.axes(axes, rank), iter(shape)
    return tuple(1 if axis in new else next(sizes) for axis in range(rank))


def without_axes(graph: Graph, shape: Shape, axes: Sequence[int] | None) -> Shape:
    """Returns `shape` less some axes of size 1. None drops them all, which guards the variant."""
    if axes is None:
        axes = [axis for axis, size in enumerate(shape) if graph.shapes.guard(sym.equal(size, 1))]
    dropped = graph.axes(axes, len(shape))
    for axis in dropped:
        message = "expected size 1 on axis {}, got {}"
        graph.require(sym.equal(shape[axis], 1), message, axis, shape[axis])
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def region(shape: Shape, ranges: Mapping[int, tuple[Int, Int, Int]]) -> ops.Slice:
    """Returns the slice with a start, step and count on the axes in `ranges`. Others are whole."""
    rows = [ranges.get(axis, (0, 1, size)) for axis, size in enumerate(shape)]
    return ops.Slice(*(tuple(row[column] for row in rows) for column in range(3)))


def narrow(graph: Graph, x: Value, axis: int, start: Int, count: Int) -> Value:
    return graph.add(region(x.shape, {axis: (start, 1, count)}), x)


def slice_range(
    graph: Graph, size: Int, start: Int | None, stop: Int | None, step: Int
) -> tuple[Int, Int, Int]:
    """Returns the start, step and count of Python's `start:stop:step` on `size` elements."""
    graph.require(1 - sym.equal(step, 0), "a slice's step cannot be 0")
    step = sym.clamp(step, -SIZE_LIMIT, SIZE_LIMIT)

    def position(index: Int | None, default: Int) -> Int:
        if index is None:
            return default
        index = sym.clamp(index, -2 * SIZE_LIMIT, 2 * SIZE_LIMIT)
        return sym.select(sym.less(index, 0), index + size, index)

    # Each end is clamped on one side only, so that x[1:] and x[:-1] are provably of one size.
    forward = sym.less(0, step)
    up, down = sym.maximum(position(start, 0), 0), sym.minimum(position(start, size), size - 1)
    span = sym.select(
        forward,
        sym.minimum(position(stop, size), size) - up,
        down - sym.maximum(position(stop, -1), -1),
    )
    count = sym.maximum(sym.ceil_divide(span, sym.select(forward, step, -step)), 0)
    return sym.select(forward, up, down), step, count


def checked_index(graph: Graph, index: Int, size: Int) -> Int:
    inside = sym.every(sym.at_most(-size, index), sym.less(index, size))
    graph.require(inside, "index {} is out of range for an axis of size {}", index, size)
    return sym.select(sym.less(index, 0), index + size, index)


def as_indices(graph: Graph, indices: Value) -> Value:
    graph.require(int(indices.dtype.kind in "iu"), f"indices must be integers, not {indices.dtype}")
    if indices.dtype == np.uint64:  # A huge one must stay out of range, not count from the end.
        indices = apply(graph, "minimum", indices, sym.INT_MAX)
    return cast(graph, indices, INT64)


def take(graph: Graph, x: Value, indices: Value, axis: int) -> Value:
    """Adds `numpy.take`: a gather, or a view where there is one index that Bind knows."""
    indices = as_indices(graph, indices)
    if indices.size == 1 and (known := known_contents(graph, indices)) is not None:
        row = narrow(graph, x, axis, checked_index(graph, known.item(), x.shape[axis]), 1)
        return reshape(graph, row, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return graph.add(ops.Gather(axis), x, indices)


def positions(graph: Graph, count: Int, axis: int = 0, rank: int = 1) -> Value:
    """Returns the integers 0 to `count - 1`, along `axis` of a tensor of `rank` axes."""
    shape = [count if other == axis else 1 for other in range(rank)]
    return reshape(graph, graph.add(ops.Iota(count)), shape)


def flat_indices(graph: Graph, indices: Sequence[Value], sizes: Shape) -> Value:
    """Returns bounds-checked flat indices into axes of `sizes`, given an index for each axis."""
    if len(indices) == 1:
        return as_indices(graph, indices[0])
    flat = constant(0, INT64)
    for index, size, stride in zip(indices, sizes, Layout.dense(sizes).strides, strict=True):
        # Looking an index up among the positions checks it and counts it from the front.
        checked = take(graph, positions(graph, size), index, 0)
        offset = apply(graph, "multiply", checked, scalars(graph, [stride]))
        flat = apply(graph, "add", flat, offset)
    return flat


def take_along_axis(graph: Graph, x: Value, indices: Value, axis: int, extents: Shape) -> Value:
    """Returns `x[i, indices[i, j, k], k]`, where the other indices run up to `extents`."""
    graph.require(int(x.rank == indices.rank), "ranks differ")
    grid = [
        indices if other == axis else positions(graph, extents[other], other, x.rank)
        for other in range(x.rank)
    ]
    return take(graph, reshape(graph, x, [x.size]), flat_indices(graph, grid, x.shape), 0)


def range_length(graph: Graph, start: Any, stop: Any, step: Any) -> Int:
    """Returns the length of a range, whose ends and step are all integers or all floats."""
    if sym.is_float(step):
        graph.require(1 - sym.apply(Opcode.FLOAT_EQUAL, step, 0.0), "the step cannot be 0")
        backwards = sym.apply(Opcode.FLOAT_ADD, start, sym.apply(Opcode.FLOAT_MULTIPLY, -1.0, stop))
        steps = sym.apply(Opcode.FLOAT_FLOOR, sym.apply(Opcode.FLOAT_DIVIDE, backwards, step))
        count = -sym.apply(Opcode.TO_INT, steps)
    else:
        graph.require(1 - sym.equal(step, 0), "the step cannot be 0")
        count = -sym.floor_divide(start - stop, step)
    return sym.maximum(count, 0)


def arange(graph: Graph, start: Any, stop: Any, step: Any, dtype: np.dtype) -> Value:
    first, stride = scalars(graph, [start]), scalars(graph, [step])
    index = cast(graph, positions(graph, range_length(graph, start, stop, step)), first.dtype)
    return cast(graph, apply(graph, "add", apply(graph, "multiply", index, stride), first), dtype)


def reduce(
    graph: Graph, function: str, x: Value, axes: Sequence[int] | None, keep: bool = True
) -> Value:
    """Adds a reduction by an elementwise function, or by "mean".

    With `axes` None it is over all.
    """
    axes = tuple(range(x.rank)) if axes is None else tuple(sorted(graph.axes(axes, x.rank)))
    if not axes:
        return x
    op = ops.Reduce("add", axes, mean=True) if function == "mean" else ops.Reduce(function, axes)
    result = graph.add(op, x)
    return result if keep else reshape(graph, result, without_axes(graph, result.shape, axes))


def neutral(function: str, dtype: np.dtype) -> Value:
    """Returns the identity element of a reduction by `function`."""
    low, high = integer_range(dtype) if dtype.kind in "biu" else (-np.inf, np.inf)
    return constant({"add": 0, "multiply": 1, "maximum": low, "minimum": high}[function], dtype)


def find_extreme(
    graph: Graph, function: str, x: Value, axis: int, keep: bool, last: bool = False
) -> Value:
    """Adds an argmax or argmin, which finds the first or `last` extreme. NaN beats every number."""
    axis = graph.axis(axis, x.rank)
    graph.require(sym.less(0, x.shape[axis]), "axis {} is empty", axis)
    graph.require(int(x.dtype.kind in "biufV"), f"elements of {x.dtype} cannot be ordered")
    found = graph.add(ops.FindExtreme(function, axis, last), comparable(graph, x))
    return found if keep else reshape(graph, found, without_axes(graph, found.shape, [axis]))


def comparable(graph: Graph, x: Value) -> Value:
    """Returns `x` in a dtype that the kernels for sorting and searching can compare."""
    if x.dtype.kind == "b":
        return graph.add(ops.Bitcast(np.dtype(np.uint8)), x)
    is_narrow_float = x.dtype.kind not in "iu" and x.dtype.itemsize < 4
    return cast(graph, x, np.float32) if is_narrow_float else x


def find_extreme_by_reductions(graph: Graph, op: ops.FindExtreme, x: Value) -> Value:
    function, axis, last = op.function, op.axis, op.last
    is_extreme = apply(graph, "equal", x, reduce(graph, function, x, [axis]))
    hits = apply(graph, "logical_or", is_extreme, apply(graph, "isnan", x))
    index = positions(graph, x.shape[axis], axis, x.rank)
    candidates = apply(graph, "where", hits, index, -1 if last else sym.INT_MAX)
    return reduce(graph, "maximum" if last else "minimum", candidates, [axis])


def gelu_tanh(graph: Graph, x: Value) -> Value:
    """Adds GELU in its approximation by tanh."""
    factor = apply(graph, "multiply", apply(graph, "multiply", x, x), 0.044715)
    cubic = apply(graph, "multiply", apply(graph, "add", factor, 1), x)
    gate = apply(graph, "tanh", apply(graph, "multiply", cubic, np.sqrt(2 / np.pi)))
    return apply(graph, "multiply", apply(graph, "multiply", x, 0.5), apply(graph, "add", gate, 1))


def matmul(graph: Graph, a: Value, b: Value, stored: np.dtype | None = None) -> Value:
    """Adds `numpy.matmul` of operands of one dtype, perhaps widened from the dtype `stored`."""
    graph.require(int(a.rank > 0 and b.rank > 0), "expected operands with at least one axis")
    graph.require(int(a.dtype == b.dtype), "dtypes differ")
    # Narrow types are widened: the low bits of an integer product are the same either way.
    stored = a.dtype if is_narrow_float(a.dtype) else stored
    wide = a.dtype if a.dtype.itemsize >= 4 else np.int32 if stored is None else np.float32
    left = reshape(graph, a, (1, *a.shape)) if a.rank == 1 else a
    right = reshape(graph, b, (*b.shape, 1)) if b.rank == 1 else b
    product = graph.add(
        ops.MatMul(stored=stored), cast(graph, left, wide), cast(graph, right, wide)
    )
    added = [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1]
    return cast(graph, reshape(graph, product, without_axes(graph, product.shape, added)), a.dtype)


def pad(graph: Graph, x: Value, widths: Sequence[tuple[Int, Int]], fill: Value | str) -> Value:
    """Pads each axis with a constant, or in one of `numpy.pad`'s modes that copy elements."""
    for width in (width for pair in widths for width in pair):
        graph.require(sym.at_most(0, width), "expected padding of at least 0, got {}", width)
    padded = {axis: pair for axis, pair in enumerate(widths) if pair != (0, 0)}
    if isinstance(fill, str):
        for axis, pair in padded.items():
            x = _pad_from_within(graph, x, axis, *pair, fill)
        return x
    if not padded:
        return x
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    inside = region(shape, {axis: (pair[0], 1, x.shape[axis]) for axis, pair in padded.items()})
    return graph.add(ops.Update(inside), expand(graph, reshape(graph, fill, ()), shape), x)


def _pad_from_within(
    graph: Graph, x: Value, axis: int, before: Int, after: Int, mode: str
) -> Value:
    size = x.shape[axis]
    extendable = sym.either(sym.less(0, size), sym.equal(before + after, 0))
    graph.require(extendable, f"cannot pad empty axis {axis} in mode {mode}")

    def sources(start: Int, count: Int) -> Value:
        def combine(function: str, index: Value, number: Int) -> Value:
            return apply(graph, function, index, scalars(graph, [number]))

        index = combine("add", positions(graph, count), start)
        if mode == "edge":
            return combine("minimum", combine("maximum", index, 0), size - 1)
        if mode == "wrap":
            return combine("remainder", index, size)
        period, mirror = (2 * size - 2,) * 2 if mode == "reflect" else (2 * size, 2 * size - 1)
        phase = combine("remainder", index, period)
        return apply(
            graph, "minimum", phase, apply(graph, "subtract", scalars(graph, [mirror]), phase)
        )

    head = [take(graph, x, sources(-before, before), axis)] if before != 0 else []
    tail = [take(graph, x, sources(size, after), axis)] if after != 0 else []
    return graph.add(ops.Concat(axis), *head, x, *tail)


def tile(graph: Graph, x: Value, repeats: Sequence[Int]) -> Value:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshape(graph, x, [n for size in x.shape for n in (1, size)])
    repeated = expand(graph, spaced, [n for pair in pairs for n in pair])
    return reshape(graph, repeated, [count * size for count, size in pairs])


def triangle(graph: Graph, x: Value, diagonal: Value, upper: bool) -> Value:
    """Adds `numpy.triu` if `upper`, and else `numpy.tril`."""
    graph.require(int(x.rank >= 2), "expected matrices")
    rows, columns = (positions(graph, x.shape[axis - 2], axis, 2) for axis in (0, 1))
    ends = diagonal, apply(graph, "subtract", columns, rows)
    return apply(graph, "where", apply(graph, "less_equal", *(ends if upper else ends[::-1])), x, 0)


def convolve(
    graph: Graph,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    steps: tuple[int, ...],
    dilations: tuple[int, ...],
    widths: Sequence[tuple[Int, Int]],
    groups: int,
) -> Value:
    """Convolves [N, C, *space] with [F, C / groups, *window], as a matrix product of windows.

    The work is done with channels last, where a window's elements are neighbours. The transposes
    on either side are views, and cancel between layers.
    """
    filters, depth, *window = weights.shape
    rank = len(window)
    message = "expected {} channels, got {}"
    graph.require(sym.equal(x.shape[1], depth * groups), message, depth * groups, x.shape[1])
    graph.require(sym.equal(filters % groups, 0), "{} groups do not divide the filters", groups)
    channels_last = (0, *range(2, rank + 2), 1)
    padded = pad(
        graph, transpose(graph, x, channels_last), [(0, 0), *widths, (0, 0)], constant(0, x.dtype)
    )
    windows = graph.add(ops.Windows(tuple(window), steps, dilations), padded)
    positions = windows.shape[: rank + 1]
    rows, taps, share = sym.product(positions), sym.product(window), filters // groups
    kernel = reshape(graph, transpose(graph, weights, channels_last), (groups, share, taps * depth))
    kernel = transpose(graph, kernel, (0, 2, 1))
    if groups == 1:
        patches = reshape(graph, windows, (*positions, taps * depth))
        result = matmul(graph, patches, reshape(graph, kernel, kernel.shape[1:]))
    else:
        patches = transpose(
            graph, reshape(graph, windows, (rows, taps, groups, depth)), (2, 0, 1, 3)
        )
        result = matmul(graph, reshape(graph, patches, (groups, rows, taps * depth)), kernel)
        result = reshape(graph, transpose(graph, result, (1, 0, 2)), (*positions, filters))
    if bias is not None:
        result = apply(graph, "add", result, reshape(graph, bias, (filters,)))
    return graph.add(ops.Transpose(channels_last).inverse, result)
