"""The tasks that steer a run, and those that serve users' code."""

from __future__ import annotations

from ...base.abi import CONTROL, INSTANCE, MOVE, WORD, Move, Summary
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, clear_bytes, move_bytes, pointer, row, words

_MOVES, _TENSOR = CONTROL.itemsize, 4 * WORD
_FLOAT, _SIGNED = ord("f"), ord("i")


@njit
def read_number(target: int, source: int, kind: int, itemsize: int) -> None:
    """Widens an element to the int64 or float64 that a variable holds."""
    if itemsize == WORD:
        move_bytes(target, source, WORD)
    elif kind == _FLOAT:
        move_bytes(target, source, 4)
        pointer("float64", target)[0] = pointer("float32", target)[0]
    else:
        number, spare = 0, 64 - 8 * itemsize
        for byte in range(itemsize):
            number |= pointer("uint8", source)[byte] << 8 * byte
        words(target)[0] = number << spare >> spare if kind == _SIGNED else number


def control(block: int, begin: int, end: int) -> int:
    """Applies the moves that end a section.

    The section's table is already patched, so they affect only later sections.
    """
    head = row(CONTROL, block, 0)
    instance = row(INSTANCE, head.instance, 0)
    variables, bases = words(instance.variables), words(instance.bases)
    capacities = words(instance.capacities)
    for index in range(head.count):
        move = row(MOVE, block + _MOVES, index)
        target, source = move.target, move.source
        if move.move == Move.SWAP:
            bases[target], bases[source] = bases[source], bases[target]
            capacities[target], capacities[source] = capacities[source], capacities[target]
        elif move.move == Move.SET:
            variables[target] = source
        elif move.move == Move.READ:
            read_number(instance.variables + target * WORD, source, move.kind, move.itemsize)
        elif move.move == Move.ADD:
            variables[target] += source
        elif move.move == Move.JUMP or variables[target] <= 0:
            instance.successor = source
    return 0


def fail_unless(block: int, begin: int, end: int) -> int:
    """Fails unless a boolean is true. The block is its address."""
    return 0 if pointer("uint8", words(block)[0])[0] else 1


def clean(block: int, begin: int, end: int) -> int:
    """Zeroes ranges. The block is their count, and then each one's address and size."""
    args = words(block)
    for index in range(args[0]):
        if args[2 + 2 * index]:
            clear_bytes(args[1 + 2 * index], args[2 + 2 * index])
    return 0


def collect(block: int, begin: int, end: int) -> int:
    """Copies the arrays that a user's code has returned to their places, and releases them.

    The block is a summary's address, its count of arrays, and then each one's destination or 0.
    """
    summary, count = words(words(block)[0]), words(block)[1]
    for index in range(count):
        release = Summary.RELEASE.value * count + index
        if summary[release]:
            destination = words(block)[2 + index]
            if destination:
                source = summary[Summary.SOURCE.value * count + index]
                move_bytes(destination, source, summary[Summary.SIZE.value * count + index])
            call(summary[release], summary[Summary.OWNER.value * count + index])
            summary[release] = 0
    return 0


_collect = njit(collect)


def collect_with_table(block: int, begin: int, end: int) -> int:
    """Runs `collect`, and writes the table of ranges that a GPU needs to unpack the arrays.

    The block is the table's address, the block of `collect`, and the table's four rows.
    """
    count = words(block)[2]
    move_bytes(words(block)[0], block + (3 + count) * WORD, 4 * count * WORD)
    return _collect(block + WORD, begin, end)


def call_foreign(block: int, begin: int, end: int) -> int:
    """Calls a user's C function, and returns its status.

    The block is the function, its counts of inputs and outputs, and then a structure for each.
    """
    args, inputs = words(block), block + 3 * WORD
    status = call(args[0], inputs, args[1], inputs + args[1] * _TENSOR, args[2])
    return status << 32 >> 32  # It is a C int.
