"""The forms in which kernels read weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..cuda.driver import Handle, driver
from ..native.allocation import Slab


class Constants:
    """The packed and uploaded forms of an executable's weights, which all of its variants share."""

    def __init__(self) -> None:
        self.slab = Slab()
        #: By the source's address and layout: a weak reference to the source, and the result.
        self.packed: dict[object, Any] = {}
        self._uploaded: dict[object, tuple[np.ndarray, Handle]] = {}

    def address_on(self, device: str, data: np.ndarray) -> int:
        """Where a GPU has `data`, with the same strides. It is uploaded once."""
        low, high = np.lib.array_utils.byte_bounds(data)
        if (device, low, high) not in self._uploaded:
            gpu = driver().gpu(device)
            self._uploaded[device, low, high] = data, (memory := gpu.allocate(high - low))
            if high > low:
                gpu.copy_now(memory.value, low, high - low)
        return self._uploaded[device, low, high][1].value + data.ctypes.data - low
