"""NumPy's random generators as arguments of kernels and host tasks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...base.members import Holder
from ..tracing.tensor import Tensor


def handle_of(generator: object) -> np.ndarray:
    """Returns the addresses of a generator object and, for a Numba kernel, of its C interface."""
    bits = getattr(generator, "bit_generator", None)
    return np.array([id(generator), bits.ctypes.bit_generator.value if bits else 0], np.int64)


def generator_at(handle: np.ndarray) -> Any:
    return ctypes.cast(int(handle[0]), ctypes.py_object).value


class TracedGenerator(Holder):
    """The stand-in for a generator, which tasks find by `handle` while the caller holds it."""

    def __init__(self, handle: Tensor, kind: type) -> None:
        self.handle, self.kind = handle, kind

    def held(self) -> Iterable[object]:
        return ()
