"""Memory that grows while a call runs, for the items of Python's lists.

A heap is a summary of one array, so a call that fails frees it as it frees any other.
"""

from __future__ import annotations

from ...base.abi import Summary
from ..compiler.compiling import njit
from ..compiler.intrinsics import c_function, move_bytes, row, words
from ..layouts.sequential import HEAP_ACCESS, NO_MEMORY, OUT_OF_RANGE

_RELEASE, _START, _ROOM = Summary.RELEASE.value, Summary.OWNER.value, Summary.SIZE.value
_LEAST_BYTES = 512
_resize, _free = c_function("PyMem_RawRealloc", 2), c_function("PyMem_RawFree", 1)


def release(start: int) -> int:
    _free(start)
    return 0


def open_heap(block: int, begin: int, end: int) -> int:
    """Starts an empty heap. The block is a summary, `release`, and the address of its handle."""
    args = words(block)
    heap = words(args[0])
    heap[_START], heap[_ROOM], heap[_RELEASE] = 0, 0, args[1]
    words(args[2])[0] = args[0]
    return 0


def close_heap(block: int, begin: int, end: int) -> int:
    """Frees a heap. The block is the address of its handle."""
    heap = words(words(words(block)[0])[0])
    _free(heap[_START])
    heap[_RELEASE] = 0
    return 0


@njit
def _offset(block: int) -> int:
    """Returns the byte offset of a `HEAP_ACCESS`, which is negative if it is out of range."""
    args = row(HEAP_ACCESS, block, 0)
    position = words(args.position)[0]
    if args.count:
        count = words(args.count)[0]
        position += count if position < 0 else 0
        if not 0 <= position < count:
            return -1
    return position * args.unit


@njit
def _move(target: int, source: int, size: int) -> None:
    if size == 8:  # Most items are one number, which is not worth a call.
        move_bytes(target, source, 8)
    elif size:
        move_bytes(target, source, size)


def store(block: int, begin: int, end: int) -> int:
    args, offset = row(HEAP_ACCESS, block, 0), _offset(block)
    heap = words(words(args.handle)[0])
    if offset < 0:
        return OUT_OF_RANGE
    if offset + args.size > heap[_ROOM]:
        room = max(offset + args.size, 2 * heap[_ROOM], _LEAST_BYTES)
        start = _resize(heap[_START], room)
        if not start:
            return NO_MEMORY
        heap[_START], heap[_ROOM] = start, room
    _move(heap[_START] + offset, args.data, args.size)
    return 0


def load(block: int, begin: int, end: int) -> int:
    args, offset = row(HEAP_ACCESS, block, 0), _offset(block)
    heap = words(words(args.handle)[0])
    if offset < 0 or (args.size and offset + args.size > heap[_ROOM]):
        return OUT_OF_RANGE
    _move(args.data, heap[_START] + offset, args.size)
    return 0
