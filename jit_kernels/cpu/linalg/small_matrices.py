"""Inner loops, with the interface of NumPy's, for float64 matrices too small to pay for LAPACK.

Each takes the operands' addresses, the count and the core sizes, and the steps: one per operand
from matrix to matrix, and then the core strides. As NumPy's do, they report failure by a flag.
"""

from __future__ import annotations

import math

from llvmlite import ir
from numba import types

from ....base.abi import WORD
from ....base.system import INVALID_FLAG
from ...compiler.aliases import Pointer
from ...compiler.compiling import njit
from ...compiler.intrinsics import (
    I32,
    c_function,
    call_named,
    pointer,
    primitive,
    stack_bytes,
    words,
)
from ...layouts.ufuncs import SMALL_SIDE

_MATRIX_BYTES, _VECTOR_BYTES = SMALL_SIDE * SMALL_SIDE * WORD, SMALL_SIDE * WORD
_clear_flags = c_function("feclearexcept", 1, types.int32)


@primitive(types.int32)
def _raise_invalid(builder: ir.IRBuilder) -> ir.Value:
    """Sets FE_INVALID by a domain error, since Windows' C library exports no `feraiseexcept`."""
    call_named(builder, "acos", ir.DoubleType(), ir.DoubleType()(2))
    return I32(0)


@njit
def _at(address: int) -> Pointer:
    return pointer("float64", address)


@njit
def _report(has_failed: bool) -> int:
    """Sets FE_INVALID on failure, and else clears it, since arithmetic on NaN may have set it."""
    return _raise_invalid() if has_failed else _clear_flags(INVALID_FLAG)


@njit
def _factor(source: int, down: int, across: int, n: int, lu: Pointer, order: Pointer) -> float:
    """Factors LU with partial pivoting. Returns the permutation's sign, or 0 if a pivot is 0."""
    for i in range(n):
        order[i] = i
        for j in range(n):
            lu[i * n + j] = _at(source + i * down + j * across)[0]
    sign = 1.0
    for k in range(n):
        best = k
        for i in range(k + 1, n):
            if abs(lu[i * n + k]) > abs(lu[best * n + k]):
                best = i
        if lu[best * n + k] == 0:
            return 0.0
        if best != k:
            sign, order[k], order[best] = -sign, order[best], order[k]
            for j in range(n):
                lu[k * n + j], lu[best * n + j] = lu[best * n + j], lu[k * n + j]
        for i in range(k + 1, n):
            lu[i * n + k] /= lu[k * n + k]
            for j in range(k + 1, n):
                lu[i * n + j] -= lu[i * n + k] * lu[k * n + j]
    return sign


@njit
def _substitute(lu: Pointer, n: int, x: Pointer, target: int, step: int) -> None:
    """Solves for a right-hand side that is in the pivots' order, and stores the solution."""
    for i in range(n):
        for j in range(i):
            x[i] -= lu[i * n + j] * x[j]
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            x[i] -= lu[i * n + j] * x[j]
        x[i] /= lu[i * n + i]
        _at(target + i * step)[0] = x[i]


def solve(operands: int, sizes: int, strides: int, data: int) -> int:
    """Solves linear systems: the gufunc loop `(m,m),(m,n)->(m,n)`."""
    bases, steps, n = words(operands), words(strides), words(sizes)[1]
    lu, x = _at(stack_bytes(_MATRIX_BYTES)), _at(stack_bytes(_VECTOR_BYTES))
    order = words(stack_bytes(_VECTOR_BYTES))
    for k in range(words(sizes)[0]):
        if not _factor(bases[0] + k * steps[0], steps[3], steps[4], n, lu, order):
            return _report(True)
        for column in range(words(sizes)[2]):
            for i in range(n):
                x[i] = _at(bases[1] + k * steps[1] + order[i] * steps[5] + column * steps[6])[0]
            _substitute(lu, n, x, bases[2] + k * steps[2] + column * steps[8], steps[7])
    return _report(False)


def det(operands: int, sizes: int, strides: int, data: int) -> int:
    """Computes determinants: the gufunc loop `(m,m)->()`."""
    bases, steps, n = words(operands), words(strides), words(sizes)[1]
    lu, order = _at(stack_bytes(_MATRIX_BYTES)), words(stack_bytes(_VECTOR_BYTES))
    for k in range(words(sizes)[0]):
        product = _factor(bases[0] + k * steps[0], steps[2], steps[3], n, lu, order)
        for i in range(n if product else 0):
            product *= lu[i * n + i]
        _at(bases[1] + k * steps[1])[0] = product
    return 0


def cholesky(operands: int, sizes: int, strides: int, data: int) -> int:
    """Computes lower Cholesky factors from lower triangles: the gufunc loop `(m,m)->(m,m)`."""
    bases, steps, n = words(operands), words(strides), words(sizes)[1]
    lower = _at(stack_bytes(_MATRIX_BYTES))
    for k in range(words(sizes)[0]):
        source, target = bases[0] + k * steps[0], bases[1] + k * steps[1]
        for i in range(n):
            for j in range(i + 1):
                rest = _at(source + i * steps[2] + j * steps[3])[0]
                for inner in range(j):
                    rest -= lower[i * n + inner] * lower[j * n + inner]
                if i == j and rest <= 0:
                    return _report(True)
                lower[i * n + j] = math.sqrt(rest) if i == j else rest / lower[j * n + j]
            for j in range(n):
                _at(target + i * steps[4] + j * steps[5])[0] = lower[i * n + j] if j <= i else 0.0
    return _report(False)
