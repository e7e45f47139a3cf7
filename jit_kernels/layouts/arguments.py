"""The argument blocks of the kernels, as the engine writes and the kernels read them.

Addresses come first, inputs before outputs. Strides are in bytes.
"""

import pickle
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ...base.abi import columns

#: Stands among the types of a kernel's parameters for a `numpy.random.Generator`.
GENERATOR = b"generator"


def name_of_dtype(dtype: np.dtype) -> str:
    """Returns a string for `dtype_named`. A record dtype is pickled, since no name describes it."""
    return f"record {pickle.dumps(dtype).hex()}" if dtype.names else dtype.name


def dtype_named(name: str) -> np.dtype:
    kind, _, data = name.partition(" ")
    return pickle.loads(bytes.fromhex(data)) if data else np.dtype(kind)


class ArgumentType(NamedTuple):
    """The type of an array that a user's kernel takes.

    The kernel's argument block holds all addresses, and then each array's sizes.
    """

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
#: Packs matrices into consecutive panels, each row-major and `width` across. A block is one panel.
PACK = columns(
    "matrix", "out", "depth", "columns", "width", "matrix_stride", "depth_stride", "column_stride"
)


class Method(IntEnum):
    """How a matmul is computed.

    `PANELS` is the rule; the rest are for shapes too thin for a tile.
    """

    PANELS = 0
    #: A row of the result fits a vector.
    SMALL = 1
    DOTS = 2
    #: A matrix with dense columns times a vector, or a vector times one with dense rows.
    COLUMN = 3
    ROW = 4
    #: A few rows times a matrix with dense rows, which is read where it lies.
    FEW_ROWS = 5


#: A product by a `Method` without panels. A block is `block_matrices` of the dense result if it is
#: `SMALL`, and otherwise `block_rows` by `block_columns` of one.
#: `epilogue` is a function, or 0, whose own block is `epilogue_offset` bytes on.
#: One `MATMUL_AXIS` per batch axis follows.
MATMUL = columns(
    *("a", "b", "out", "method", "matrices", "rows", "channels", "depth"),
    *("a_row_stride", "a_depth_stride", "b_depth_stride", "b_column_stride"),
    *("block_matrices", "block_rows", "block_columns"),
    *("epilogue", "epilogue_offset", "flat", "batch_rank"),
)
MATMUL_AXIS = columns("size", "a", "b")

#: What a product or a sliding op does with its sums. The result is dense, `channels` numbers to a
#: pixel, and `residual` has pixels `residual_stride` apart. Without one, that is a panel's width of
#: zeros at stride 0. `limits` points to the lowest and highest value, and then to the dtype's.
#: `bias` may be 0. `epilogue` is as for `MATMUL`.
#: If `flat`, it takes neighbouring rows as one.
_FINISH = (
    *("bias", "residual", "limits", "out", "channels", "residual_stride"),
    *("epilogue", "epilogue_offset", "flat"),
)
#: An axis along which addresses are counted off.
WALK = columns("size", "stride")

#: A product of `rows` windows of an image with each group's weights, a panel at a time by the
#: function `multiply`. A panel has `depth` rows of `width` elements of `size` bytes.
#:
#: Windows: each is `runs` runs, which are elements that lie `run_bytes` apart along their last axis
#: if the weights are plain, and otherwise `run_bytes` long. `row_rank` `WALK`s lead to each window,
#: and `run_rank` more to its runs. Each next group reads `group_stride` further on, and each next
#: panel `panel_stride`. If it `has_rounds`, every `ROUND` elements are dense. If `copied`,
#: `dense_image` stands in for `image`.
#:
#: Weights: `panels` if they are `packed`, and otherwise `weights`. Panels are `panel_pitch` apart.
#: `batch_rank` `MATMUL_AXIS` follow the walks.
#:
#: Work: a block is `block_rows` by `block_panels`; if `panels_first`, consecutive blocks share
#: their panels. If `symmetric`, blocks are square, and each one above the diagonal fills its mirror
#: image too. If `sums_wait`, they stay on the stack, where the epilogue finds them. Nothing is done
#: if `waits` and the word at `alarm` is 0.
PRODUCT = columns(
    *("image", "dense_image", "weights", "panels", "alarm", *_FINISH, "multiply"),
    *("rows", "depth", "width", "size", "groups"),
    *("runs", "run_bytes", "row_rank", "run_rank", "group_stride", "panel_stride"),
    *("has_rounds", "copied", "packed", "panel_pitch", "weight_down", "weight_across"),
    *(
        "batch_rank",
        "block_rows",
        "block_panels",
        "panels_first",
        "symmetric",
        "sums_wait",
        "waits",
    ),
)
MOST_BLOCK_ROWS, MOST_RUNS, ROUND = 256, 1024, 4
#: The most vectors across a panel of a product.
MOST_FILTER_VECTORS = 4
#: The argument of `PRODUCT`'s `multiply`: `rows` from row `top` of one matrix, which is row `line`
#: of the result, by `columns` from `left`. Run `tabled + k` of window `i` is at `shift + starts[i]
#: + offsets[k]`.
PANEL_CALL = columns(
    *("product", "starts", "offsets", "shift", "panel", "sums", "sums_stride"),
    *("top", "line", "rows", "left", "columns", "tabled", "mirrors"),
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
#: The input and output transforms of Winograd's method. Each of `count` squares, `down` by `across`
#: to an image, is dense in `spectra`. A block is `chunk` squares. The input transform sets the word
#: at `alarm` if it meets an outlier, a hole or a number that is not finite, and the output
#: transform then does nothing.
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
    "mask_replaces",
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
