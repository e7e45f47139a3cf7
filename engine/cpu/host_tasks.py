"""Lowers the calls of Python callables and of C functions."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.abi import WORD, Allocation, Summary
from ...base.messages import describe
from ...errors import KernelError
from ...graph.calls.generators import generator_at
from ...graph.ops.user import ForeignCall, PythonCall, Returned, rebuilt
from ..lowering.callbacks import callback
from ..lowering.emitter import Emitter, lowers
from ..lowering.user_calls import calling, raised
from ..native.ffi import python_api
from ..native.routines import built_in
from ..targets.kernels import Format
from ..tasks.blocks import Word
from ..tasks.buffers import Buffer, BufferSlice
from ..tasks.steps import Task

# The cost of a call is unknown, so it is taken to be that of a user's kernel.
_CALL_CYCLES = 2000

_malloc = python_api("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)
_FREE = ctypes.cast(python_api("PyMem_RawFree", None, ctypes.c_void_p), ctypes.c_void_p).value


@lowers(PythonCall, formats=[Format.DENSE])
def lower_python(emitter: Emitter, op: PythonCall, *operands: BufferSlice) -> list[BufferSlice]:
    with calling(emitter, op, operands) as call:
        function = functools.partial(_call_python, op, emitter.location, len(call.inputs))
        task = callback(op.name, function, call.inputs, call.made)
        task.writes = call.results
        emitter.emit(task)
    return call.results


def _call_python(op: PythonCall, location: str, count: int, *arrays: np.ndarray) -> None:
    """Calls a user's Python function on copies of the arrays, so that it may keep them."""
    given = [array.copy() for array in arrays[:count]]
    for position, array in enumerate(given):
        array.flags.writeable = position in op.updated
    values = [x if x.ndim or x.flags.writeable else x[()] for x in given]
    items = [
        rebuilt(x, values.__getitem__, lambda i: generator_at(values[i])) for x in op.arguments
    ]
    first = len(items) - len(op.keywords)
    try:
        result = op.function(*items[:first], **dict(zip(op.keywords, items[first:], strict=True)))
    except Exception as error:
        raise raised(location, error) from error
    for position in op.updated:
        arrays[position][...] = given[position]
    _deliver(op, location, result, arrays[count:])


def _deliver(op: PythonCall, location: str, result: Any, slices: Sequence[np.ndarray]) -> None:
    is_tuple = bool(op.returns and op.returns[0].path)
    if is_tuple and not (isinstance(result, tuple | list) and len(result) == len(op.returns)):
        raise KernelError(
            f"{location}: expected it to return {len(op.returns)} arrays, got {result!r:.60}"
        )
    stored, allocated = iter(slices), 0
    sizes: list[int] = []
    for item in op.returns:
        target = None if item.is_allocated else next(stored)
        array = _checked(location, item, result[item.path[0]] if is_tuple else result, target)
        if target is not None:
            target[...] = array
            continue
        array = np.ascontiguousarray(array, item.dtype)
        if not (address := _malloc(array.nbytes)):
            raise MemoryError(f"the system cannot give {array.nbytes:,} bytes")
        ctypes.memmove(address, array.ctypes.data, array.nbytes)
        summary = slices[-1][:, allocated]
        summary[Summary.OWNER] = summary[Summary.SOURCE] = address
        summary[Summary.SIZE], summary[Summary.RELEASE] = array.nbytes, _FREE
        sizes, allocated = [*sizes, *array.shape], allocated + 1
    if sizes:
        slices[-2][:] = sizes


def _checked(
    location: str, item: Returned, returned: object, target: np.ndarray | None
) -> np.ndarray:
    shape = (None,) * item.rank if target is None else target.shape
    try:
        array = np.asarray(returned)
    except ValueError:
        array = np.empty((), object)
    fits = array.ndim == item.rank and (target is None or array.shape == shape)
    # An empty list has no dtype to speak of.
    if not (fits and (not array.size or np.can_cast(array.dtype, item.dtype, "same_kind"))):
        came = f"{returned!r:.60}" if array.dtype == object else describe(array.dtype, array.shape)
        raise KernelError(
            f"{location}: expected it to return {describe(item.dtype, shape)}, got {came}"
        )
    return array


@lowers(ForeignCall, formats=[Format.DENSE])
def lower_foreign(emitter: Emitter, op: ForeignCall, *operands: BufferSlice) -> list[BufferSlice]:
    with calling(emitter, op, operands) as call:
        inputs = [call.inputs[item] if isinstance(item, int) else None for item in op.arguments]
        words: list[Word] = [op.function.address, len(inputs), len(call.made)]
        for slice_ in (*inputs, *call.made):
            words += [0, 0, 0, 0] if slice_ is None else _tensor(slice_)
        task = Task(
            name=op.name,
            category="host",
            routine=built_in("runtime.control", "call_foreign"),
            arguments=words,
            reads=call.inputs,
            writes=call.results,
            blocks=1,
            work=_CALL_CYCLES + sum(slice_.count for slice_ in call.results),
            failure=lambda location, status, _: KernelError(
                f"{location} failed with status {status}"
            ),
            owner=op.function,
        )
        emitter.emit(task)
    return call.results


def _tensor(slice_: BufferSlice) -> list[Word]:
    """Returns the words of a C tensor: its data, dtype's name, rank and inlined sizes."""
    rank = len(slice_.shape)
    sizes = Buffer(rank * WORD, Allocation.TABLE.value, numbers=slice_.shape)
    return [
        slice_,
        _name_of(slice_.dtype).ctypes.data,
        rank,
        BufferSlice.of_bytes(sizes, sizes.size),
    ]


@functools.cache
def _name_of(dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(f"{dtype.name}\0".encode(), np.uint8)
