"""The argument blocks of `sequential.py` and `recurrent.py`. Strides are in bytes."""

from ...base.abi import columns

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

#: In a thread's copy of a whole loop's block: its number, the address of the `SHARED_TRIPS`, the
#: first trip of its chunk, and the status of that.
_SHARING = "thread", "job", "first", "cause"
#: The start of a whole loop's block. `polled` is the time of the last check for signals. After a
#: failure, `status` is that of a task which it called, and the next three are the exception that a
#: signal handler raised.
WHOLE_LOOP = columns("poll", "polled", "status", "kind", "error", "traceback", *_SHARING)
#: Precedes the block of a whole loop whose trips threads share. Each thread gets a copy of `size`
#: bytes of that block, `pitch` apart in `copies`. `failed` is the first trip of a chunk that
#: failed. Counters are 0 between runs.
SHARED_TRIPS = columns(
    *("kernel", "trips", "chunk", "blocks", "copies", "size", "pitch"),
    *("claimed", "running", "finished", "has_failed", "failed"),
)
#: Follows a `WHOLE_LOOP`, and is followed by `count` steps. A band is `together` trips. Each step
#: takes `chunk` rows at a time, and `lag` fewer than the one before. `progress` has a cache line
#: for each of `slots` bands.
SWEEPS = columns("trips", "together", "rows", "chunk", "lag", "count", "progress", "slots")
#: `block` is an offset in the task's. The first of the step's `rows` stands at `base`.
SWEEP_STEP = columns("kernel", "block", "base", "rows")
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
