"""`copy_ranges`: many byte ranges in one submission, between any two devices."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.abi import WORD, record
from ...errors import InputError
from ...jit_kernels.layouts.arguments import RANGES, RangeFault
from ..native import routines
from ..native.ffi import native
from . import registry
from .interface import RangeEnd

_CHECK, _COPY = routines.built_in("cpu.ranges", "check"), routines.built_in("cpu.ranges", "copy")
_COLUMNS = {name: position for position, name in enumerate(RANGES.names or ())}
_FAULTS: dict[int, str] = {
    RangeFault.TARGET: "range {culprit} does not lie within the {target_size} bytes of dst",
    RangeFault.SOURCE: "range {culprit} does not lie within the {source_size} bytes of src",
    RangeFault.OVERLAP: "ranges {culprit} and {other} overlap in dst",
    RangeFault.READS_WRITTEN: "range {culprit} reads bytes that range {other} writes",
}


def copy_ranges(
    dst: object,
    src: object,
    dst_offsets: ArrayLike,
    src_offsets: ArrayLike,
    sizes: ArrayLike,
    *,
    stream: object = None,
) -> None:
    """Copies many byte ranges between two arrays in one submission.

    The call returns once host memory is safe to read or reuse. A copy within one GPU may still be
    running then.

    Parameters
    ----------
    dst, src : array
        Contiguous arrays, each on the host or on a GPU.
    dst_offsets, src_offsets, sizes : array_like of int
        Range `i` is `sizes[i]` bytes, from `src_offsets[i]` in `src` to `dst_offsets[i]` in `dst`.
    stream : int or stream object, optional
        The CUDA stream to copy on.

    Raises
    ------
    InputError
        If a range is out of bounds, or a byte is written twice or both read and written. No byte
        has moved then.

    Examples
    --------
    >>> dst, src = np.zeros(6, np.uint8), np.arange(6, dtype=np.uint8)
    >>> tl.copy_ranges(dst, src, [0, 4], [4, 1], [2, 2])
    >>> dst
    array([4, 5, 0, 0, 1, 2], dtype=uint8)
    """
    target, source = _end("dst", dst), _end("src", src)
    if not target.array.flags.writeable:
        raise InputError("copy_ranges: expected a writable dst, got a read-only one")
    table = _table(dst_offsets, src_offsets, sizes)
    block = _checked(target.array, source.array, table)
    if (argument := target.argument or source.argument) is None:
        _kernel(_COPY)(ctypes.addressof(block), 0, 1)
    elif block[_COLUMNS["tiles"]]:
        backend = registry.accelerator_backend(argument.device)
        chosen = None if stream is None else backend.stream_handle(stream)
        backend.copy_ranges(target, source, table[:4], block[_COLUMNS["tiles"]], chosen)


_kernel = functools.cache(native)


def _end(name: str, item: Any) -> RangeEnd:
    found = registry.device_argument(item)
    array = found.stand_in if found else item
    if not isinstance(array, np.ndarray) and hasattr(item, "__dlpack__"):
        array = np.from_dlpack(item)
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous or array.dtype.hasobject:
        came = "one that is not" if isinstance(array, np.ndarray) else type(item).__name__
        raise InputError(
            f"copy_ranges: expected a contiguous array of plain data as {name}, got {came}"
        )
    return RangeEnd(array, found)


def _table(*columns: ArrayLike) -> np.ndarray:
    """Returns the offsets and sizes as three rows, with spare rows for first tiles and sorting."""
    given = list(map(np.asarray, columns))
    if any(
        c.ndim != 1 or len(c) != len(given[0]) or (c.dtype.kind not in "iu" and c.size)
        for c in given
    ):
        came = ", ".join(f"{column.dtype}{list(column.shape)}" for column in given)
        raise InputError(f"copy_ranges: expected three lists of integers of one length, got {came}")
    table = np.empty((6, len(given[0])), np.int64)
    table[0], table[1], table[2] = given
    return table


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _checked(
    target: np.ndarray, source: np.ndarray, table: np.ndarray
) -> ctypes.Array[ctypes.c_int64]:
    first, row = _address(table), table.shape[1] * WORD
    rows = ("targets", "sources", "sizes", "first_tiles", "scratch")
    words: list[Any] = record(
        RANGES,
        target=_address(target),
        source=_address(source),
        target_size=target.nbytes,
        source_size=source.nbytes,
        shares_memory=np.may_share_memory(target, source),
        count=table.shape[1],
        **{name: first + number * row for number, name in enumerate(rows)},
        **dict.fromkeys(("tiles", "culprit", "other"), 0),
    )
    block = (ctypes.c_int64 * len(words))(*words)
    if fault := _kernel(_CHECK)(ctypes.addressof(block), 0, 1):
        values = dict(zip(_COLUMNS, block, strict=True))
        at, size = table[:2, values["culprit"]], table[2, values["culprit"]]
        raise InputError(
            f"copy_ranges: {_FAULTS[fault].format(**values)}: {size} bytes from {at[1]} to {at[0]}"
        )
    return block
