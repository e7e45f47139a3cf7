"""The argument blocks of the kernels that sort and select. `count` is where they report one."""

from ...base.abi import columns

NONZERO = columns("mask", "positions", "count", "size")
#: A block is `chunk` of the `lists`, or if there are several `parts`, a part of the only list.
#: `ends` has a word for each part. To split, a block halves `span` parts. `sort` is NumPy's.
SORT = columns("x", "ends", "lists", "items", "chunk", "parts", "span", "sort")
#: Argsort and top-k. `count` is how many to keep, and `sign` is 1 for ascending order and -1 for
#: descending. The last two are NumPy's functions; `argsort` is 0 where the heap is used instead.
RANK = columns(
    *("lists", "out", "list_stride", "out_stride", "items", "width", "count", "sign"),
    *("argsort", "sort_positions"),
)
#: A block is `chunk` of the `count` keys.
SEARCH = columns("items", "keys", "out", "size", "count", "chunk", "right")
#: `x` is dense, as [outer, length, inner]. A block is `chunk` of the `count` results.
#: `find` is NumPy's function for one dense row, or 0.
EXTREME = columns("x", "out", "length", "inner", "count", "chunk", "last", "find")
RUNS = columns(
    "rows", "order", "firsts", "counts", "inverse", "count", "size", "width", "equal_nan"
)
#: `scratch` has room for `size` words, the number of boxes in an image.
SUPPRESS = columns(
    *("boxes", "scores", "overlap", "least", "out", "count", "scratch"),
    *("images", "classes", "size", "most", "centred"),
)
