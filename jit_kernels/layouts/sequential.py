"""The argument blocks of `sequential.py` and `recurrent.py`. Strides are in bytes."""

from ...abi import columns

#: Both arrays are dense, as [outer, length, inner]. A block is `chunk` strips: a vector's width of
#: `inner`, all along `length`.
ACCUMULATE = columns("x", "out", "outer", "length", "inner", "exclusive", "reverse", "chunk")

DRAW = columns("position", "out", "count")

#: A block is one direction of one register tile's rows of the batch. `weights` are in panels, and
#: `scratch` has two tiles of rows of their width for each block. Bit `d` of `backward`
#: says which way direction `d` runs. On failure `culprit` is the bad length.
RECURRENCE = columns(
    *("projected", "weights", "extras", "lengths", "first_hidden", "first_cell"),
    *("out", "hidden", "cell", "scratch"),
    *("steps", "batch", "directions", "units", "panels", "backward", "extras_per_direction"),
    *("lengths_per_row", "out_per_step", "out_per_direction", "out_per_row", "culprit"),
)

#: How the block of a whole loop begins. `polled` is a time. After a failure, `status` is that of
#: a task which it called, and the last three are the exception of a signal's handler.
WHOLE_LOOP = columns("poll", "polled", "status", "kind", "error", "traceback")
#: A block is `chunk` elements, which are whole vectors. The first run leaves the total of each
#: block but the last in `totals`.
ACCUMULATE_PARTS = columns("x", "out", "totals", "length", "chunk", "has_totals")

#: Moves `size` bytes between `data` and a heap, at `position` times `unit`. The first three are
#: the addresses of numbers. With a `count`, the position is checked, and may count from the end.
HEAP_ACCESS = columns("handle", "position", "count", "data", "unit", "size")
OUT_OF_RANGE, NO_MEMORY = 1, 2

#: Draws `count` numbers. `generator` points to the address of an object, in which NumPy's
#: `bitgen_t` and a spare normal deviate lie at the offsets `bits` and `spare`. `function` is one of
#: NumPy's. Each parameter is an array, with a step of 1 or 0 elements.
SAMPLE = columns(
    *("generator", "bits", "spare", "function", "out", "count", "scratch"),
    *("a", "a_step", "b", "b_step", "c", "c_step"),
)
