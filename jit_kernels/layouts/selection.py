"""The argument blocks of the kernels that sort and select. `count` is where they report one."""

from ...abi import columns

NONZERO = columns("mask", "positions", "count", "size")
#: Here `count` is how many to keep. `sign` is 1 for ascending order and -1 for descending.
RANK = columns("lists", "out", "list_stride", "out_stride", "items", "width", "count", "sign")
#: A block is `chunk` of the `count` keys.
SEARCH = columns("items", "keys", "out", "size", "count", "chunk", "right")
#: `x` is dense, as [outer, length, inner]. A block is `chunk` of the `count` results.
EXTREME = columns("x", "out", "length", "inner", "count", "chunk", "last")
RUNS = columns("rows", "order", "firsts", "counts", "inverse", "count", "size", "width")
#: `scratch` has room for `size` words, the number of boxes in an image.
SUPPRESS = columns(
    *("boxes", "scores", "overlap", "least", "out", "count", "scratch"),
    *("images", "classes", "size", "most", "centred"),
)
