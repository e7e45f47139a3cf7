"""Matmuls through cuBLASLt. Each function returns a status."""

from __future__ import annotations

from typing import Any

from ...base.abi import GPU_ALIGNMENT, WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import (
    call_in,
    clear_bytes,
    field,
    move_bytes,
    pointer,
    row,
    same_bytes,
    stack_bytes,
    words,
)
from ..layouts import nvidia
from ..layouts.nvidia import BlasFunction as Blas
from ..layouts.nvidia import cublasLtMatmulHeuristicResult_t as HEURISTIC
from ..layouts.submission import BLAS_ERRORS, CHOICE, GRAPH_CAPACITY, PROBLEM, PRODUCT

_PROBLEM, _HEURISTIC, _ALGORITHM = PROBLEM.itemsize, HEURISTIC.itemsize, HEURISTIC["algo"].itemsize
_CHOICE = CHOICE.itemsize
# The library's descriptors, which last for one call.
_OPERATION, _A, _B, _D, _PREFERENCE = range(5)
_DESCRIPTORS = 5 * WORD
_INT = 4


@njit
def select(product_at: int) -> tuple[int, bool]:
    """Points a matmul at the cached algorithm for its sizes and alignments.

    On a miss it asks cuBLASLt, and replaces the oldest entry. Returns a status, and whether the
    algorithm is new.
    """
    product, status, is_new = row(PRODUCT, product_at, 0), 0, True
    oldest, latest = product.choices, 0
    for number in range(GRAPH_CAPACITY):
        at, choice = product.choices + number * _CHOICE, row(CHOICE, product.choices, number)
        aligned = choice.a_alignment, choice.b_alignment, choice.d_alignment
        if _alignments(product) == aligned and same_bytes(product_at, at, _PROBLEM):
            product.choice, is_new = at, False
        oldest = at if choice.serial < row(CHOICE, oldest, 0).serial else oldest
        latest = max(latest, choice.serial)
    if is_new:
        product.choice, row(CHOICE, oldest, 0).serial = oldest, latest + 1
        status = _choose(product_at)
    chosen = row(CHOICE, product.choice, 0)
    product.serial = chosen.serial if chosen.is_found else 0
    return status, is_new and product.serial != 0


@njit
def _choose(product_at: int) -> int:
    product = row(PRODUCT, product_at, 0)
    choice, made = row(CHOICE, product.choice, 0), stack_bytes(_DESCRIPTORS)
    result, count_at = stack_bytes(_HEURISTIC), stack_bytes(WORD)
    choice.is_found, words(count_at)[0], status = False, 0, 0
    choice.a_alignment, choice.b_alignment, choice.d_alignment = _alignments(product)
    if product.is_usable:
        status = _describe(product, made) or _prefer(product, choice, made)
        handles = words(made)
        status = status or call_in(
            *(product.library, Blas.cublasLtMatmulAlgoGetHeuristic, product.handle),
            *(handles[_OPERATION], handles[_A], handles[_B], handles[_D], handles[_D]),
            *(handles[_PREFERENCE], 1, result, count_at),
        )
        _destroy(product.library, made)
    if status and status != nvidia.CUBLAS_STATUS_NOT_SUPPORTED:
        choice.a_alignment = 0  # No address has that.
        return BLAS_ERRORS + status
    move_bytes(product.choice, product_at, _PROBLEM)
    if not status and words(count_at)[0]:
        choice.is_found = True
        move_bytes(field(choice, "algorithm0"), result, _ALGORITHM)
    return 0


@njit
def multiply(product: Record, stream: int) -> int:
    """Enqueues a matmul on `stream`, with the algorithm that `select` has found."""
    made, one, zero = stack_bytes(_DESCRIPTORS), stack_bytes(WORD), stack_bytes(WORD)
    words(zero)[0] = 0
    if product.scale_type == nvidia.CUDA_R_64F:
        pointer("float64", one)[0] = 1
    else:
        pointer("float32", one)[0] = 1
    handles, algorithm = words(made), field(row(CHOICE, product.choice, 0), "algorithm0")
    status = _describe(product, made) or call_in(
        *(product.library, Blas.cublasLtMatmul, product.handle, handles[_OPERATION]),
        *(one, product.a, handles[_A], product.b, handles[_B]),
        *(zero, product.d, handles[_D], product.d, handles[_D]),
        *(algorithm, product.workspace, product.workspace_size, stream),
    )
    _destroy(product.library, made)
    return status and BLAS_ERRORS + status


def probe(product_at: int, stream: int) -> int:
    """Runs one matmul outside any segment, or does nothing if cuBLASLt has no algorithm."""
    product, status = row(PRODUCT, product_at, 0), _choose(product_at)
    return multiply(product, stream) if row(CHOICE, product.choice, 0).is_found else status


@njit
def _alignments(product: Record) -> tuple[int, int, int]:
    """Returns the alignments of A, B and D. cuBLASLt assumes that the bias is aligned as D is."""
    a, b = product.a | GPU_ALIGNMENT, product.b | GPU_ALIGNMENT
    d = product.d | product.bias | GPU_ALIGNMENT
    return a & -a, b & -b, d & -d


@njit
def _describe(product: Record, made: int) -> int:
    clear_bytes(made, _DESCRIPTORS)
    library, m, n, k = product.library, product.m, product.n, product.k
    status = call_in(
        library, Blas.cublasLtMatmulDescCreate, made, product.compute_type, product.scale_type
    )
    for attribute, value, size in (
        (nvidia.CUBLASLT_MATMUL_DESC_TRANSA, product.transposes_a, _INT),
        (nvidia.CUBLASLT_MATMUL_DESC_TRANSB, product.transposes_b, _INT),
        (nvidia.CUBLASLT_MATMUL_DESC_EPILOGUE, product.epilogue, _INT),
        (nvidia.CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias, WORD),
    ):
        setter = Blas.cublasLtMatmulDescSetAttribute
        status = status or _set(library, setter, words(made)[_OPERATION], attribute, value, size)
    a = (k, m) if product.transposes_a else (m, k)
    b = (n, k) if product.transposes_b else (k, n)
    for which, type_, shape, leading, stride in (
        (_A, product.input_type, a, product.a_leading, product.a_stride),
        (_B, product.input_type, b, product.b_leading, product.b_stride),
        (_D, product.output_type, (m, n), product.d_leading, product.d_stride),
    ):
        status = status or call_in(
            library, Blas.cublasLtMatrixLayoutCreate, made + which * WORD, type_, *shape, leading
        )
        for attribute, value, size in (
            (nvidia.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, product.batches, _INT),
            (nvidia.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride, WORD),
        ):
            setter = Blas.cublasLtMatrixLayoutSetAttribute
            status = status or _set(library, setter, words(made)[which], attribute, value, size)
    return status


@njit
def _prefer(product: Record, choice: Record, made: int) -> int:
    library, setter = product.library, Blas.cublasLtMatmulPreferenceSetAttribute
    status = call_in(library, Blas.cublasLtMatmulPreferenceCreate, made + _PREFERENCE * WORD)
    # The other ways to split the inner axis add partial sums in 16 bits, or in any order.
    in_full = nvidia.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
    for attribute, value, size in (
        (nvidia.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, product.workspace_size, WORD),
        (nvidia.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_full, _INT),
        (nvidia.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, choice.a_alignment, _INT),
        (nvidia.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, choice.b_alignment, _INT),
        (nvidia.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, choice.d_alignment, _INT),
        (nvidia.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, choice.d_alignment, _INT),
    ):
        status = status or _set(library, setter, words(made)[_PREFERENCE], attribute, value, size)
    return status


@njit
def _set(library: int, setter: Any, descriptor: int, attribute: int, value: int, size: int) -> int:
    value_at = stack_bytes(WORD)
    words(value_at)[0] = value
    return call_in(library, setter, descriptor, attribute, value_at, size)


@njit
def _destroy(library: int, made: int) -> None:
    handles = words(made)
    if handles[_OPERATION]:
        call_in(library, Blas.cublasLtMatmulDescDestroy, handles[_OPERATION])
    if handles[_PREFERENCE]:
        call_in(library, Blas.cublasLtMatmulPreferenceDestroy, handles[_PREFERENCE])
    for which in range(_A, _D + 1):
        if handles[which]:
            call_in(library, Blas.cublasLtMatrixLayoutDestroy, handles[which])
