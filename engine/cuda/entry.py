"""The tables with which `jit_kernels/cuda/entry.py` makes a warm call on device arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from ...base.abi import record
from ...base.device_names import CPU, ordinal_of
from ...jit_kernels.layouts.submission import DISPATCH, INTERFACE_KEYS, NO_OUT, ON_HOST, ONE_OUT
from ..devices.interface import DeviceEntry, LanePool
from ..native.ffi import built_in_function
from ..native.routines import built_in
from ..tasks.blocks import as_array
from . import arrays, libraries
from .driver import driver
from .lanes import GpuLanes

_ENTER = built_in("cuda.entry", "enter")


class GpuEntry(DeviceEntry):
    def __init__(self, runtime: np.ndarray) -> None:
        self._routes: dict[tuple[int, ...], tuple[object, ...]] = {}
        objects = {
            "libraries": libraries.LIBRARIES,
            "routes": self._routes,
            "dtypes": arrays.DTYPES,
            "stream_handle": arrays.stream_handle,
            "dict_type": dict,
            "exception": Exception,
            "true": True,
            **{f"{key}_key": sys.intern(key) for key in INTERFACE_KEYS},
        }
        row = record(
            DISPATCH,
            runtime=runtime.ctypes.data,
            driver=driver().table.ctypes.data,
            **{name: id(item) for name, item in objects.items()},
        )
        self.enter = built_in_function(_ENTER, as_array(row), objects)

    def add_route(
        self, out: object, devices: Sequence[str], signature: object, lanes: LanePool
    ) -> None:
        assert isinstance(lanes, GpuLanes)
        targets = () if out is None else out if type(out) is tuple else (out,)
        if len(set(devices) - {CPU}) == 1 and all(map(_is_array, targets)):
            form = NO_OUT if out is None else len(out) if type(out) is tuple else ONE_OUT
            ordinals = (ON_HOST if device == CPU else ordinal_of(device) for device in devices)
            self._routes[form, *ordinals] = signature, lanes.row, lanes


def _is_array(item: object) -> bool:
    return isinstance(item, np.ndarray) or hasattr(item, "__cuda_array_interface__")
