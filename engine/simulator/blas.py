"""The simulated cuBLASLt. Each method named in `BlasFunction` is that function of the library."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from ...base.abi import GPU_ALIGNMENT
from ...jit_kernels.layouts import nvidia as nv
from ..native.ffi import array_at
from . import objects
from .gpus import SimulatedGpus
from .objects import put, read
from .streams import Work

# By name, since NumPy knows bfloat16 only once an array brings it.
_DTYPES = {
    nv.CUDA_R_16F: "float16",
    nv.CUDA_R_16BF: "bfloat16",
    nv.CUDA_R_32F: "float32",
    nv.CUDA_R_64F: "float64",
}
#: The supported combinations of compute, scale, operand and result types.
_SUPPORTED = {
    (nv.CUBLAS_COMPUTE_64F, *[nv.CUDA_R_64F] * 3),
    (nv.CUBLAS_COMPUTE_32F, *[nv.CUDA_R_32F] * 3),
    (nv.CUBLAS_COMPUTE_32F_FAST_TF32, *[nv.CUDA_R_32F] * 3),
    *(
        (nv.CUBLAS_COMPUTE_32F, nv.CUDA_R_32F, half, result)
        for half in (nv.CUDA_R_16F, nv.CUDA_R_16BF)
        for result in (half, nv.CUDA_R_32F)
    ),
}
_ALIGNMENTS = range(
    nv.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, nv.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES + 1
)
# From this depth on an algorithm has two kernels, which share the workspace.
_SPLIT_DEPTH = 64
_TF32_DROPPED_BITS = 13


def _require(condition: object, problem: str) -> None:
    objects.require(condition, problem, nv.CUBLAS_STATUS_INVALID_VALUE)


@dataclass
class _Descriptor:
    #: The type and the default of each attribute.
    KNOWN: ClassVar[dict[int, tuple[str, int]]]
    given: dict[int, int] = field(default_factory=dict, kw_only=True)

    def __getitem__(self, attribute: int) -> int:
        return self.given.get(attribute, self.KNOWN[attribute][1])

    def set(self, attribute: int, value_at: int, size: int) -> None:
        dtype = np.dtype(self.KNOWN[attribute][0])
        _require(size == dtype.itemsize, f"attribute {attribute} is not of {size} bytes")
        self.given[attribute] = read(value_at, dtype).item()


@dataclass
class Operation(_Descriptor):
    KNOWN: ClassVar = {
        nv.CUBLASLT_MATMUL_DESC_TRANSA: ("i4", nv.CUBLAS_OP_N),
        nv.CUBLASLT_MATMUL_DESC_TRANSB: ("i4", nv.CUBLAS_OP_N),
        nv.CUBLASLT_MATMUL_DESC_EPILOGUE: ("u4", nv.CUBLASLT_EPILOGUE_DEFAULT),
        nv.CUBLASLT_MATMUL_DESC_BIAS_POINTER: ("i8", 0),
    }
    compute_type: int
    scale_type: int


@dataclass
class MatrixLayout(_Descriptor):
    KNOWN: ClassVar = {
        nv.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: ("i4", 1),
        nv.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: ("i8", 0),
    }
    type: int
    rows: int
    columns: int
    leading: int


@dataclass
class Preference(_Descriptor):
    KNOWN: ClassVar = {
        nv.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: ("u8", 0),
        nv.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: ("u4", 7),
        **dict.fromkeys(_ALIGNMENTS, ("u4", GPU_ALIGNMENT)),
    }


class _Matrices(NamedTuple):
    """A batch of matrices as the matmul reads it: after any transpose, with strides in bytes."""

    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def extent(self) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return sum((size - 1) * stride for size, stride in pairs) + self.dtype.itemsize


class _MatmulProblem(NamedTuple):
    compute_type: int
    scale_type: int
    epilogue: int
    a: _Matrices
    b: _Matrices
    d: _Matrices


class _Algorithm(NamedTuple):
    problem: _MatmulProblem
    #: The alignments of A, B, C and D.
    alignments: tuple[int, ...]
    workspace_size: int


@dataclass
class BlasHandle:
    device: int


class SimulatedBlas:
    def __init__(self, gpus: SimulatedGpus) -> None:
        self._gpus, self._handles = gpus, gpus.handles
        self._algorithms: list[_Algorithm] = []
        self._loaded: set[int] = set()
        #: Whether the ReLU epilogue keeps NaN. NVIDIA does not document it, so tests try both.
        self.keeps_nan = True

    def cublasLtCreate(self, result: int) -> None:
        put(result, self._handles.add(BlasHandle(self._gpus.device)))

    def cublasLtMatmulDescCreate(self, result: int, compute_type: int, scale_type: int) -> None:
        put(result, self._handles.add(Operation(compute_type, scale_type)))

    def cublasLtMatmulDescSetAttribute(self, handle: int, key: int, value: int, size: int) -> None:
        self._handles.get(handle, Operation).set(key, value, size)

    def cublasLtMatmulDescDestroy(self, handle: int) -> None:
        self._handles.destroy(handle, Operation)

    def cublasLtMatrixLayoutCreate(
        self, result: int, type_: int, rows: int, columns: int, leading: int
    ) -> None:
        put(result, self._handles.add(MatrixLayout(type_, rows, columns, leading)))

    def cublasLtMatrixLayoutSetAttribute(
        self, handle: int, key: int, value: int, size: int
    ) -> None:
        self._handles.get(handle, MatrixLayout).set(key, value, size)

    def cublasLtMatrixLayoutDestroy(self, handle: int) -> None:
        self._handles.destroy(handle, MatrixLayout)

    def cublasLtMatmulPreferenceCreate(self, result: int) -> None:
        put(result, self._handles.add(Preference()))

    def cublasLtMatmulPreferenceSetAttribute(
        self, handle: int, key: int, value: int, size: int
    ) -> None:
        self._handles.get(handle, Preference).set(key, value, size)

    def cublasLtMatmulPreferenceDestroy(self, handle: int) -> None:
        self._handles.destroy(handle, Preference)

    def cublasLtMatmulAlgoGetHeuristic(
        self,
        library: int,
        operation: int,
        a: int,
        b: int,
        c: int,
        d: int,
        preference: int,
        wanted: int,
        results: int,
        count: int,
    ) -> None:
        problem = self._problem(library, operation, a, b, c, d)
        preferred = self._handles.get(preference, Preference)
        needed = 2 * 4 * int(np.prod(problem.d.shape))
        fits = needed <= preferred[nv.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]
        workspace = needed if fits and problem.a.shape[2] >= _SPLIT_DEPTH else 0
        algorithm = _Algorithm(problem, tuple(preferred[key] for key in _ALIGNMENTS), workspace)
        if algorithm not in self._algorithms:
            self._algorithms.append(algorithm)
        found = np.zeros(1, nv.cublasLtMatmulHeuristicResult_t)
        found["algo"], found["workspaceSize"] = self._algorithms.index(algorithm), workspace
        ctypes.memmove(results, found.ctypes.data, found.nbytes)
        put(count, 1, ctypes.c_int)

    def cublasLtMatmul(
        self,
        library: int,
        operation: int,
        alpha: int,
        a: int,
        a_layout: int,
        b: int,
        b_layout: int,
        beta: int,
        c: int,
        c_layout: int,
        d: int,
        d_layout: int,
        algorithm: int,
        workspace: int,
        workspace_size: int,
        stream: int,
    ) -> None:
        problem = self._problem(library, operation, a_layout, b_layout, c_layout, d_layout)
        [number] = set(read(algorithm, "u8", 8).tolist())
        chosen, queue = self._algorithms[number], self._gpus.stream(stream)
        bias = self._handles.get(operation, Operation)[nv.CUBLASLT_MATMUL_DESC_BIAS_POINTER]
        scale = _DTYPES[problem.scale_type]
        _require(chosen.problem == problem, "the algorithm is for another problem")
        _require([read(x, scale).item() for x in (alpha, beta)] == [1, 0], "expected 1 and 0")
        for address, alignment in zip((a, b, c, d | bias), chosen.alignments, strict=True):
            _require(not address % alignment, f"{address:#x} is not aligned to {alignment}")
        _require(not workspace % GPU_ALIGNMENT, "the workspace is misaligned")
        _require(workspace_size >= chosen.workspace_size, "the workspace is too small")
        _require(queue.captured is None or number in self._loaded, "a capture cannot load code")
        self._loaded.add(number)

        def scribble() -> None:
            self._gpus.check(workspace, workspace_size, 1)
            ctypes.memset(workspace, 0xFF, workspace_size)

        if chosen.workspace_size:
            self._gpus.streams.add(queue, Work("kernel", scribble))
        run = functools.partial(self._run, problem, a, b, bias, d)
        self._gpus.streams.add(queue, Work("kernel", run, fixed=problem.d.shape))

    def _problem(self, library: int, handle: int, *layouts: int) -> _MatmulProblem:
        operation = self._handles.get(handle, Operation)
        a, b, c, d = (self._handles.get(layout, MatrixLayout) for layout in layouts)
        _require(self._handles.get(library, BlasHandle).device == self._gpus.device, "wrong GPU")
        types = operation.compute_type, operation.scale_type, a.type, d.type
        is_supported = types in _SUPPORTED and a.type == b.type and c == d
        objects.require(is_supported, f"types {types}", nv.CUBLAS_STATUS_NOT_SUPPORTED)
        left = _matrices(a, operation[nv.CUBLASLT_MATMUL_DESC_TRANSA])
        right = _matrices(b, operation[nv.CUBLASLT_MATMUL_DESC_TRANSB])
        result = _matrices(d, nv.CUBLAS_OP_N)
        (batches, m, n), k = result.shape, left.shape[2]
        _require((left.shape, right.shape) == ((batches, m, k), (batches, k, n)), "sizes differ")
        return _MatmulProblem(
            *types[:2], operation[nv.CUBLASLT_MATMUL_DESC_EPILOGUE], left, right, result
        )

    def _view(self, address: int, matrices: _Matrices) -> np.ndarray:
        self._gpus.check(address, matrices.extent, matrices.dtype.itemsize)
        return array_at(address, matrices.shape, matrices.dtype, matrices.strides)

    @np.errstate(all="ignore")
    def _run(self, problem: _MatmulProblem, a: int, b: int, bias: int, d: int) -> None:
        wide, out = _DTYPES[problem.scale_type], self._view(d, problem.d)
        operands = [self._view(a, problem.a), self._view(b, problem.b)]
        is_apart = not any(np.may_share_memory(x, out) for x in operands)
        objects.require(is_apart, "the result overlaps an operand", nv.CUDA_ERROR_LAUNCH_FAILED)
        left, right = (x.astype(wide) for x in operands)
        if problem.compute_type == nv.CUBLAS_COMPUTE_32F_FAST_TF32:
            for x in left, right:
                x.view(np.int32)[...] &= -1 << _TF32_DROPPED_BITS
        result = left @ right
        if problem.epilogue & nv.CUBLASLT_EPILOGUE_BIAS:
            column = _Matrices(out.dtype, (out.shape[1], 1), (out.itemsize, 0))
            result += self._view(bias, column).astype(wide)
        if problem.epilogue & nv.CUBLASLT_EPILOGUE_RELU:
            result = (np.maximum if self.keeps_nan else np.fmax)(result, 0)
        out[...] = result


def _matrices(layout: MatrixLayout, operation: int) -> _Matrices:
    """Returns the shape and strides of a column-major layout, transposed if `operation` says so."""
    batches = layout[nv.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT]
    stride = layout[nv.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]
    dtype = np.dtype(_DTYPES[layout.type])
    _require(min(batches, layout.rows, layout.columns) > 0 and stride >= 0, f"a size of {layout}")
    _require(layout.leading >= layout.rows, f"the leading dimension of {layout}")
    axes = [(layout.rows, 1), (layout.columns, layout.leading)]
    axes = [(batches, stride), *(axes[::-1] if operation == nv.CUBLAS_OP_T else axes)]
    return _Matrices(
        dtype, tuple(size for size, _ in axes), tuple(step * dtype.itemsize for _, step in axes)
    )
