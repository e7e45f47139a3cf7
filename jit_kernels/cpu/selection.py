"""Kernels that sort and select."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base.abi import WORD
from ..compiler import simd
from ..compiler.aliases import Kernel, Pointer
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, move_bytes, pointer, row, stack_bytes, words
from ..compiler.simd import LANES
from ..layouts.selection import EXTREME, NONZERO, RANK, RUNS, SEARCH, SUPPRESS
from .sorting import rank_all

_TILE, _KEYS_IN_STEP = 1024, 128
_TILE_BYTES = _TILE * WORD


def nonzero(block: int, begin: int, end: int) -> int:
    args = row(NONZERO, block, 0)
    mask, positions, count = pointer("uint8", args.mask), words(args.positions), 0
    # Writing always and advancing sometimes leaves no branch to mispredict.
    size = args.size
    for first in range(0, size, WORD):
        if first + WORD > size or words(args.mask + first)[0]:
            for index in range(first, min(first + WORD, size)):
                positions[count] = index
                count += mask[index] != 0
    words(args.count)[0] = count
    return 0


@njit
def _compare(items: Pointer, width: int, first: int, second: int) -> int:
    """Compares two items, and returns -1, 0 or 1. NaN is greatest, and equal to itself."""
    for column in range(width):
        a, b = items[first * width + column], items[second * width + column]
        if a < b or (a == a and b != b):
            return -1
        if b < a or (b == b and a != a):
            return 1
    return 0


@njit
def _sift(
    heap: Pointer, size: int, position: int, items: Pointer, width: int, sign: int, ties: int
) -> None:
    """Sifts an entry down a max-heap ordered by `sign` times value, then `ties` times index."""
    moving = heap[position]
    while 2 * position + 1 < size:
        child = 2 * position + 1
        if child + 1 < size:
            order = sign * _compare(items, width, heap[child + 1], heap[child])
            child += (order or ties * (heap[child + 1] - heap[child])) > 0
        order = sign * _compare(items, width, heap[child], moving)
        if (order or ties * (heap[child] - moving)) < 0:
            break
        heap[position], position = heap[child], child
    heap[position] = moving


def rank(dtype: str) -> Kernel:
    """Returns the kernel of argsort and top-k, whose blocks are one list each.

    For top-k a heap holds the best items so far, worst on top, and is sorted at the end.
    """

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(RANK, block, 0)
        count, width, sign = args.count, args.width, args.sign
        for index in range(begin, end):
            items_at, heap_at = (
                args.lists + index * args.list_stride,
                args.out + index * args.out_stride,
            )
            items, heap = pointer(dtype, items_at), words(heap_at)
            for item in range(count):
                heap[item] = item
            if args.argsort:
                rank_all(args, items, items_at, heap_at)
                continue
            for position in range(count // 2 - 1, -1, -1):
                _sift(heap, count, position, items, width, sign, 1)
            for item in range(count, args.items):
                if sign * _compare(items, width, item, heap[0]) < 0:
                    heap[0] = item
                    _sift(heap, count, 0, items, width, sign, 1)
            for size in range(count - 1, 0, -1):
                heap[0], heap[size] = heap[size], heap[0]
                _sift(heap, size, 0, items, width, sign, 1)
        return 0

    return kernel


def find_extreme(dtype: str, function: str) -> Kernel:
    """Returns the kernel of argmax or argmin.

    Along a contiguous axis it calls NumPy's function. Along any other it reads a tile's rows in
    order.
    """
    is_maximum, size = function == "maximum", np.dtype(dtype).itemsize

    def kernel(block: int, begin: int, end: int) -> int:
        args, best = row(EXTREME, block, 0), stack_bytes(_TILE_BYTES)
        length, inner = args.length, args.inner
        index, stop = begin * args.chunk, min(end * args.chunk, args.count)
        # The last position is the first from the far end.
        start, step = (length - 1, -1) if args.last else (0, 1)
        while index < stop and args.find:
            call(args.find, args.x + index * length * size, length, args.out + index * WORD, 0)
            index += 1
        while index < stop:
            count = min(_TILE, stop - index, inner - index % inner)
            x, out = (
                args.x + (index // inner * length * inner + index % inner) * size,
                args.out + index * WORD,
            )
            move_bytes(best, x + start * inner * size, count * size)
            for column in range(count):
                words(out)[column] = start
            for k in range(start + step, start + length * step, step):
                for column in range(0, count, LANES):
                    held, left = best + column * size, count - column
                    old = simd.load(dtype, held, size, LANES)
                    item = simd.load(dtype, x + (k * inner + column) * size, size, left)
                    stays = simd.less_equal(item, old) if is_maximum else simd.less_equal(old, item)
                    stays = simd.logical_or(stays, simd.isnan(old))
                    simd.store(simd.where(stays, old, item), held, size, LANES)
                    found = simd.load("int64", out + column * WORD, WORD, left)
                    found = simd.where(stays, found, simd.filled("int64", k))
                    simd.store(found, out + column * WORD, WORD, left)
            index += count
        return 0

    return kernel


@njit
def _stretch(items: Pointer, count: int, ends: Pointer) -> tuple[int, int]:
    """Returns the start and the length of the sorted items that lie between two ends, inclusive.

    A NaN among the ends bounds nothing.
    """
    least, most, low, high = ends[0], ends[1], 0, 0
    if not least <= most:
        return 0, count
    while count:
        half = (count + 1) >> 1
        low += half * (items[low + half - 1] < least)
        high += half * (items[high + half - 1] <= most)
        count -= half
    return low, max(high - low, 0)


def search(dtype: str) -> Kernel:
    """Returns the kernel of `searchsorted`.

    Its binary search is branchless and takes a batch of keys in lockstep, so that their loads
    overlap. It searches only between the batch's extremes, so keys that are close cost few steps.
    """
    size = np.dtype(dtype).itemsize

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SEARCH, block, 0)
        keys, places = stack_bytes(_TILE_BYTES), stack_bytes(_TILE_BYTES)
        stop, right, items = min(end * args.chunk, args.count), args.right != 0, args.items
        for first in range(begin * args.chunk, stop, _KEYS_IN_STEP):
            count, low, span = min(_KEYS_IN_STEP, stop - first), 0, args.size
            move_bytes(keys, args.keys + first * size, count * size)
            if count == _KEYS_IN_STEP:
                least = most = simd.read(dtype, LANES, keys)
                for index in range(LANES, count, LANES):
                    key = simd.read(dtype, LANES, keys + index * size)
                    least, most = simd.minimum(least, key), simd.maximum(most, key)
                simd.write(simd.joined("minimum", least), places)
                simd.write(simd.joined("maximum", most), places + size)
                low, span = _stretch(pointer(dtype, items), span, pointer(dtype, places))
            for index in range(0, count, LANES):
                simd.write(simd.filled("int64", low), places + index * WORD)
            while span:
                half = (span + 1) >> 1
                for index in range(0, count, LANES):
                    key = simd.read(dtype, LANES, keys + index * size)
                    place = simd.read("int64", LANES, places + index * WORD)
                    item = simd.look_up(dtype, items + (half - 1) * size, place)
                    if right:
                        passes = simd.logical_or(simd.less_equal(item, key), simd.isnan(key))
                    else:
                        stays = simd.logical_or(simd.less_equal(key, item), simd.isnan(item))
                        passes = simd.logical_not(stays)
                    further = simd.add(place, simd.filled("int64", half))
                    simd.write(simd.where(passes, further, place), places + index * WORD)
                span -= half
            move_bytes(args.out + first * WORD, places, count * WORD)
        return 0

    return kernel


def runs(dtype: str) -> Kernel:
    """Returns the kernel of `unique`, which groups sorted rows. `counts` must start as zeros."""

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(RUNS, block, 0)
        rows, order, group = pointer(dtype, args.rows), words(args.order), -1
        for position in range(args.size):
            is_new = (
                position == 0
                or _compare(rows, args.width, order[position - 1], order[position]) != 0
            )
            for column in range(0 if args.equal_nan else args.width):
                is_new |= np.isnan(rows[order[position] * args.width + column])
            if is_new:
                group += 1
                words(args.firsts)[group] = order[position]
            words(args.counts)[group] += 1
            words(args.inverse)[order[position]] = group
        words(args.count)[0] = group + 1
        return 0

    return kernel


@njit
def _span(boxes: Pointer, box: int, axis: int, centred: int) -> Any:
    a, b = boxes[4 * box + axis], boxes[4 * box + axis + 2]
    if centred:
        half = b / np.float32(2)
        return a - half, a + half
    return (a, b) if a < b else (b, a)


@njit
def _overlaps(
    boxes: Pointer, first: int, second: int, centred: int, most: float
) -> bool | np.bool_:
    """Returns whether the intersection over union of two boxes is above `most`."""
    common = area = other_area = np.float32(1)
    for axis in range(2):
        low, high = _span(boxes, first, axis, centred)
        other_low, other_high = _span(boxes, second, axis, centred)
        length = (high if high < other_high else other_high) - (
            low if low > other_low else other_low
        )
        if not length > 0:
            return False
        common *= length
        area *= high - low
        other_area *= other_high - other_low
    return common / (area + other_area - common) > most


def suppress(block: int, begin: int, end: int) -> int:
    """Runs non-maximum suppression for each image and class."""
    args = row(SUPPRESS, block, 0)
    overlap, least = pointer("float32", args.overlap)[0], pointer("float32", args.least)[0]
    heap, out, count = words(args.scratch), words(args.out), 0
    for index in range(args.images * args.classes):
        image, first, size = index // args.classes, count, 0
        boxes = pointer("float32", args.boxes + image * args.size * 16)
        scores = pointer("float32", args.scores + index * args.size * 4)
        for box in range(args.size):
            heap[size] = box
            size += scores[box] > least
        for position in range(size // 2 - 1, -1, -1):
            _sift(heap, size, position, scores, 1, 1, -1)
        while size and count - first < args.most:
            best, size = heap[0], size - 1
            heap[0] = heap[size]
            _sift(heap, size, 0, scores, 1, 1, -1)
            kept = first
            while kept < count and not _overlaps(
                boxes, best, out[3 * kept + 2], args.centred, overlap
            ):
                kept += 1
            if kept == count:
                out[3 * count], out[3 * count + 1] = image, index % args.classes
                out[3 * count + 2] = best
                count += 1
    words(args.count)[0] = count
    return 0
