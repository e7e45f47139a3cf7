"""Reads `__cuda_array_interface__`, and allocates the memory of the engine's own device arrays."""

from __future__ import annotations

from ...base.abi import WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call, call_in, row, stack_bytes, words
from ..layouts.nvidia import CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
from ..layouts.nvidia import DriverFunction as Driver
from ..layouts.submission import ALLOCATOR
from ..runtime import cpython as py
from .submission import pop, push

#: The positions of the fields of `ArrayLibrary`, in `engine/cuda/libraries.py`.
READ, MAKE, OWNS_STREAMS = range(3)
_MOST_RANK = 64
_SHAPE_BYTES, _ERROR_BYTES = _MOST_RANK * WORD, 3 * WORD


@njit
def stand_in(runtime: Record, dispatch: Record, library: int, item: int) -> tuple[int, int, int]:
    """Returns a NumPy array with a device array's address and layout, its GPU and its stream.

    The array is 0 for anything unusual, which Python then reads.
    """
    interface = py.call_with(py.tuple_item(library, READ), item)
    found = 0, 0, 0
    if interface and row(py.OBJECT, interface, 0).type == dispatch.dict_type:
        found = _parse(runtime, dispatch, interface)
    py.decref(interface)
    return found


@njit
def _parse(runtime: Record, dispatch: Record, interface: int) -> tuple[int, int, int]:
    shape, steps = stack_bytes(_SHAPE_BYTES), stack_bytes(_SHAPE_BYTES)
    data, ordinal_at = stack_bytes(_SHAPE_BYTES), stack_bytes(WORD)
    rank = _integers(runtime, py.dict_item(interface, dispatch.shape_key), shape)
    strides = _optional(runtime, interface, dispatch.strides_key)
    name = py.dict_item(interface, dispatch.typestr_key)
    dtype = py.dict_item(dispatch.dtypes, name) if name else 0
    if (
        rank < 0
        or not dtype
        or (strides and _integers(runtime, strides, steps) != rank)
        or _integers(runtime, py.dict_item(interface, dispatch.data_key), data) != 2
        or not words(data)[0]
        or _optional(runtime, interface, dispatch.mask_key)
    ):
        return 0, 0, 0
    address, is_read_only = words(data)[0], words(data)[1]
    stream = _optional(runtime, interface, dispatch.stream_key)
    device = _optional(runtime, interface, dispatch.device_key)
    stream, words(ordinal_at)[0] = stream and py.as_int(stream), device and py.as_int(device)
    asked = Driver.cuPointerGetAttribute, ordinal_at, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    if py.has_error() or (not device and call_in(dispatch.driver, *asked)):
        return 0, 0, 0
    py.incref(dtype)  # PyArray_NewFromDescr takes it.
    layout, flags = (rank, shape, steps if strides else 0), 0 if is_read_only else py.WRITEABLE
    array = call(runtime.new_array, runtime.array_type, dtype, *layout, address, flags, 0)
    return array, words(ordinal_at)[0], stream


@njit
def _optional(runtime: Record, interface: int, key: int) -> int:
    value = py.dict_item(interface, key)
    return 0 if value == runtime.none else value


@njit
def _integers(runtime: Record, items: int, into: int) -> int:
    """Copies a tuple's integers to `into`. Returns their count, or -1 if it cannot."""
    if not items or row(py.OBJECT, items, 0).type != runtime.tuple_type:
        return -1
    count = py.tuple_size(items)
    for index in range(min(count, _MOST_RANK)):
        words(into)[index] = py.as_int(py.tuple_item(items, index))
        if py.has_error():
            return -1
    return count if count <= _MOST_RANK else -1


def allocate(self: int, argv: int, argc: int) -> int:
    """Implements `allocate(size)`: returns an address and its owning capsule, or a status and 0."""
    allocator_at = row(py.ARRAY, self, 0).address
    allocator, size = row(ALLOCATOR, allocator_at, 0), py.as_int(words(argv)[0])
    result = 0 if py.has_error() else py.tuple_new(2)
    if not result:
        return 0
    address_at, thread = stack_bytes(WORD), py.release_gil()
    status = push(allocator.driver, allocator.context)
    if not status:
        status = call_in(allocator.driver, Driver.cuMemAlloc, address_at, max(size, 1))
        pop(allocator.driver)
    py.restore_gil(thread)
    owner = py.new_int(0) if status else py.capsule_new(words(address_at)[0], 0, allocator.free)
    if owner and not status:
        py.capsule_set_context(owner, allocator_at)
    py.tuple_give(result, 0, py.new_int(status or words(address_at)[0]))
    py.tuple_give(result, 1, owner)
    return result


def free(capsule: int) -> int:
    """Frees a capsule's device memory, for which the driver waits for the GPU.

    A forked child leaves its parent's memory alone.
    """
    allocator = row(ALLOCATOR, py.capsule_context(capsule), 0)
    address, error = py.capsule_pointer(capsule, 0), set_error_aside()
    thread = py.release_gil()
    if not allocator.is_inherited and not push(allocator.driver, allocator.context):
        call_in(allocator.driver, Driver.cuMemFree, address)
        pop(allocator.driver)
    py.restore_gil(thread)
    py.restore_error(*error)
    return 0


@njit
def set_error_aside() -> tuple[int, int, int]:
    """Takes Python's pending exception, for `restore_error`, since a driver may run Python."""
    parts = stack_bytes(_ERROR_BYTES)
    py.fetch_error(parts, parts + WORD, parts + 2 * WORD)
    return words(parts)[0], words(parts)[1], words(parts)[2]
