"""Kernels that move bytes. They know the width of an element, and nothing of its dtype."""

from __future__ import annotations

import numpy as np

from ..compiler.aliases import Compiled, Kernel, Pointer
from ..compiler.compiling import njit
from ..compiler.intrinsics import move_bytes, prefetch, row, words
from ..layouts.arguments import COPY, COPY_AXIS, GATHER, SCATTER
from .tiles import VECTOR_BYTES, transpose_square

_AXES = COPY.itemsize
# A gather or scatter prefetches `_AHEAD` indices ahead, in tables larger than `_CACHED_BYTES`.
_AHEAD, _CACHED_BYTES = 32, 1 << 19
# A fill copies what it has written, at most this much at a time.
_FILL_BYTES = 8192
# Fewer elements are not worth a loop or a call of their own.
_LEAST_RUN = 8


@njit
def _move_elements(
    target: int, target_step: int, source: int, source_step: int, count: int, width: int
) -> None:
    if source_step == width and target_step == width:
        if source != target:
            move_bytes(target, source, count * width)
    elif source_step == 0 and target_step == width and count > 4 * _LEAST_RUN:
        move_bytes(target, source, width)
        done = step = width
        while done < count * width:
            move_bytes(target + done, target, min(step, count * width - done))
            done += step
            step = done if done <= _FILL_BYTES else step
    elif width == 16:
        for i in range(count):
            move_bytes(target + i * target_step, source + i * source_step, 16)
    elif width == 4:
        for i in range(count):
            move_bytes(target + i * target_step, source + i * source_step, 4)
    elif width == 8:
        for i in range(count):
            move_bytes(target + i * target_step, source + i * source_step, 8)
    elif width == 2:
        for i in range(count):
            move_bytes(target + i * target_step, source + i * source_step, 2)
    elif width == 1:
        for i in range(count):
            move_bytes(target + i * target_step, source + i * source_step, 1)
    else:
        for i in range(count):
            move_bytes(target + i * target_step, source + i * source_step, width)


@njit
def _matrices(block: int, number: int) -> tuple[int, int]:
    """Returns the source and target address of matrix `number`, over the last two axes."""
    args = row(COPY, block, 0)
    source, target = args.source, args.target
    for index in range(args.rank - 3, -1, -1):
        axis = row(COPY_AXIS, block + _AXES, index)
        source += number % axis.size * axis.source
        target += number % axis.size * axis.target
        number //= axis.size
    return source, target


def copy(block: int, begin: int, end: int) -> int:
    args = row(COPY, block, 0)
    down = row(COPY_AXIS, block + _AXES, args.rank - 2)
    across = row(COPY_AXIS, block + _AXES, args.rank - 1)
    position, stop = begin * args.chunk, min(end * args.chunk, args.count)
    while position < stop:
        rest, column = position // across.size, position % across.size
        first, (source, target) = rest % down.size, _matrices(block, rest // down.size)
        lines = 0 if column else min(down.size - first, (stop - position) // across.size)
        if across.size < min(lines, _LEAST_RUN):
            for column in range(across.size):
                to = target + first * down.target + column * across.target
                from_ = source + first * down.source + column * across.source
                _move_elements(to, down.target, from_, down.source, lines, args.width)
            position += lines * across.size
            continue
        for line in range(first, down.size):
            count = min(across.size - column, stop - position)
            to = target + line * down.target + column * across.target
            from_ = source + line * down.source + column * across.source
            _move_elements(to, across.target, from_, across.source, count, args.width)
            position, column = position + count, 0
            if position == stop or count < across.size:
                break
    return 0


def transpose(dtype: str) -> Kernel:
    """Returns the copy kernel for a source with contiguous columns and a target with such rows."""
    size = np.dtype(dtype).itemsize
    side = VECTOR_BYTES // size

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(COPY, block, 0)
        down = row(COPY_AXIS, block + _AXES, args.rank - 2)
        across = row(COPY_AXIS, block + _AXES, args.rank - 1)
        chunk, pitch, step = args.chunk, down.target, across.source
        bands, strips = (down.size + chunk - 1) // chunk, (across.size + chunk - 1) // chunk
        for index in range(begin, end):
            source, target = _matrices(block, index // (bands * strips))
            top, left = index // strips % bands * chunk, index % strips * chunk
            source, target = source + top * size + left * step, target + top * pitch + left * size
            rows, columns = min(chunk, down.size - top), min(chunk, across.size - left)
            square_columns = columns - columns % side
            square_rows = rows if columns < min(side, rows) else rows - rows % side
            for i in range(0, square_rows, side):
                for j in range(0, square_columns, side):
                    to, from_ = target + i * pitch + j * size, source + i * size + j * step
                    for line in range(side):  # The same square of the next block.
                        prefetch(from_ + (chunk + line) * step)
                        prefetch(to + line * pitch + chunk * size)
                    transpose_square(dtype, to, pitch, from_, step)
            for j in range(square_columns, columns):
                _move_elements(target + j * size, pitch, source + j * step, size, square_rows, size)
            for i in range(square_rows, rows):
                _move_elements(target + i * pitch, size, source + i * size, step, columns, size)
        return 0

    return kernel


def indexed(layout: np.dtype, move: Compiled, fixed_width: int) -> Kernel:
    """Returns a kernel that calls `move(entry, row, width)` for each row and its table entry.

    Single elements get code of their own, since their `fixed_width` makes a move one instruction.
    """

    # A scatter that fails must leave the table as it was.
    checks_first = layout is SCATTER

    def mover(is_single: bool) -> Compiled:
        @njit
        def move_all(
            indices: Pointer, first: int, last: int, limit: int, table: int, rows: int, width: int
        ) -> int:
            """Returns the position of the first index that is out of range, or `last`."""
            width = fixed_width if is_single else width
            for position in range(first, last):
                index = indices[position]
                index += limit if index < 0 else 0
                if np.uint64(index) >= np.uint64(limit):
                    return position
                if is_single and limit * width > _CACHED_BYTES:
                    prefetch(table + indices[min(position + _AHEAD, last - 1)] * width)
                move(table + index * width, rows + position * width, width)
            return last

        return move_all

    move_elements, move_rows = mover(is_single=True), mover(is_single=False)

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(layout, block, 0)
        indices, limit, count = words(args.indices), args.limit, args.count
        # With no rows to move, the indices are still checked.
        number, stop = begin * args.chunk, min(end * args.chunk, max(args.outer, 1) * count)
        width = args.width
        for position in range(count if checks_first else 0):
            if not -limit <= indices[position] < limit:
                args.culprit = indices[position]
                return 1
        while number < stop:
            outer, first = number // count, number % count
            table, rows = args.table + outer * limit * width, args.rows + outer * count * width
            last = min(count, first + stop - number)
            operands = indices, first, last, limit, table, rows, width
            reached = move_elements(*operands) if width == fixed_width else move_rows(*operands)
            if reached < last:
                args.culprit = indices[reached]
                return 1
            number += last - first
        return 0

    return kernel


@njit
def _store_row(entry: int, given: int, width: int) -> None:
    move_bytes(entry, given, width)


@njit
def _fetch_row(entry: int, wanted: int, width: int) -> None:
    move_bytes(wanted, entry, width)


def gather(itemsize: str) -> Kernel:
    return indexed(GATHER, _fetch_row, int(itemsize))


def scatter(itemsize: str) -> Kernel:
    return indexed(SCATTER, _store_row, int(itemsize))
