"""Running a kernel on Numba's CUDA simulator, and the primitives in plain Python."""

from __future__ import annotations

import ctypes
import functools
import gc
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
from numba.cuda.simulator import kernelapi
from numba.cuda.simulator.kernel import FakeCUDAKernel
from numba.cuda.simulator.kernelapi import FakeCUDAShared

from ..compiler.functions import neutral
from ..compiler.narrow import held_as
from . import cooperative

_WARP, _PATIENCE_SECONDS = 32, 20


def launch(
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared: int,
    arguments: Sequence[Any],
) -> None:
    # The simulator polls its threads, so each barrier costs a few of Python's time slices.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, 1e-3 / math.prod(block)))
    # On a kernel's thread, a finaliser would wait for the driver that waits for the kernel.
    collects = gc.isenabled()
    gc.disable()
    try:
        with (
            mock.patch.object(kernelapi, "FakeCUDAShared", _SharedMemory),
            mock.patch.multiple(kernelapi.FakeCUDAModule, create=True, **_Warps(block).shuffles()),
        ):
            FakeCUDAKernel(kernel, device=False)[grid, block, 0, shared](*arguments)
    finally:
        if collects:
            gc.enable()
        sys.setswitchinterval(interval)


class _Warps:
    """Warp shuffles, which Numba's simulator lacks. The simulator runs one block at a time."""

    def __init__(self, block: tuple[int, ...]) -> None:
        self._block, self._values = block, dict[int, Any]()
        self._barriers: dict[tuple[int, int], threading.Barrier] = {}

    def shuffles(self) -> dict[str, Any]:
        sources = {"": lambda own, lane: lane % _WARP, "_xor": operator.xor}
        sources |= {"_up": operator.sub, "_down": operator.add}
        return {f"shfl{x}_sync": functools.partial(self._shuffle, f) for x, f in sources.items()}

    def _shuffle(self, source_of: Callable[..., int], mask: int, value: Any, lane: int) -> Any:
        thread: Any = threading.current_thread()
        number = int(np.ravel_multi_index(tuple(thread.threadIdx), self._block, order="F"))
        first, own = number - number % _WARP, number % _WARP
        mask = int(mask) & (1 << min(_WARP, math.prod(self._block) - first)) - 1
        barrier = threading.Barrier(mask.bit_count(), timeout=_PATIENCE_SECONDS)
        barrier, source = self._barriers.setdefault((first, mask), barrier), source_of(own, lane)
        self._values[number] = value
        barrier.wait()
        value = self._values[first + source] if source >= 0 and mask >> source & 1 else value
        barrier.wait()
        return value


class _SharedMemory:
    """Shared memory for Numba's simulator, whose own can give racing threads different arrays."""

    def __init__(self, dynamic_bytes: int) -> None:
        self._dynamic = FakeCUDAShared(dynamic_bytes)
        self._arrays: dict[object, np.ndarray] = {}

    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        caller = sys._getframe(1)
        site = caller.f_code, caller.f_lasti
        if site not in self._arrays:
            memory = self._dynamic if shape == 0 else FakeCUDAShared(0)
            self._arrays.setdefault(site, memory.array(shape, dtype))
        return self._arrays[site]


def _truncate_divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    fraction = np.where(abs(a) == 1, a ** (b & 1), a * 0)
    return np.where(b < 0, fraction, a ** np.maximum(b, 0))[()]


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: np.asarray(function(x.astype(np.float64)), x.dtype)[()]


_erf = np.vectorize(math.erf, [float])

#: The functions that NumPy lacks, or defines otherwise.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "truncate_divide": _truncate_divide,
    "power": _power,
    "where": lambda condition, a, b: np.asarray(np.where(condition, a, b))[()],
    "multiply_add": lambda a, b, c: a * b + c,
    "saturate": lambda x, low, high: np.fmin(np.fmax(x, low), high),
    "erf": _in_float64(_erf),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "gelu": _in_float64(lambda x: x * (0.5 + 0.5 * _erf(x * math.sqrt(0.5)))),
}


class Primitives:
    """The `simd` primitives in plain Python, for Numba's simulator.

    `check(address, size, is_read)` raises unless a kernel may make that one aligned access.
    """

    #: Simulated blocks have four threads, so an exchange uses both shuffles and shared memory.
    WARP = 2

    def __init__(self, check: Callable[[int, int, bool], None]) -> None:
        self._check = check

    def __getattr__(self, name: str) -> Any:
        return _FUNCTIONS.get(name) or getattr(np, name)

    @property
    def cuda(self) -> Any:
        """The simulator's `cuda`, which it patches only into the module of the running kernel."""
        return cooperative.cuda

    def load(self, dtype: str, address: int) -> Any:
        return self.load_run(dtype, 1, address, 0, 1)[0]

    def store(self, dtype: str, x: Any, address: int) -> None:
        self._write(address, np.asarray(x).astype(dtype).tobytes())

    def load_run(self, dtype: str, length: int, address: int, stride: int, count: int) -> Any:
        size = np.dtype(dtype).itemsize
        if _is_one_access(size, length, address, stride, count):
            data = self._read(address, size * length)
        else:
            steps = (min(number, count - 1) for number in range(length))
            data = b"".join(self._read(address + step * stride, size) for step in steps)
        return np.frombuffer(data, dtype).astype(held_as(np.dtype(dtype)))

    def store_run(
        self, dtype: str, length: int, x: Any, address: int, stride: int, count: int
    ) -> None:
        run = np.broadcast_to(x, length).astype(dtype)
        if _is_one_access(run.itemsize, length, address, stride, count):
            self._write(address, run.tobytes())
            return
        for number, element in enumerate(run[:count]):
            self._write(address + number * stride, element.tobytes())

    def cell(self, dtype: str, address: int) -> Any:
        self._check(int(address), size := np.dtype(dtype).itemsize, False)
        memory: Any = (ctypes.c_char * size).from_address(int(address))
        return np.frombuffer(memory, dtype)

    def load_wide(self, address: int) -> Any:
        return tuple(np.frombuffer(self._read(address, 16), np.int64))

    def store_wide(self, low: Any, high: Any, address: int) -> None:
        self._write(address, np.array([low, high], np.int64).tobytes())

    def funnel(self, low: Any, high: Any, bits: int) -> Any:
        both = int.from_bytes(np.array([low, high], np.int64).tobytes(), "little")
        return np.uint64(both >> int(bits) & 2**64 - 1).view(np.int64)

    def cast(self, dtype: str, x: Any) -> Any:
        return np.asarray(x).astype(dtype).astype(held_as(np.dtype(dtype)))[()]

    filled = cast

    def neutral(self, dtype: str, function: str) -> Any:
        held = held_as(np.dtype(dtype))
        return held.type(neutral(held, function))

    def run_of(self, numbers: tuple[Any, ...]) -> Any:
        return np.array(numbers)

    def fold(self, function: str, length: int, x: Any, count: int) -> Any:
        return functools.reduce(getattr(self, function), np.broadcast_to(x, length)[:count])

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


def _is_one_access(size: int, length: int, address: int, stride: int, count: int) -> bool:
    assert count > 0
    return count >= length and stride == size and address % (size * length) == 0
