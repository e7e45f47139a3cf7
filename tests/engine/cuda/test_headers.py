"""Our constants, structures and signatures, held against NVIDIA's headers by a C++ compiler."""

import inspect
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from thunkline.engine.cuda.blas import installed_addresses
from thunkline.engine.simulator.driver import SimulatedDriver
from thunkline.jit_kernels.layouts import nvidia

pytest.importorskip("numba_cuda")
pathfinder = pytest.importorskip("cuda.pathfinder")
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

# cuBLAS includes the runtime's headers for a few types. Those need the rest of the compiler's.
STAND_INS = {
    "driver_types.h": "typedef struct CUstream_st *cudaStream_t;",
    "cuComplex.h": "struct cuComplex; struct cuDoubleComplex;",
    "cuda_fp16.h": "struct __half;",
    "cuda_bf16.h": "struct __nv_bfloat16;",
}
PRELUDE = """
#define __host__
#define __device__
#include <cstddef>
#include <type_traits>
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cublasLt.h>

// The engine passes every argument as a word in an integer register, and gets 32 bits back.
template <class T> constexpr bool is_word =
    std::is_pointer_v<T> || std::is_integral_v<T> || std::is_enum_v<T>;
template <class R, class... A> constexpr int words(R (*)(A...)) {
    return sizeof(R) == 4 && (is_word<A> && ...) ? sizeof...(A) : -1;
}
"""


def header(name):
    library = "cublas" if name.startswith("cublas") else "cudart"
    return Path(pathfinder.find_nvidia_header_directory(library), name).read_text()


@pytest.fixture
def failing(tmp_path):
    """Gives those of some conditions that do not hold."""
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(text)
    for name in "cuda.h", "cudaTypedefs.h", "library_types.h", "cublasLt.h", "cublas_api.h":
        (tmp_path / name).write_text(header(name))

    def compile_(conditions):
        source = PRELUDE + "".join(f'static_assert({c}, "{c}");\n' for c in conditions)
        command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{tmp_path}", "-xc++", "-"]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        return [line for line in done.stderr.splitlines() if "error" in line]

    assert len(compile_(["CUDA_ERROR_NOT_READY == 1"])) == 1
    return compile_


def test_constants(failing):
    values = {name: x for name, x in vars(nvidia).items() if name[:2] == "CU" and type(x) is int}
    # These two are casts to pointers, which are not constant expressions.
    lines = [line.split() for line in header("cuda.h").splitlines()]
    for name in "CU_STREAM_LEGACY", "CU_STREAM_PER_THREAD":
        assert ["#define", name, f"((CUstream){values.pop(name):#x})"] in lines
    assert not failing(f"{name} == {value}" for name, value in values.items())


def test_structures(failing):
    structures = {name: x for name, x in vars(nvidia).items() if isinstance(x, np.dtype)}
    conditions = [f"sizeof({name}) == {dtype.itemsize}" for name, dtype in structures.items()]
    for name, dtype in structures.items():
        for field, (type_, offset) in dtype.fields.items():
            conditions.append(f"offsetof({name}, {field}) == {offset}")
            conditions.append(f"sizeof({name}::{field}) == {type_.itemsize}")
    assert structures
    assert not failing(conditions)


def test_signatures(failing):
    """The simulator is called as the driver is, and takes what the version that we ask for does."""
    typedefs = set(re.findall(r"PFN_\w+", header("cudaTypedefs.h")))

    def type_of(name):
        if name.startswith("cublas"):
            return f"decltype(&{name})"
        versions = (f"PFN_{name}_v{version}" for version in range(nvidia.API_VERSION, 0, -10))
        return next(filter(typedefs.__contains__, versions))

    simulator = SimulatedDriver()
    counts = {
        function.name: len(inspect.signature(simulator.function_named(function.name)).parameters)
        for function in (*nvidia.DriverFunction, *nvidia.BlasFunction)
    }
    assert not failing(f"words({type_of(name)}()) == {count}" for name, count in counts.items())


def test_the_installed_library_has_each_function():
    assert all(installed_addresses())
