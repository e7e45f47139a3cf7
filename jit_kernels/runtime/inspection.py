"""Reads a call's arguments: whether a plan takes them, and the variables that they set.

An array is *staged* when kernels cannot use it where it is: it is strided or misaligned, or it
is an output that overlaps an input. Copy thunks then move it through the arena.
"""

from __future__ import annotations

from ...base.abi import (
    ARGUMENT,
    HOST_READ,
    LEAST_FORTRAN_BYTES,
    PARAMETER,
    PLAN,
    WATCH,
    WORD,
    Allocation,
    MemoryOrder,
)
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import field, move_bytes, pointer, row, stack_bytes, words
from . import cpython as py
from .control import read_number

_IN_C_ORDER, _IN_FORTRAN_ORDER = py.C_CONTIGUOUS | py.ALIGNED, py.F_CONTIGUOUS | py.ALIGNED
_CONTIGUOUS = py.C_CONTIGUOUS | py.F_CONTIGUOUS
_VOID = ord("V")


@njit
def watches_hold(plan: Record) -> bool:
    for index in range(plan.watch_count):
        watch = row(WATCH, plan.watches, index)
        if not watch.holder:
            return False
        found = (
            py.dict_item(watch.holder, watch.key)
            if watch.key
            else row(py.CELL, watch.holder, 0).held
        )
        if found != watch.expected:
            return False
    return True


@njit
def accept(runtime: Record, instance: Record, index: int, item: int) -> bool:
    """Records `item` as argument `index`, if it has the dtype and rank that the plan expects."""
    parameter = row(PARAMETER, row(PLAN, instance.plan, 0).parameters, index)
    argument = row(ARGUMENT, instance.arguments, index)
    key, bases = words(instance.variables + parameter.key * WORD), words(instance.bases)
    kind = row(py.OBJECT, item, 0).type
    argument.array, argument.low, argument.high = 0, 0, 0
    if parameter.number_type and not parameter.written:
        if kind != parameter.number_type:
            return False
        address, overflow = field(argument, "number"), stack_bytes(4)
        bases[Allocation.ARGUMENTS.value + index] = address
        if kind != runtime.int_type and kind != runtime.bool_type:
            move_bytes(address, item + py.VALUE_OFFSET, parameter.itemsize)
            return True
        argument.number = py.int_value(item, overflow)
        return pointer("int32", overflow)[0] == 0

    if kind != runtime.array_type:
        return False
    array = row(py.ARRAY, item, 0)
    descriptor, rank = row(py.DESCRIPTOR, array.descriptor, 0), parameter.rank
    if (
        array.rank != rank
        or descriptor.kind != parameter.kind
        or descriptor.width != parameter.itemsize
        or descriptor.byte_order == py.BIG_ENDIAN
    ):
        return False
    # Most types of ml_dtypes are of this one kind, and a byte wide.
    if (
        parameter.kind == _VOID
        and descriptor.number != row(py.DESCRIPTOR, parameter.dtype, 0).number
    ):
        return False
    direct = _IN_FORTRAN_ORDER if parameter.order == MemoryOrder.FORTRAN else _IN_C_ORDER
    staged = array.bits & direct != direct or parameter.padded != 0
    key[0] = staged
    low, high, empty = array.address, array.address + parameter.itemsize, False
    for axis in range(rank):
        size, step = words(array.sizes)[axis], words(array.steps)[axis]
        key[1 + axis] = step if staged else 0
        key[1 + rank + axis] = size
        if step < 0:
            low += step * (size - 1)
        else:
            high += step * (size - 1)
        empty |= size == 0
    if staged and parameter.order != MemoryOrder.ANY and not parameter.written:
        is_fortran = array.bits & _IN_FORTRAN_ORDER == _IN_FORTRAN_ORDER
        if parameter.order == MemoryOrder.FORTRAN or (
            is_fortran and high - low >= LEAST_FORTRAN_BYTES
        ):
            return False
    argument.array = item
    if not empty:
        argument.low, argument.high = low, high
    bases[Allocation.ARGUMENTS.value + index] = array.address
    return True


@njit
def needs_validation(instance: Record) -> bool:
    """Stages the outputs that overlap inputs. Returns whether any write may be unsafe even so."""
    plan = row(PLAN, instance.plan, 0)
    count, doubtful = plan.input_count + plan.output_count, False
    for index in range(count):
        parameter, argument = (
            row(PARAMETER, plan.parameters, index),
            row(ARGUMENT, instance.arguments, index),
        )
        if not (parameter.written and argument.array):
            continue
        array, key = (
            row(py.ARRAY, argument.array, 0),
            words(instance.variables + parameter.key * WORD),
        )
        doubtful |= not array.bits & py.WRITEABLE or not array.bits & _CONTIGUOUS
        for position in range(count):
            other = row(ARGUMENT, instance.arguments, position)
            if position == index or other.high <= argument.low or argument.high <= other.low:
                continue
            if index < plan.input_count or row(PARAMETER, plan.parameters, position).written:
                doubtful = True
            else:
                key[0] = True
                move_bytes(
                    instance.variables + (parameter.key + 1) * WORD,
                    array.steps,
                    parameter.rank * WORD,
                )
    return doubtful


@njit
def read_host_values(instance: Record) -> None:
    """Puts the elements that decide shapes into their variables."""
    plan = row(PLAN, instance.plan, 0)
    for number in range(plan.read_count):
        read = row(HOST_READ, plan.reads, number)
        parameter = row(PARAMETER, plan.parameters, read.argument)
        argument = row(ARGUMENT, instance.arguments, read.argument)
        target = instance.variables + read.key * WORD
        words(target)[0] = 0
        if argument.array and argument.low == argument.high:
            continue
        # In an array of another size this is the wrong element, but a guard then stops the bind.
        address, rest = (
            words(instance.bases)[Allocation.ARGUMENTS.value + read.argument],
            read.index,
        )
        for axis in range(parameter.rank - 1, -1, -1):
            array = row(py.ARRAY, argument.array, 0)
            address += rest % words(array.sizes)[axis] * words(array.steps)[axis]
            rest //= words(array.sizes)[axis]
        read_number(target, address, parameter.kind, parameter.itemsize)
