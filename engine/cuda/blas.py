"""cuBLASLt: finding it, and the step that calls it."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.abi import GPU_ALIGNMENT, record
from ...graph import symbolic as sym
from ...graph.shapes import Evaluator
from ...graph.symbolic import Int
from ...jit_kernels.layouts import nvidia
from ...jit_kernels.layouts.nvidia import BlasFunction
from ...jit_kernels.layouts.submission import BLAS_ERRORS, CHOICE, PRODUCT
from ..native.ffi import array_at, native
from ..native.routines import built_in
from ..tasks.blocks import Word, as_array
from ..tasks.buffers import BufferSlice
from ..tasks.commands import Launch
from .driver import Gpu

_PROBE = built_in("cuda.blas", "probe")
#: cuBLASLt's data type for each dtype name.
DATA_TYPES = {
    "float16": nvidia.CUDA_R_16F,
    "bfloat16": nvidia.CUDA_R_16BF,
    "float32": nvidia.CUDA_R_32F,
    "float64": nvidia.CUDA_R_64F,
}
# The side of the matrices that probe the ReLU epilogue: a size that the fastest kernels take.
_PROBE_SIDE = 16


@dataclass(eq=False, kw_only=True)
class LibraryProduct(Launch):
    """A matmul by cuBLASLt, with a built-in kernel for when the library has no algorithm."""

    #: All columns of `PRODUCT` except `choices`, `choice` and `serial`.
    product: dict[str, Word]

    @property
    def uses_library(self) -> Int:
        """The condition under which cuBLASLt runs. It cannot read tensors inlined in a launch."""
        is_usable: Any = self.product["is_usable"]
        return sym.every(is_usable, *(sym.equal(window.source.size, 0) for window in self.inlined))

    def title(self, evaluate: Evaluator) -> str:
        return f"{self.name} (cuBLASLt)" if evaluate(self.uses_library) == 1 else self.name

    def record(self, choices: BufferSlice) -> list[Word]:
        columns = self.product | {"is_usable": self.uses_library}
        return record(PRODUCT, **columns, choices=choices, choice=0, serial=0)


class CublasLt:
    """A cuBLASLt handle on one GPU."""

    def __init__(self, gpu: Gpu, addresses: list[int]) -> None:
        self._gpu, self._table, handle = gpu, np.array(addresses, np.int64), ctypes.c_int64()
        create = ctypes.CFUNCTYPE(ctypes.c_int)(addresses[BlasFunction.cublasLtCreate])
        with gpu.current():
            if status := create(ctypes.byref(handle)):
                raise gpu.driver.error(f"opening {gpu.name}", BLAS_ERRORS + status)
        self._handle = handle.value
        self.relu_keeps_nan = functools.cache(self._relu_keeps_nan)

    def columns(self, operands: np.dtype, result: np.dtype, tf32: bool = False) -> dict[str, Word]:
        """Returns the columns of `PRODUCT` that depend on no size."""
        compute, scale = nvidia.CUBLAS_COMPUTE_32F, nvidia.CUDA_R_32F
        if operands == np.float64:
            compute, scale = nvidia.CUBLAS_COMPUTE_64F, nvidia.CUDA_R_64F
        elif operands == np.float32 and tf32:
            compute = nvidia.CUBLAS_COMPUTE_32F_FAST_TF32
        return {
            "input_type": DATA_TYPES[operands.name],
            "output_type": DATA_TYPES[result.name],
            "compute_type": compute,
            "scale_type": scale,
            "library": self._table.ctypes.data,
            "handle": self._handle,
        }

    def _relu_keeps_nan(self, dtype: np.dtype) -> bool:
        """Returns whether the ReLU epilogue keeps NaN, as `np.maximum` does.

        NVIDIA does not document it, so this multiplies NaNs to find out.
        """
        gpu, side, choice = self._gpu, _PROBE_SIDE, np.zeros(1, CHOICE)
        memory = gpu.allocate(2 * side * side * dtype.itemsize + GPU_ALIGNMENT, pinned=True)
        operand, result = array_at(memory.value, (2, side, side), dtype)
        operand[...], result[...] = np.nan, 0
        columns: dict[str, Any] = dict.fromkeys(PRODUCT.names or (), 0) | self.columns(dtype, dtype)
        columns |= dict.fromkeys(("m", "n", "k", "a_leading", "b_leading", "d_leading"), side)
        columns |= {"a": operand.ctypes.data, "b": operand.ctypes.data, "d": result.ctypes.data}
        columns |= {"epilogue": nvidia.CUBLASLT_EPILOGUE_RELU, "batches": 1, "is_usable": 1}
        product = as_array(record(PRODUCT, **columns | {"choice": choice.ctypes.data}))
        stream, probe = gpu.new_stream(), native(_PROBE, 2)
        with gpu.current():
            if status := probe(product.ctypes.data, stream.value):
                raise gpu.driver.error(f"opening {gpu.name}", status)
        gpu.call(nvidia.DriverFunction.cuStreamSynchronize, stream.value)
        return bool(np.isnan(result).all())


@functools.cache
def blas_on(gpu: Gpu) -> CublasLt | None:
    """Returns cuBLASLt on `gpu`, or None if the library is not installed."""
    if simulator := gpu.driver.simulator:
        return CublasLt(gpu, simulator.blas_addresses)
    addresses = installed_addresses()
    return CublasLt(gpu, addresses) if addresses else None


def installed_addresses() -> list[int] | None:
    """Returns the address of each `BlasFunction`, or None if cuBLASLt is not installed."""
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None
    return [ctypes.cast(library[f.name], ctypes.c_void_p).value or 0 for f in BlasFunction]
