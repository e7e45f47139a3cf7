"""The argument blocks of the kernels, as the engine writes and the kernels read them.

Addresses come first, inputs before outputs. Strides are in bytes.
"""

import pickle
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ...abi import columns

#: Stands among the types of a kernel's parameters for a `numpy.random.Generator`.
GENERATOR = b"generator"


def name_of_dtype(dtype: np.dtype) -> str:
    """A record's is its pickle, which alone says all of it."""
    return f"record {pickle.dumps(dtype).hex()}" if dtype.names else dtype.name


def dtype_named(name: str) -> np.dtype:
    kind, _, data = name.partition(" ")
    return pickle.loads(bytes.fromhex(data)) if data else np.dtype(kind)


class ArgumentType(NamedTuple):
    """An array that a user's kernel takes. Its block is the addresses, then each array's sizes."""

    dtype: str
    rank: int
    written: bool

    @property
    def is_scalar(self) -> bool:
        return self.rank == 0 and not self.written


#: A block is `chunk` elements of `width` bytes. One `COPY_AXIS` per axis follows, at least two.
#: For a transposing copy, a block is a square of `chunk` along each of the last two.
COPY = columns("source", "target", "width", "count", "chunk", "rank")
COPY_AXIS = columns("size", "source", "target")

#: Moves rows of `width` bytes between `[outer, limit]` of `table` and `[outer, count]` of `rows`.
#: A block is `chunk` rows. On failure `culprit` is the bad index.
_INDEXED = ("outer", "count", "limit", "width", "chunk", "culprit")
GATHER = columns("table", "indices", "rows", *_INDEXED)
SCATTER = columns("indices", "rows", "table", *_INDEXED)


#: The vectors across a register tile, and so across a panel of a packed matrix.
PANEL_VECTORS = 3
#: Packed matrices are their panels in turn, each row-major and `width` across. A block is one.
PACK = columns(
    "matrix", "out", "depth", "columns", "width", "matrix_stride", "depth_stride", "column_stride"
)

#: With at most this many rows or columns, a product is a few dot products per row or column.
DOT_LIMIT = 2
#: Up to so many rows, a matrix that is not packed is read where it lies.
DIRECT_ROWS = 24
#: A block is `block_matrices` of the dense result, or if that is 0, `block_rows` by `block_panels`
#: of one. If `packed`, `panels` stands in for `b`, whose strides lead to their first columns. If
#: `copied`, `dense_a` stands in for `a`. If `symmetric`, blocks are square, and each one above the
#: diagonal fills its mirror image too.
#: `epilogue` is a function, or 0, whose own block is `epilogue_offset` bytes on.
#: One `MATMUL_AXIS` per batch axis follows.
MATMUL = columns(
    *("a", "b", "dense_a", "panels", "out", "matrices", "rows", "columns", "depth"),
    *("a_row_stride", "a_depth_stride", "b_depth_stride", "b_column_stride"),
    *("copied", "packed", "symmetric", "block_matrices", "block_rows", "block_panels"),
    *("epilogue", "epilogue_offset", "batch_rank"),
)
MATMUL_AXIS = columns("size", "a", "b")

#: What a sliding op does with its sums. The result is dense, `channels` numbers to a pixel, and
#: `residual` has pixels `residual_stride` apart. `limits` points to the lowest and highest value,
#: and then to those of the dtype. Without a residual, it is a panel's width of zeros at stride 0.
#: `epilogue` is as for `MATMUL`; if `flat`, it takes neighbouring pixels as one long row.
_FINISH = (
    *("bias", "residual", "limits", "out", "channels", "residual_stride"),
    *("epilogue", "epilogue_offset", "flat"),
)
#: An axis along which addresses are counted off.
WALK = columns("size", "stride")

#: A product of `rows` windows of `depth` elements with each group's packed filters, a panel at a
#: time by the function `multiply`. `row_rank` `WALK`s lead to each window, and `depth_rank` more
#: to its elements. A block is `block_rows` by `block_panels`; if `panels_first`, consecutive
#: blocks share their panels. `blank` points to zeros. Nothing is done if `waits` and the word at
#: `alarm` is 0.
CONVOLUTION = columns(
    *("image", "filters", "blank", "alarm", *_FINISH, "waits", "multiply", "width"),
    *("rows", "depth", "groups", "group_stride", "row_rank", "depth_rank"),
    *("block_rows", "block_panels", "panels_first"),
)
MOST_BLOCK_ROWS = 192
#: The most vectors across a panel of filters.
MOST_FILTER_VECTORS = 4
#: What `multiply` gets. Element `k` of window `i` is at `shift + starts[i] + offsets[k]`.
PANEL_PRODUCT = columns(
    *("starts", "offsets", "shift", "panel", "bias", "residual", "limits", "out"),
    *("rows", "depth", "columns", "residual_stride", "out_stride"),
)

#: Depthwise convolution and pooling, over three `SLIDE_AXIS` that follow. `padding` points to a
#: vector that stands for what lies outside. A block is `block_rows` by `block_columns` pixels.
SLIDE = columns(
    *("image", "filters", "padding", *_FINISH, "batch_stride", "block_rows", "block_columns")
)
SLIDE_AXIS = columns("size", "stride", "window", "step", "dilation", "before", "positions")

#: Copies an array of `rank` `PAD_AXIS`, whose elements are `width` dense bytes, into the middle
#: of a dense one of zeros. A block is `chunk` of its `rows` along the last axis.
PAD = columns("source", "target", "width", "rows", "chunk", "rank")
PAD_AXIS = columns("size", "stride", "before", "padded")

#: Winograd's method turns squares of `WINOGRAD_SIDE + 2` pixels into squares of `WINOGRAD_SIDE`.
WINOGRAD_SIDE = 4
#: Each of `count` squares, `down` by `across` to an image, is dense in `spectra`. A block is
#: `chunk` squares. The way in sets the word at `alarm` if it meets an outlier, a hole or a number
#: that is not finite, and the way out then does nothing.
_SQUARES = ("spectra", "alarm", "count", "down", "across", "chunk", "height", "width")
WINOGRAD_IN = columns("image", *_SQUARES, "channels", "out_height", "out_width")
WINOGRAD_OUT = columns(*_SQUARES, *_FINISH)

#: The vectors of queries in a block of attention.
QUERY_VECTORS = 2
#: Each matrix has strides down and across. An `ATTENTION_AXIS` per batch axis follows.
ATTENTION = columns(
    "queries",
    "keys",
    "values",
    "scale",
    "mask",
    "out",
    "query_count",
    "key_count",
    "depth",
    "value_depth",
    *(
        f"{matrix}_{stride}"
        for matrix in ("queries", "keys", "values", "mask", "out")
        for stride in ("down", "across")
    ),
    "zeroes_nan",
    "batch_rank",
)
#: The kernel for few queries takes the last axis, along which keys and values stay put, as more
#: queries. A block is up to this many of them.
MOST_BLOCK_QUERIES = 32
ATTENTION_AXIS = columns("size", "queries", "keys", "values", "mask", "out")

#: `count` ranges, by three arrays. `scratch` has room for `2 * count` words. Checking fills
#: `first_tiles` with the number of each range's first tile, and the last three columns.
RANGES = columns(
    *("target", "source", "target_size", "source_size", "shares_memory"),
    *("targets", "sources", "sizes", "count", "first_tiles", "scratch"),
    *("tiles", "culprit", "other"),
)
#: A block of GPU threads copies this much of a range at a time.
TILE_BYTES = 16 << 10


class RangeFault(IntEnum):
    NONE = 0
    TARGET = 1
    SOURCE = 2
    OVERLAP = 3
    READS_WRITTEN = 4
