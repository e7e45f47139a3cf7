"""A pytest plugin: CUDA tests run on the simulated driver unless NUMBA_ENABLE_CUDASIM=0.

With THUNKLINE_TEST_PTX=1, that driver runs the kernels' PTX in place of their Python.
"""

import os

import numpy as np
import pytest

os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "0" if os.environ.get("THUNKLINE_TEST_PTX") else "1")

from support import check
from thunkline.engine.cuda.device_array import DeviceArray
from thunkline.engine.cuda.driver import driver, is_simulated

if RUNS_PTX := bool(os.environ.get("THUNKLINE_TEST_PTX")):
    from support.ptx import driver as ptx

    ptx.install()


def pytest_runtest_setup(item):
    has_gpu = not (RUNS_PTX or is_simulated())
    for marker, needs, is_there in (
        ("gpu", "a GPU; see `make gpu`", has_gpu),
        ("simulator", "the simulated driver", not has_gpu),
        ("compiled", "compiled kernels; see `make test-ptx`", not is_simulated()),
        ("numba_device", "Numba's own device arrays", not RUNS_PTX),
    ):
        if item.get_closest_marker(marker) and not is_there:
            pytest.skip(f"needs {needs}")


@pytest.fixture
def simulator():
    """The simulated driver with its counts cleared. Any failure that a test causes is undone."""
    found = ptx.SIMULATOR if RUNS_PTX else driver().simulator
    found.calls.clear()
    yield found
    found.injected.clear()
    if found.sticky:
        for queue in found.streams.queues:
            queue.work.clear()
    found.sticky, found.last_problem = 0, ""


def to_device(array, device="cuda:0"):
    array = np.asarray(array, order="C")
    result = DeviceArray(array.shape, array.dtype, device)
    if array.size:
        address = result.__cuda_array_interface__["data"][0]
        driver().gpu(device).copy_now(address, array.ctypes.data, array.nbytes)
    return result


def on_gpu_alone(function, *arguments, **options):
    """`check`, with the GPU doing all but the copies."""
    executable = check(function, *arguments, device="cuda", **options)
    assert "on the CPU" not in str(executable.explain(*arguments))
    return executable


class View:
    """Another layout over a device array, known to the engine by the interface alone."""

    def __init__(self, base, shape, dtype=None, offset=0, strides=None, stream=1, read_only=False):
        self.base, interface = base, base.__cuda_array_interface__
        self.__cuda_array_interface__ = interface | {
            "data": (interface["data"][0] + offset, read_only),
            "shape": shape,
            "typestr": np.dtype(dtype or base.dtype).str,
            "strides": strides,
            "stream": stream,
        }
