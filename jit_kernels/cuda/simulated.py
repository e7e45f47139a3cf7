"""The primitives in plain Python, for Numba's CUDA simulator."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..compiler.functions import neutral


def _truncate_divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind == "i" and b < 0:
        return a ** (b & 1) if a in (1, -1) else a * 0
    return np.power(a, b)


#: The functions that NumPy lacks, or defines otherwise.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "truncate_divide": _truncate_divide,
    "power": _power,
    "where": lambda condition, a, b: a if condition else b,
    "multiply_add": lambda a, b, c: a * b + c,
    "erf": lambda x: type(x)(math.erf(x)),
    "sigmoid": lambda x: type(x)(1 / (1 + np.exp(-np.float64(x)))),
    "gelu": lambda x: x * type(x)(0.5 + 0.5 * math.erf(x * math.sqrt(0.5))),
}


class Primitives:
    """`check(address, size, is_read)` raises unless a kernel may make that one aligned access."""

    def __init__(self, check: Callable[[int, int, bool], None]) -> None:
        self._check = check

    def __getattr__(self, name: str) -> Any:
        return _FUNCTIONS.get(name) or getattr(np, name)

    def load(self, dtype: str, address: int) -> Any:
        return np.frombuffer(self._read(address, np.dtype(dtype).itemsize), dtype)[0]

    def store(self, x: Any, address: int) -> None:
        self._write(address, x.tobytes())

    def load_wide(self, address: int) -> Any:
        return tuple(np.frombuffer(self._read(address, 16), np.int64))

    def store_wide(self, low: Any, high: Any, address: int) -> None:
        self._write(address, np.array([low, high], np.int64).tobytes())

    def funnel(self, low: Any, high: Any, bits: int) -> Any:
        both = int.from_bytes(np.array([low, high], np.int64).tobytes(), "little")
        return np.uint64(both >> int(bits) & 2**64 - 1).view(np.int64)

    def cast(self, dtype: str, x: Any) -> Any:
        return np.asarray(x).astype(dtype)[()]

    filled, broadcast = cast, load

    def neutral(self, dtype: str, function: str) -> Any:
        return np.dtype(dtype).type(neutral(np.dtype(dtype), function))

    def to_bits(self, x: Any) -> Any:
        return np.frombuffer(x.tobytes().ljust(8, b"\0"), np.int64)[0]

    def from_bits(self, bits: Any, like: Any) -> Any:
        return np.frombuffer(np.int64(bits).tobytes(), like.dtype)[0]

    def _read(self, address: int, size: int) -> bytes:
        self._check(int(address), size, True)
        return ctypes.string_at(int(address), size)

    def _write(self, address: int, data: bytes) -> None:
        self._check(int(address), len(data), False)
        ctypes.memmove(int(address), data, len(data))
