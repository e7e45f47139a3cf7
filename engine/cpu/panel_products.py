"""Builds the task of the panel matmul kernel: panel width, tiling and argument block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.abi import record
from ...graph import symbolic as sym
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import (
    MATMUL_AXIS,
    MOST_BLOCK_ROWS,
    MOST_FILTER_VECTORS,
    PANEL_VECTORS,
    PRODUCT,
    ROUND,
    WALK,
)
from ...jit_kernels.layouts.host import host
from ..native.routines import Routine, built_in
from ..tasks.axes import StridedAxis, merged
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .finishing import Finish

# Weights of at most this many bytes stay in the second-level cache, so a block takes them all.
_RESIDENT_BYTES = 256 << 10
# A block's result is then about this large, and still in the first level for its epilogue.
_BLOCK_BYTES = 24 << 10
_LEAST_TILES = 4
# Larger weights come from memory a panel at a time, once for each block of rows. Those rows stay in
# the second-level cache if they have at most this many bytes.
_MOST_ROW_BYTES = 1 << 19
# Fewer rows are taken where that gives the threads this many blocks to share.
_LEAST_BLOCKS = 8
#: Multiply-adds that make a block long beside the cost of claiming it.
BLOCK_WORK = 1 << 18
#: Reading a row of weights from memory takes as long as multiplying it into this many rows.
LEAST_ROWS = 4
# The least side of a block of a symmetric result.
_SYMMETRIC_SIDE = 48


class Panels(NamedTuple):
    """A matmul microkernel, with the columns of its panel and the rows of its register tile."""

    multiply: Routine
    width: int
    tile_rows: int
    #: The bytes of a sum, and of an element or word of the weights.
    size: int


def plain_panels(weights: BufferSlice, columns: Int) -> Panels:
    """Returns the microkernel for weights that have the dtype of the sums."""
    size = weights.dtype.itemsize
    lanes, most = host().vector_bytes // size, min(MOST_FILTER_VECTORS, host().registers // 8 + 1)
    vectors = panel_vectors(columns, lanes, most)
    multiply = built_in("cpu.panel_sums", "panel_sums", weights.dtype.name, vectors)
    return Panels(multiply, vectors * lanes, host().window_rows(vectors), size)


def panel_vectors(columns: Int, lanes: int, most: int) -> int:
    """Returns the panel width, in vectors, that wastes least on the last panel.

    Narrow panels are penalised, since they load more for each product.
    """
    if not isinstance(columns, int):
        return min(PANEL_VECTORS, most)
    penalties = {1: 1.3, 2: 1.05}
    widths = range(most, 0, -1)
    return min(widths, key=lambda n: -(-columns // (n * lanes)) * n * penalties.get(n, 1))


def multiply_adds_per_cycle(itemsize: int) -> int:
    return 2 * host().vector_bytes // itemsize


def batch_words(batch: Sequence[StridedAxis]) -> list[Word]:
    return [x for size, (a, b) in batch for x in record(MATMUL_AXIS, size=size, a=a, b=b)]


@dataclass
class Product:
    """A matmul of an image's windows by packed `weights` of `depth` rows.

    The argument block `PRODUCT` documents the fields.
    """

    image: BufferSlice
    #: The axes that lead to each window, and within one to each of its runs.
    positions: Sequence[StridedAxis]
    runs: Sequence[StridedAxis]
    weights: BufferSlice
    depth: Int
    panels: Panels
    finish: Finish
    groups: int = 1
    group_stride: Int = 0
    #: The bytes of the image that one more window adds to those that are read.
    row_bytes: Int = 0
    #: Strides into the image and the weights, for a product of each pair of matrices.
    batch: Sequence[StridedAxis] = ()
    is_symmetric: Int = 0
    is_packed: Int = 1
    #: The words of `PRODUCT` that differ from those of a plain product with packed weights.
    words: dict[str, Word] = field(default_factory=dict)

    def task(self, work: Int | None = None) -> Task:
        """Returns the matmul's task. By default, `work` is that of unquantised weights."""
        (multiply, width, _, size), out, depth = self.panels, self.finish.out, self.depth
        rows, share = sym.product(x.size for x in self.positions), out.shape[-1] // self.groups
        count, matrices = (
            self.groups * sym.ceil_divide(share, width),
            sym.product(x.size for x in self.batch),
        )
        block_rows, block_panels = self._block(rows, count)
        positions, runs = (merged(x) or [StridedAxis(1, (0,))] for x in (self.positions, self.runs))
        is_whole = sym.either(int(len(runs) == 1), sym.equal(runs[-1].size % ROUND, 0))
        words: dict[str, Word] = {
            **dict.fromkeys(
                ("dense_image", "copied", "weights", "weight_across", "panel_stride"), 0
            ),
            **dict.fromkeys(("alarm", "waits"), 0),
            "image": self.image,
            "panels": self.weights,
            "packed": self.is_packed,
            "panel_pitch": depth * width * size,
            "weight_down": width * size,
            "multiply": multiply,
            "rows": rows,
            "depth": depth,
            "width": width,
            "size": size,
            "groups": self.groups,
            "group_stride": self.group_stride,
            "runs": sym.product(x.size for x in runs),
            "run_bytes": runs[-1].strides[0],
            "has_rounds": sym.every(is_whole, sym.equal(runs[-1].strides[0], size)),
            "row_rank": len(positions),
            "run_rank": len(runs),
            "batch_rank": len(self.batch),
            "block_rows": block_rows,
            "block_panels": block_panels,
            # Of the weights and the image, the larger is read only once.
            "panels_first": sym.less(rows * self.row_bytes, depth * out.shape[-1] * size),
            "symmetric": self.is_symmetric,
            "sums_wait": int(self.finish.sums_wait),
        }
        tail = [x for n, [step] in (*positions, *runs) for x in record(WALK, size=n, stride=step)]
        products = matrices * sym.maximum(rows, LEAST_ROWS) * count * width * depth
        return self.finish.task(
            built_in("cpu.product", "multiply"),
            PRODUCT,
            words | self.words,
            [*tail, *batch_words(self.batch)],
            blocks=matrices
            * sym.ceil_divide(rows, block_rows)
            * sym.ceil_divide(count, block_panels),
            work=(products // multiply_adds_per_cycle(size) if work is None else work)
            + out.count // 4,
        )

    def _block(self, rows: Int, panels: Int) -> tuple[Int, Int]:
        """Returns the rows and the panels that one block computes."""
        (_, width, tile, size), depth = self.panels, sym.maximum(self.depth, 1)
        out_bytes, most_tiles = sym.maximum(panels, 1) * width * size, MOST_BLOCK_ROWS // tile
        is_resident = sym.every(sym.at_most(out_bytes * depth, _RESIDENT_BYTES), self.is_packed)
        streamed = sym.minimum(
            _MOST_ROW_BYTES // sym.maximum(self.row_bytes // self.groups, 1),
            rows * panels // _LEAST_BLOCKS,
        )
        fitting = sym.select(is_resident, _BLOCK_BYTES // out_bytes, streamed)
        most_rows = sym.clamp(fitting // tile, _LEAST_TILES, most_tiles) * tile
        parts = sym.maximum(sym.ceil_divide(rows, most_rows), 1)
        block_rows = sym.maximum(sym.ceil_divide(rows, parts * tile), 1) * tile
        panel_work = sym.clamp(rows, LEAST_ROWS, most_rows) * depth * width
        block_panels = sym.maximum(sym.select(is_resident, panels, BLOCK_WORK // panel_work), 1)
        side = -(-_SYMMETRIC_SIDE // width)
        return (
            sym.select(self.is_symmetric, side * width, block_rows),
            sym.select(self.is_symmetric, side, block_panels),
        )
