"""Looks through the reshapes that exporters apply to attention's keys and values.

They repeat the heads that queries share, and join axes only to split them again. The sizes in those
reshapes are often equal without being provably so, and then they guard the variant.
"""

from __future__ import annotations

from typing import NamedTuple

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders.rewriting import is_widened, pairs_of
from ..builders.terms import Term
from ..ir import Graph, Value
from ..layout import Layout
from ..ops.fused import TakesEpilogue
from ..symbolic import Int, Shape


class _Part(NamedTuple):
    """One factor of an axis: an axis of the source, or a repetition if `axis` is None."""

    axis: int | None
    size: Int


class Heads(NamedTuple):
    """Keys or values as `factor * matrices`, with each head repeated `repeats` times in a row."""

    matrices: Value
    repeats: int = 1
    factor: Value | None = None


def heads_of(graph: Graph, value: Value, takes_factor: bool) -> Heads:
    """Returns keys or values without their copies, and with `takes_factor` without a scale."""
    chain, factor, since = [value], None, 0
    while True:
        last = chain[-1]
        scaled = [
            (x, f) for x, f in pairs_of(last, "multiply") if f.size == 1 and x.shape == last.shape
        ]
        # A product in 16 bits is rounded, so its factor must stay.
        may_take = takes_factor and factor is None and last.dtype == value.dtype
        if isinstance(last.op, ops.Reshape | ops.Transpose | ops.Expand) or is_widened(last):
            chain += last.operands
        elif scaled and may_take and not _fuses(scaled[0][0]):
            factor, since = scaled[0][1], len(chain)
            chain.append(scaled[0][0])
        else:
            break
    for start in range(len(chain) - 1, 0, -1):
        views = [x.op for x in chain[:start][::-1] if isinstance(x.op, ops.View)]
        own_factor = factor if start >= since else None
        if not (own_factor or _takes_copy(chain[start], views)):
            continue
        if found := _as_one_view(graph, build.cast(graph, chain[start], value.dtype), views):
            return found._replace(factor=own_factor)
    return Heads(value)


def _fuses(value: Value) -> bool:
    """Whether a multiplication of `value` would fuse, and so cost no pass of its own."""
    is_computed = isinstance(value.op, ops.Elementwise | ops.Cast | TakesEpilogue)
    return is_computed and not is_widened(value)


def _takes_copy(source: Value, views: list[ops.View]) -> bool:
    layout: Layout | None = Layout.dense(source.shape)
    for view in views:
        layout = layout and view.layout(layout)
    return layout is None


def _as_one_view(graph: Graph, source: Value, views: list[ops.View]) -> Heads | None:
    axes = [[_Part(axis, size)] if size != 1 else [] for axis, size in enumerate(source.shape)]
    conditions: list[Int] = []
    for view in views:
        if isinstance(view, ops.Transpose):
            axes = [axes[axis] for axis in view.order]
            continue
        assert isinstance(view, ops.Reshape | ops.Expand)
        if sym.is_data_dependent(*view.shape, *source.shape):
            return None
        if isinstance(view, ops.Reshape):
            axes = _regrouped(graph, [part for parts in axes for part in parts], view.shape)
        else:
            pairs = zip([[]] * (len(view.shape) - len(axes)) + axes, view.shape, strict=True)
            axes = [parts or ([_Part(None, size)] if size != 1 else []) for parts, size in pairs]
        sizes = (sym.product(part.size for part in parts) for parts in axes)
        conditions += map(sym.equal, sizes, view.shape)
        if len(axes) != len(view.shape):
            return None

    repeats: Int = 1
    if len(axes) > 2 and axes[-3] and axes[-3][-1].axis is None:
        repeats, axes[-3] = axes[-3][-1].size, axes[-3][:-1]
    order = [parts[0].axis for parts in axes if parts]
    is_plain = all(len(parts) < 2 for parts in axes) and None not in order
    condition = sym.every(*conditions)
    if not (is_plain and isinstance(repeats, int) and graph.shapes.example(condition)):
        return None
    graph.shapes.guard(condition)
    units = [axis for axis in range(source.rank) if axis not in order]
    moved = Term(graph, source).transpose(*units, *(axis for axis in order if axis is not None))
    return Heads(moved.reshape(*(parts[0].size if parts else 1 for parts in axes)).value, repeats)


def _regrouped(graph: Graph, parts: list[_Part], shape: Shape) -> list[list[_Part]]:
    """Groups `parts` into the axes of `shape`. Returns an empty list if some are left over."""
    example, axes = graph.shapes.example, list[list[_Part]]()
    for size in shape:
        taken: list[_Part] = []
        # A size that varies must get a part that does, even where both are 1 in this call.
        while parts and (
            example(sym.product(part.size for part in taken)) < example(size)
            or (not taken and not isinstance(size, int) and not isinstance(parts[0].size, int))
        ):
            taken.append(parts.pop(0))
        axes.append(taken)
    return [] if parts else axes
