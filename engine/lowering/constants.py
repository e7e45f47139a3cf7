"""The forms in which kernels read weights."""

from __future__ import annotations

import weakref

import numpy as np

from ..devices import registry
from ..devices.interface import Memory


class Constants:
    """The packed and uploaded forms of an executable's weights, which all of its variants share."""

    def __init__(self) -> None:
        #: By the source's address and layout: a weak reference to the source, and the result.
        self.packed: dict[object, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}
        self._uploaded: dict[object, tuple[np.ndarray, Memory]] = {}

    def address_on(self, device: str, data: np.ndarray) -> int:
        """Where a GPU has `data`, with the same strides. It is uploaded once."""
        low, high = np.lib.array_utils.byte_bounds(data)
        if (device, low, high) not in self._uploaded:
            memory = registry.accelerator(device).upload(low, high - low)
            self._uploaded[device, low, high] = data, memory
        return self._uploaded[device, low, high][1].address + data.ctypes.data - low
