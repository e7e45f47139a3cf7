"""Elements of fewer than 8 bits: in a file a stream, lowest bit first; in memory a byte each."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ....base.dtypes import bits_of, is_low_bit_integer


def packed_size(count: int, dtype: np.dtype) -> int:
    """Returns the bytes that `count` elements of any dtype take in a file."""
    return -(-count * bits_of(dtype) // 8)


def unpack(data: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
    """Returns the `count` elements in the bytes `data`. Raises `ValueError` for a wrong length."""
    if (bits := bits_of(dtype)) >= 8:
        return data.view(dtype)
    if len(data) != (size := packed_size(count, dtype)):
        raise ValueError(f"it has {len(data)} bytes, not {size}")
    codes = np.zeros(count, np.uint8)
    for elements, bytes_, shift in _overlaps(bits):
        target = codes[elements]
        source = data[bytes_][: len(target)]
        target |= source >> shift if shift >= 0 else source << -shift
    if is_low_bit_integer(dtype) and dtype.name.startswith("int"):
        # ml_dtypes ignores an integer's spare bits. With the sign there, it is also its int8.
        codes <<= 8 - bits
        signed = codes.view(np.int8)
        signed >>= 8 - bits
    else:
        codes &= (1 << bits) - 1
    return codes.view(dtype)


def pack(array: np.ndarray) -> np.ndarray:
    """Returns the bytes that a file has for an array of any dtype."""
    codes = array.reshape(-1).view(np.uint8)
    if (bits := bits_of(array.dtype)) >= 8:
        return codes
    data = np.zeros(packed_size(array.size, array.dtype), np.uint8)
    for elements, bytes_, shift in _overlaps(bits):
        source = codes[elements] & ((1 << bits) - 1)
        data[bytes_][: len(source)] |= source << shift if shift >= 0 else source >> -shift
    return data


def _overlaps(bits: int) -> Iterator[tuple[slice, slice, int]]:
    """Yields slices of elements, the bytes with some of their bits, and their bit offset there."""
    period = math.lcm(bits, 8)
    for start in range(0, period, bits):
        for byte in range(start // 8, (start + bits - 1) // 8 + 1):
            elements = slice(start // bits, None, period // bits)
            yield elements, slice(byte, None, period // 8), start - 8 * byte
