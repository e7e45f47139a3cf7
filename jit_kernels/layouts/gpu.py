"""The parameters of the built-in CUDA kernels: a named tuple of one of these, then further words.

Strides are in bytes.
"""

from typing import NamedTuple

from ...base.abi import columns

#: The threads in a block of a built-in kernel.
THREADS = 256
#: The widest load or store.
VECTOR_BYTES = 16


class Window(NamedTuple):
    """A run of up to `words` words of inlined tensors, into which `positions` may point.

    A kernel that takes any has two more tuples: the address that each would have on the GPU with
    its size, and then their bytes.
    """

    positions: tuple[int, ...]
    words: int


#: A size, a source stride and a target stride follow for each axis.
COPY = columns("source", "target", "width", "count")
#: An address and a size follow for each range.
CLEAN = columns("count")
#: `table` holds `count` target offsets, then source offsets, sizes and first tiles.
RANGES = columns("target", "source", "table", "count", "tiles")

#: Between `[outer, limit, units]` of `table` and `[outer, count, units]` of `rows`. On a bad index,
#: `location` goes to `fault`.
_INDEXED = "table", "indices", "rows", "outer", "count", "limit", "units", "fault", "location"
GATHER = columns(*_INDEXED)
#: A bad index sets the word at `alarm`, and then nothing is written. `winners` has an int32 for
#: each row of the table, or is 0. Without atomics, `owners` threads share each column.
SCATTER = columns(*_INDEXED, "alarm", "winners", "owners")

#: Each thread of a matmul accumulates a square of this side.
MICRO_TILE = 4
#: A size and the strides of `a` and `b` follow for each batch axis.
MATMUL = columns(
    *("a", "b", "matrices", "rows", "columns", "depth"),
    *("a_down", "a_across", "b_down", "b_across"),
)
ATTENTION_MATRICES = "queries", "keys", "values", "mask", "out"
#: A size and the stride of each matrix follow for each batch axis.
ATTENTION = columns(
    *(*ATTENTION_MATRICES, "scale", "heads", "query_count", "key_count", "depth", "value_depth"),
    *(f"{matrix}_{stride}" for matrix in ATTENTION_MATRICES for stride in ("down", "across")),
)

#: The elements that a thread of a scan takes in a row.
SCAN_RUN = 4
#: Along the middle axis of `[lines / inner, length, inner]`, from the element that `first` and
#: then each `step` leads to. A part is `part_length` long. Unless it `writes`, a launch only
#: leaves each part's total in `totals`.
SCAN = columns(
    *("x", "out", "totals", "lines", "length", "inner", "first", "step"),
    *("team", "groups", "parts", "part_length", "writes"),
)
