"""The loop nest of elementwise ops and reductions, on any device."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Graph
from ...graph.shapes import with_rank
from ...graph.symbolic import Int
from ..tasks.axes import Axis, axes_of, lengthened, merged, traded
from ..tasks.buffers import BufferSlice

LOOP_OPS = ops.Fused, ops.Assign, ops.Elementwise, ops.Cast, ops.Reduce, ops.Softmax, ops.LayerNorm


@dataclass(frozen=True)
class Nest:
    """Loops over `rows`, then `columns`, then `reduced` once for each reduction.

    Vectors lie along the last reduced axis if `along`, and otherwise along the columns. Strides
    are those of the inputs and then the outputs.
    """

    rows: Sequence[Axis]
    columns: Axis
    reduced: Sequence[Axis]
    along: bool

    @property
    def row_count(self) -> Int:
        return sym.product(axis.size for axis in self.rows)

    @property
    def depth(self) -> Int:
        return sym.product(axis.size for axis in self.reduced)


def nests_of(body: Graph, operands: Sequence[BufferSlice], lanes: int) -> list[tuple[Nest, Int]]:
    """Each with the condition under which Bind chooses it.

    Sliding windows are dense both along and across, and the vectors should take the longer way.
    """
    along = nest_of(body, operands)
    across = nest_of(body, operands, ties_reduced=False) if along.along else along
    if not along.along or across.along or not _are_windows(across, operands):
        return [(along, 1)]
    is_short = sym.every(
        sym.less(along.depth, 4 * lanes), sym.less(along.depth, across.columns.size)
    )
    return [(nest, x) for nest, x in ((along, 1 - is_short), (across, is_short)) if x != 0]


def _are_windows(nest: Nest, operands: Sequence[BufferSlice]) -> bool:
    strides = zip(operands, nest.columns.strides, nest.reduced[-1].strides, strict=True)
    return any(across == along == x.dtype.itemsize for x, across, along in strides)


def nest_of(
    body: Graph, operands: Sequence[BufferSlice], joins_late: bool = True, ties_reduced: bool = True
) -> Nest:
    """If it `joins_late`, Bind joins the axes that are one at its sizes."""
    shape = list(operands[-1].shape)
    reduced: dict[int, Int] = {}
    for node in body.nodes:
        if isinstance(node.op, ops.Reduce):
            sizes = with_rank(node.inputs[0].shape, len(shape))
            added = len(shape) - node.inputs[0].rank
            reduced = {axis + added: sizes[axis + added] for axis in node.op.axes}
    domain = tuple(reduced.get(axis, size) for axis, size in enumerate(shape))
    axes = axes_of(domain, [operand.broadcast_to(domain).strides for operand in operands])
    widths = [operand.dtype.itemsize for operand in operands]
    order = _memory_order(axes, widths, () if ties_reduced else reduced)
    kept = merged(axes[number] for number in order if number not in reduced)
    inner = merged(axes[number] for number in order if number in reduced)
    single = Axis(1, (0,) * len(operands))
    longer = [number for number in order if domain[number] != 1]
    if longer and longer[-1] in reduced:
        return Nest(kept, single, inner, along=True)
    *rows, columns = (lengthened(kept) if joins_late else kept) or [single]
    return Nest(rows, columns, inner, along=False)


def _memory_order(axes: Sequence[Axis], widths: Sequence[int], losing: Container[int]) -> list[int]:
    """The axis along which most operands may be dense goes last. Those in `losing` lose ties."""

    def votes(number: int) -> tuple[int, bool, int]:
        pairs = zip(axes[number].strides, widths, strict=True)
        return (
            sum(sym.bounds(stride)[1] == width for stride, width in pairs),
            number not in losing,
            number,
        )

    last = max((n for n, axis in enumerate(axes) if axis.size != 1), key=votes, default=None)
    return sorted(range(len(axes)), key=lambda number: number == last)


def with_longer_columns(nest: Nest, least: int) -> Nest:
    """Where there are fewer than `least` columns, Bind trades them for the last axis of rows."""
    if nest.reduced or not nest.rows:
        return nest
    (*outer, down), across = nest.rows, nest.columns
    trades = sym.every(sym.less(across.size, least), sym.less(2 * across.size, down.size))
    down, across = traded(down, across, trades)
    return Nest([*outer, down], across, [], along=False)
