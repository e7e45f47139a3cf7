"""Runs chains of layers on a band of rows at a time, so that what lies between them stays cached.

A chain grows backwards from its last node. Where windows overlap, a band computes some of its
neighbours' rows again, and a cost model weighs that against the memory that is saved.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base.device_names import CPU
from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..ir import Graph, Node, Value
from ..ops.control import Tiles
from ..ops.sliding import Convolution, Motion, Pooling
from ..shapes import Shapes
from ..symbolic import Int

_Sliding = Convolution | Pooling
_Kernel = _Sliding | ops.MatMul
_Fusing = _Kernel | ops.Elementwise | ops.Cast | ops.Reduce | ops.Composite
#: The sliding nodes between a value and the end of its chain, which decide the rows that it needs.
_Path = tuple[Node, ...]

# The values of a band and the weights share the second-level cache.
_BAND_BYTES, _MOST_WEIGHT_BYTES = 640 << 10, 384 << 10
# A smaller value of one image does not leave that cache.
_LEAST_BYTES = 1 << 20
# The multiply-adds that take as long as writing a byte to the next level and reading it back.
_BYTE_COST = 4
# A byte costs this many times more where all images together exceed the last-level cache.
_LAST_CACHE_BYTES, _FAR_FACTOR = 24 << 20, 4
_MOST_NODES = 48
# A chain of matmuls keeps this many bands for the threads, as long as each has this many rows.
_LEAST_BANDS, _LEAST_PRODUCT_ROWS = 16, 96


class _Span(NamedTuple):
    start: Int
    length: Int


def tile_chains(graph: Graph, threads: Int) -> bool:
    readers, uses = defaultdict[Value, list[Node]](list), graph.use_counts()
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    positions, taken = {node: n for n, node in enumerate(graph.nodes)}, set[Node]()

    def grown(root: Node) -> _Chain | None:
        """Returns the chain ending at `root` that gains most, or None if none gains."""
        chain, best, most = _Chain(graph.shapes, {root: ()}), None, 0.0

        def splits(node: Node) -> bool:
            """Whether the chain would part `node` from an operand that it would fuse with."""
            outer = (x for x in _rowed(node) if x.node not in chain.paths)
            own = (x for x in outer if chain.paths.keys() >= set(readers[x]))
            return not isinstance(node.op, _Kernel) and any(isinstance(x.op, _Fusing) for x in own)

        pending = {x.node for x in _rowed(root) if x.node}
        while pending and len(chain.paths) < _MOST_NODES:
            pending.remove(node := max(pending, key=positions.__getitem__))
            if not _can_tile(node, graph.shapes) or node.output.rank != root.output.rank:
                continue
            own = readers[node.output]
            if len(own) < uses[node.output] or not all(chain.reads_rows(x, node) for x in own):
                continue
            path, *others = {(*chain.paths[x], x) if _moves(x) else chain.paths[x] for x in own}
            longer = _Chain(graph.shapes, {**chain.paths, node: path})
            if others or graph.shapes.example(longer.weight_bytes) > _MOST_WEIGHT_BYTES:
                continue
            chain = longer
            pending.update(x.node for x in _rowed(node) if x.node)
            if not any(map(splits, chain.paths)) and (gain := chain.gain()) > most:
                best, most = chain, gain
        return best

    if not any(isinstance(node.op, _Kernel) for node in graph.nodes):
        return False
    for node in reversed(graph.nodes[:]):
        if node not in taken and _can_tile(node, graph.shapes) and (chain := grown(node)):
            taken.update(chain.paths)
            graph.nodes[positions[node]] = node.output.node = chain.as_node(threads)
    return bool(taken)


def _rows_axis(value: Value) -> int:
    """Returns the axis of `value` that bands divide. An axis before it counts images."""
    return int(value.rank > 2)


def _rowed(node: Node) -> list[Value]:
    """Returns the operands of `node` of which a band needs only some rows."""
    if isinstance(node.op, _Kernel):
        return [node.inputs[0], *node.inputs[3:]]
    return [x for x in node.inputs if x.rank == node.output.rank and x.shape[_rows_axis(x)] != 1]


def _moves(node: Node) -> bool:
    """Whether a row of the result of `node` reads other rows than the same one."""
    if not isinstance(op := node.op, _Sliding):
        return False
    return (_window(node), op.motion.steps[0], op.motion.widths[0]) != (1, 1, (0, 0))


def _window(node: Node) -> Int:
    """Returns the number of rows that one window of `node` spans."""
    op = node.op
    assert isinstance(op, _Sliding)
    sizes = op.sizes if isinstance(op, Pooling) else node.inputs[1].shape[1:-1]
    return op.motion.windows(sizes).spans[0]


def _can_tile(node: Node, shapes: Shapes) -> bool:
    op, result = node.op, node.outputs[0] if len(node.outputs) == 1 else None
    if not result or result.rank < 2 or node.device != CPU or sym.is_data_dependent(*result.shape):
        return False
    lead = result.shape[: _rows_axis(result) + 1]
    if result.dtype not in (np.float32, np.float64) or lead[-1] == 1:
        return False
    if isinstance(op, Convolution):
        filters, *window, depth = map(shapes.example, node.inputs[1].shape)
        # Winograd's method does more for it, and only on whole images.
        if op.groups == 1 and window == [3, 3] and op.motion.steps == (1, 1):
            return min(filters, depth) < Convolution.LEAST_TRANSFORMED
        return not (op.has_residual and node.inputs[3] is node.inputs[0])
    if isinstance(op, ops.MatMul):
        return node.inputs[1].rank == 2 and shapes.example(result.shape[-1]) > 2
    if isinstance(op, ops.Reduce | ops.Composite):
        return min(op.axes, default=0) >= len(lead)
    aligned = ((1,) * (result.rank - x.rank) + x.shape for x in node.inputs)
    fit = (
        size in (1, whole) for shape in aligned for size, whole in zip(shape, lead, strict=False)
    )
    return isinstance(op, Pooling) or (isinstance(op, ops.Elementwise | ops.Cast) and all(fit))


def _follows_kernel(value: Value, depth: int = 12) -> bool:
    """Whether an epilogue would compute `value`, so that it takes no memory of its own."""
    if not isinstance(value.op, ops.Elementwise) or not depth:
        return isinstance(value.op, _Kernel)
    source = next((x for x in value.operands if x.shape == value.shape and x.node), None)
    return source is not None and _follows_kernel(source, depth - 1)


class _Chain:
    """A chain of layers to tile. The keys of `paths` are its nodes, from last to first."""

    def __init__(self, shapes: Shapes, paths: dict[Node, _Path]) -> None:
        self._shapes, self.paths = shapes, paths
        self._result = next(iter(paths)).output
        self._axis = _rows_axis(self._result)

    def reads_rows(self, reader: Node, node: Node) -> bool:
        """Whether `reader` is in the chain, and moves its window over the node's result, if any."""
        if reader not in self.paths or node.output not in _rowed(reader):
            return False
        others = reader.inputs[1:] if isinstance(reader.op, _Kernel) else ()
        is_residual = node.output in others[2:] and not _moves(reader)
        return node.output not in others or is_residual

    @functools.cached_property
    def weight_bytes(self) -> Int:
        weights = (x.inputs[1] for x in self.paths if isinstance(x.op, Convolution | ops.MatMul))
        return sum(x.size * x.dtype.itemsize for x in weights)

    @functools.cached_property
    def _stored(self) -> list[Node]:
        """The nodes whose results would be in memory without tiles, and are not with them."""
        stored, feeding = [], set[Value]()
        for node in self.paths:
            is_kernel = isinstance(node.op, _Kernel)
            is_operand = any(
                node.output is x.inputs[0] for x in self.paths if isinstance(x.op, _Kernel)
            )
            if node.output in feeding and (
                is_kernel or (is_operand and not _follows_kernel(node.output))
            ):
                stored.append(node)
            if is_kernel or node.output in feeding:
                feeding.update(node.inputs[:1] if node.output not in feeding else node.inputs)
        return stored

    def gain(self) -> float:
        """Estimates what tiling saves, in multiply-adds per image at this call's sizes."""
        example, axis = self._shapes.example, self._axis
        sizes = (
            example(sym.product(x.output.shape[axis:])) * x.output.dtype.itemsize
            for x in self._stored
        )
        if not (saved := sum(size for size in sizes if size >= _LEAST_BYTES)):
            return 0
        band, cost = example(self._band(1)), 0.0
        for node, path in self.paths.items():
            rows, stride = self._rows_for(band, path), self._stride_of(path)
            function = getattr(node.op, "function", "")
            depth = 2 * (ops.FUNCTIONS[function].cost if function in ops.FUNCTIONS else 2)
            if isinstance(node.op, Convolution | ops.MatMul):
                weights = node.inputs[1]
                depth += example(weights.size) // max(example(node.output.shape[-1]), 1)
            work = example(sym.product(node.output.shape[axis:])) * depth
            cost += work * max(example(rows) / (band * stride) - 1, 0)
        is_far = saved * example(sym.product(self._result.shape[:axis])) > _LAST_CACHE_BYTES
        return saved * _BYTE_COST * (_FAR_FACTOR if is_far else 1) - cost

    @staticmethod
    def _stride_of(path: _Path) -> int:
        return math.prod(x.op.motion.steps[0] for x in path if isinstance(x.op, _Sliding))

    @staticmethod
    def _rows_for(rows: Int, path: _Path) -> Int:
        for node in path:
            rows = (rows - 1) * _Chain._stride_of((node,)) + _window(node)
        return rows

    def _band(self, threads: Int) -> Int:
        """The most rows of the result that a tile has."""
        axis, height = self._axis, sym.maximum(self._result.shape[self._axis], 1)
        row_bytes = sum(
            sym.product(x.output.shape[axis + 1 :])
            * x.output.dtype.itemsize
            * self._stride_of(self.paths[x])
            for x in self._stored
        )
        room = sym.maximum(_BAND_BYTES - self.weight_bytes, 2 * self.weight_bytes)
        rows = sym.maximum(room // sym.maximum(row_bytes, 1), 1)
        if not any(isinstance(x.op, _Sliding) for x in self.paths):
            # A matmul's method depends on its rows, so the thread count must not decide those.
            return sym.minimum(rows, sym.maximum(height // _LEAST_BANDS, _LEAST_PRODUCT_ROWS))
        sharing = sym.ceil_divide(threads, sym.maximum(self._result.shape[0], 1))
        bands = sym.ceil_divide(sym.ceil_divide(height, rows), sharing) * sharing
        return sym.ceil_divide(height, sym.maximum(bands, 1))

    def as_node(self, threads: Int) -> Node:
        result, axis, last = self._result, self._axis, next(iter(self.paths))
        body = Graph(Shapes(self._shapes), location=last.location, device=CPU)
        height, band = result.shape[axis], sym.maximum(self._band(threads), 1)
        bands, index = sym.ceil_divide(height, band), self._shapes.new_index(sym.SIZE_LIMIT)
        image, top = index // sym.maximum(bands, 1), index % sym.maximum(bands, 1) * band
        spans: dict[_Path, _Span] = {(): _Span(top, sym.clamp(height - top, 0, band))}
        motions, operands, made = {}, dict[Value, Value](), dict[Value, Value]()
        for node, path in self.paths.items():
            if _moves(node):
                spans[*path, node], motions[node] = _read_by(node, spans[path])

        def region(shape: sym.Shape, span: _Span) -> ops.Slice:
            ranges = (
                {axis: (span.start, 1, span.length), 0: (image, 1, 1)}
                if axis
                else {0: (span.start, 1, span.length)}
            )
            return build.region(shape, {a: x for a, x in ranges.items() if shape[a] != 1})

        def part(value: Value, span: _Span | None) -> Value:
            if value in made:
                return made[value]
            whole = value
            if value.data is None:
                if value not in operands:
                    operands[value] = body.add_input("", value.dtype, value.shape)
                whole = operands[value]
            if span is None:
                return whole
            whole = build.reshape(body, whole, (1,) * (result.rank - value.rank) + value.shape)
            return body.add(region(whole.shape, span), whole)

        for node, path in reversed(self.paths.items()):
            body.location, own, op = node.location, spans[path], node.op
            if isinstance(op, _Kernel):
                read = spans[*path, node] if node in motions else own
                wanted = [read, None, None, own]
                if node in motions and isinstance(op, Convolution | Pooling):
                    op = replace(op, motion=motions[node])
            else:
                wanted = [own if x.rank >= result.rank - axis else None for x in node.inputs]
            # The shape is known, though it could not be inferred without checks.
            copy = Node(op, tuple(map(part, node.inputs, wanted)), node.location, device=CPU)
            made[node.output] = Value(node.output.dtype, region(node.output.shape, own).shape, copy)
            copy.outputs = (made[node.output],)
            body.nodes.append(copy)
        body.outputs, trips = [made[result]], bands * sym.product(result.shape[:axis])
        op = Tiles(
            (body,),
            (result.type,),
            frozenset(),
            frozenset(),
            index,
            trips,
            region(result.shape, spans[()]),
        )
        return Node(op, tuple(operands), last.location, (result,), CPU)


def _read_by(node: Node, rows: _Span) -> tuple[_Span, Motion]:
    """Returns the input rows that `rows` of a convolution or pool read, and its padding there."""
    op = node.op
    assert isinstance(op, _Sliding)
    (step, *_), ((before, _), *others) = op.motion.steps, op.motion.widths
    first, total = (
        rows.start * step - before,
        sym.maximum((rows.length - 1) * step + _window(node), 0),
    )
    height, above = node.inputs[0].shape[1], sym.clamp(-first, 0, total)
    start = sym.clamp(first, 0, height)
    length = sym.clamp(sym.minimum(first + total, height) - start, 0, total)
    widths = (above, total - above - length), *others
    return _Span(start, length), replace(op.motion, widths=widths)
