"""Copies the numbers of a Python list into an array, and checks their types on the way."""

from __future__ import annotations

from ..compiler.intrinsics import move_bytes, pointer, row, stack_bytes, words
from . import cpython as py


def unbox(self: int, argv: int, argc: int) -> int:
    """Implements `unbox(items, kind, out, is_integer)`, which returns whether all items fit.

    `out` has as many elements as the list. Python's integers and booleans go into int64.
    """
    items, kind, out = words(argv)[0], words(argv)[1], row(py.ARRAY, words(argv)[2], 0)
    is_integer, overflow = py.is_true(words(argv)[3]), stack_bytes(4)
    width = row(py.DESCRIPTOR, out.descriptor, 0).width
    count, objects = row(py.LIST, items, 0).length, words(row(py.LIST, items, 0).objects)
    if count != words(out.sizes)[0]:
        return py.new_bool(0)
    for index in range(count):
        if row(py.OBJECT, objects[index], 0).type != kind:
            return py.new_bool(0)
        if is_integer:
            words(out.address)[index] = py.int_value(objects[index], overflow)
            if pointer("int32", overflow)[0]:
                return py.new_bool(0)
        elif width == 8:
            words(out.address)[index] = words(objects[index] + py.VALUE_OFFSET)[0]
        else:
            move_bytes(out.address + index * width, objects[index] + py.VALUE_OFFSET, width)
    return py.new_bool(1)
