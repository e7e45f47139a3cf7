"""Kernels that sort and select."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..compiler.compiling import njit
from ..compiler.intrinsics import pointer, row, words
from ..layouts.selection import EXTREME, NONZERO, RANK, RUNS, SEARCH, SUPPRESS


def nonzero(block: int, begin: int, end: int) -> int:
    args = row(NONZERO, block, 0)
    mask, positions, count = pointer("uint8", args.mask), words(args.positions), 0
    # Writing always and advancing sometimes leaves no branch to mispredict.
    for index in range(args.size):
        positions[count] = index
        count += mask[index] != 0
    words(args.count)[0] = count
    return 0


@njit
def _compare(items: Any, width: int, first: int, second: int) -> int:
    """The sign of the difference of two items. NaN is greatest, and equal to itself."""
    for column in range(width):
        a, b = items[first * width + column], items[second * width + column]
        if a < b or (a == a and b != b):
            return -1
        if b < a or (b == b and a != a):
            return 1
    return 0


@njit
def _sift(
    heap: Any, size: int, position: int, items: Any, width: int, sign: int, ties: int
) -> None:
    """Restores a heap whose top is last by `sign` times the order, then `ties` times position."""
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


def rank(dtype: str) -> Any:
    """A block is one list. A heap holds the best so far, worst on top, and is then sorted."""

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(RANK, block, 0)
        count, width, sign = args.count, args.width, args.sign
        for index in range(begin, end):
            items = pointer(dtype, args.lists + index * args.list_stride)
            heap = words(args.out + index * args.out_stride)
            for item in range(count):
                heap[item] = item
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


def find_extreme(dtype: str, function: str) -> Any:
    is_maximum = function == "maximum"

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(EXTREME, block, 0)
        x, length, inner = pointer(dtype, args.x), args.length, args.inner
        # The last position is the first from the far end.
        start, step = (length - 1, -1) if args.last else (0, 1)
        for index in range(begin * args.chunk, min(end * args.chunk, args.count)):
            at = (index // inner * length + start) * inner + index % inner
            best, found = x[at], 0
            for k in range(1, length if best == best else 0):
                item = x[at + k * step * inner]
                if not (item <= best if is_maximum else item >= best):
                    best, found = item, k
                    if item != item:
                        break
            words(args.out)[index] = start + found * step
        return 0

    return kernel


def search(dtype: str) -> Any:
    def kernel(block: int, begin: int, end: int) -> int:
        args = row(SEARCH, block, 0)
        items, keys, out = pointer(dtype, args.items), pointer(dtype, args.keys), words(args.out)
        for index in range(begin * args.chunk, min(end * args.chunk, args.count)):
            key, low, high = keys[index], 0, args.size
            while low < high:
                middle = (low + high) >> 1
                item = items[middle]
                if args.right:
                    is_before = (item <= key) | (key != key)
                else:
                    is_before = (item < key) | ((key != key) & (item == item))
                low, high = (middle + 1, high) if is_before else (low, middle)
            out[index] = low
        return 0

    return kernel


def runs(dtype: str) -> Any:
    """`counts` starts as zeros."""

    def kernel(block: int, begin: int, end: int) -> int:
        args = row(RUNS, block, 0)
        rows, order, group = pointer(dtype, args.rows), words(args.order), -1
        for position in range(args.size):
            if position == 0 or _compare(rows, args.width, order[position - 1], order[position]):
                group += 1
                words(args.firsts)[group] = order[position]
            words(args.counts)[group] += 1
            words(args.inverse)[order[position]] = group
        words(args.count)[0] = group + 1
        return 0

    return kernel


@njit
def _span(boxes: Any, box: int, axis: int, centred: int) -> Any:
    a, b = boxes[4 * box + axis], boxes[4 * box + axis + 2]
    if centred:
        half = b / np.float32(2)
        return a - half, a + half
    return (a, b) if a < b else (b, a)


@njit
def _overlaps(boxes: Any, first: int, second: int, centred: int, most: float) -> Any:
    """Whether the intersection over union of two boxes is above `most`."""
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
