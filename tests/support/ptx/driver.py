"""The simulated driver with the kernels that a GPU would get. It needs a C compiler.

The engine takes it for the real one, and so has its real grids. Only the linker is left out: a
module is the PTX that would have been linked.
"""

import ctypes
import functools
import json
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
from cuda.core import _program

from thunkline.engine.cuda import backend, blas, driver, images
from thunkline.engine.simulator.driver import SimulatedDriver
from thunkline.engine.simulator.gpus import LoadedKernel
from thunkline.engine.simulator.objects import DriverFailure, put, read
from thunkline.jit_kernels.cuda.toolchain import PtxProgram
from thunkline.jit_kernels.layouts.nvidia import MOST_THREADS

from .translation import Translation

HERE = Path(__file__).parent
FLAGS = (
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-frounding-math",
    "-fwrapv",
    "-fno-strict-aliasing",
)
REGISTERS_OF_A_BLOCK, REGISTER_GRANULE, WARP = 64 << 10, 8, 32
_LOCK = threading.Lock()


def library(source, *flags, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("CC", "cc"), *FLAGS, *flags, f"-I{HERE}", "-xc", "-", "-lm"]
        subprocess.run([*command, "-o", f"{folder}/code.so"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/code.so", mode)


@functools.cache
def machine():
    return library((HERE / "machine.c").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL)


def resources(program, capability):
    """What the linker says that a kernel needs."""

    (linker := program.linker(capability, verbose=True)).link("cubin")
    patterns = {"registers": r"[Uu]sed (\d+) registers", "shared": r"(\d+) bytes smem"}
    found = {name: re.findall(pattern, linker.get_info_log()) for name, pattern in patterns.items()}
    return {name: max(map(int, numbers), default=0) for name, numbers in found.items()}


def most_threads(registers):
    granted = -(-registers // REGISTER_GRANULE) * REGISTER_GRANULE
    return min(REGISTERS_OF_A_BLOCK // (granted * WARP) * WARP, MOST_THREADS)


class PtxDriver(SimulatedDriver):
    def cuModuleLoadData(self, result, image):  # noqa: N802
        program = PtxProgram(*json.loads(ctypes.string_at(image)))
        translation = Translation("\n".join(program.parts))
        limit = translation.most_threads or most_threads(resources(program, (9, 0))["registers"])
        machine()
        kernel = functools.partial(self._prepare, translation, library(translation.source))
        function = LoadedKernel(self.device, kernel, translation.static_shared_bytes, limit)
        put(result, self.handles.add(function))

    def _prepare(self, translation, code, pointers, grid, block, shared):
        sizes = translation.parameter_sizes
        sources = read(pointers, np.int64, len(sizes)).tolist()
        copies = list(map(ctypes.create_string_buffer, map(ctypes.string_at, sources, sizes)))
        shared_bytes = translation.static_shared_bytes + shared
        return functools.partial(self._run, code, copies, (*grid, *block, shared_bytes, shared))

    def _run(self, code, parameters, sizes):
        start = ctypes.addressof(ctypes.c_char.in_dll(code, "globals"))
        own = start, start + ctypes.c_int64.in_dll(code, "globals_size").value
        ranges = np.array(sorted([own, *self.memory.ranges_for(self.streams.device)]))
        addresses = np.array(list(map(ctypes.addressof, parameters)))
        entry = ctypes.cast(code.entry, ctypes.c_void_p).value
        launch = np.array([entry, addresses.ctypes.data, *sizes, ranges.ctypes.data, len(ranges)])
        with _LOCK:
            if status := machine().run(ctypes.c_void_p(launch.ctypes.data)):
                problem = ctypes.addressof(ctypes.c_char.in_dll(machine(), "problem"))
                raise DriverFailure(status, ctypes.string_at(problem).decode())


class _Driver(driver.CudaDriver):
    def error(self, location, status):
        error = super().error(location, status)
        return type(error)(f"{error}: {SIMULATOR.last_problem}")


SIMULATOR = PtxDriver()


def install():
    """Makes it this process's driver. Numba's simulator must be off."""
    assert not driver.is_simulated()
    driver._driver = functools.cache(lambda: _Driver(SIMULATOR.addresses))
    backend.is_installed = lambda: True
    blas.installed_addresses = lambda: SIMULATOR.blas_addresses
    PtxProgram.cubin = lambda program, capability: json.dumps(program).encode()
    version = images._compiler_version()
    images._compiler_version = lambda: f"{version} as PTX"
    # NVRTC, which compiles what float16 arithmetic calls, asks only whether to warn.
    _program.driver_version = lambda: (13, 0, 0)
