"""Calls the inner loop of a ufunc over the axes that it does not take itself."""

from __future__ import annotations

from numba import types

from ...base.abi import WORD
from ...base.system import INVALID_FLAG
from ..compiler.intrinsics import c_function, call, move_bytes, row, stack_bytes, words
from ..layouts.ufuncs import MOST_OPERANDS, UFUNC

_HEAD, _LIST_BYTES = UFUNC.itemsize, MOST_OPERANDS * WORD
_clear_flags = c_function("feclearexcept", 1, types.int32)
_test_flags = c_function("fetestexcept", 1, types.int32)


def run_loop(block: int, begin: int, end: int) -> int:
    args, addresses = row(UFUNC, block, 0), block + _HEAD
    count, chunk = args.operands, args.chunk
    given_sizes = addresses + count * WORD
    steps = given_sizes + args.size_count * WORD
    axes = words(steps + args.step_count * WORD)
    pointers, sizes = stack_bytes(_LIST_BYTES), stack_bytes(_LIST_BYTES)
    move_bytes(sizes, given_sizes, args.size_count * WORD)
    length = words(given_sizes)[0]
    pieces = (length + chunk - 1) // chunk
    for index in range(begin, end):
        rest, first = index // pieces, index % pieces * chunk
        for operand in range(count):
            words(pointers)[operand] = words(addresses)[operand] + first * words(steps)[operand]
        for axis in range(args.rank - 1, -1, -1):
            at = axis * (count + 1)
            for operand in range(count):
                words(pointers)[operand] += rest % axes[at] * axes[at + 1 + operand]
            rest //= axes[at]
        words(sizes)[0] = min(chunk, length - first)
        if args.reports_invalid:
            _clear_flags(INVALID_FLAG)
        call(args.function, pointers, sizes, steps, args.data)
        if args.reports_invalid and _test_flags(INVALID_FLAG):
            return 1
    return 0
