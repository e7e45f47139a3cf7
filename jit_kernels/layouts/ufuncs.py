"""The argument block of the kernel that calls a ufunc's inner loop."""

from ...abi import columns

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
#: `FE_INVALID` of C's `fenv.h`, on x86-64 and Arm.
INVALID_FLAG = 1
