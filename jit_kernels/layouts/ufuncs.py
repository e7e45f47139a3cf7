"""The argument blocks of the kernel that calls a ufunc's inner loop, and of Fourier transforms."""

from ...base.abi import columns

#: Four runs of words follow: the `operands` addresses; the `size_count` sizes and `step_count`
#: steps that the loop takes; and for each of `rank` outer axes its size and each operand's stride.
#: A block is `chunk` elements of one call of the loop.
UFUNC = columns(
    "function", "data", "operands", "size_count", "step_count", "rank", "chunk", "reports_invalid"
)
#: NumPy's limit on the operands of a ufunc.
MOST_OPERANDS = 64
#: Up to this side, setting up a call of LAPACK costs more than the arithmetic.
SMALL_SIDE = 8

#: Transforms `count` signals, `across` bytes apart, for each step of `outer`. A signal has `given`
#: elements, `along` bytes apart, and is taken to have `points`, of which `wanted` are written.
FOURIER = columns(
    *("x", "out", "scale", "roots", "places", "count", "given", "points", "wanted"),
    *("x_outer", "x_across", "x_along", "out_outer", "out_across", "out_along"),
    *("is_inverse", "takes_reals", "gives_reals"),
)
#: The signals transformed at once, the prime factors besides 2 that a length may have, and the
#: longest signal that fits a thread's stack.
FOURIER_LANES, ODD_RADICES, MOST_POINTS = 8, (3, 5, 7, 11, 13), 2048
