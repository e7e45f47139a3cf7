"""Traces `scipy.linalg` as calls of its LAPACK. Where SciPy would warn or raise, Python runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import symbolic as sym
from ..builders import build
from ..ir import Value, constant
from ..numpy_api.creation import zeros
from ..numpy_api.dispatch import Array, as_array, new_array
from ..ops.linalg import LapackCall
from ..tracing.memory_order import UnknownOrderError, is_contiguous
from ..tracing.promotion import require_true
from ..tracing.recorder import graph, recorder, require_native
from ..tracing.storage import Order, Storage
from ..tracing.tensor import Tensor

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_INFO = constant(0, np.intc)
# SciPy looks for a structure that makes a large matrix cheaper, and its call then costs nothing.
_MOST_SIDE = 96
# SciPy warns below one unit in the last place. An estimate of the condition is not exact.
_MARGIN = 16


def _usually(flag: Array, problem: str) -> None:
    """Adds a check whose failure has Python repeat the call, so SciPy warns or raises."""
    recorder().relies_on_python = True
    require_true(flag.value, problem)


def _operands(*items: Any, overwrites: Any, check_finite: Any) -> list[Array]:
    """Returns a square matrix, and any right-hand side, checked and in the dtype for LAPACK."""
    arrays = list(map(as_array, items))
    require_native(not overwrites, "where it may overwrite its arguments")
    are_plain = all(x.dtype.char in "fdFDlq" and x.ndim in (1, 2) for x in arrays)
    require_native(are_plain and arrays[0].ndim == 2, "for these dtypes or ranks")
    dtype = np.result_type(*(float if x.dtype.kind == "i" else x.dtype for x in arrays))
    side = arrays[0].value.shape[1]
    fits = (sym.every(sym.equal(x.value.shape[0], side), sym.less(0, x.value.size)) for x in arrays)
    graph().require(sym.every(*fits), "expected a square matrix, and a right-hand side that fits")
    for array in arrays if check_finite else ():
        _usually(np.isfinite(array).all(), "an array holds infinity or NaN")
    return [x.astype(dtype, copy=False) for x in arrays]


def _lapack(name: str, *arguments: Any, written: tuple[int, ...]) -> list[Array]:
    """Adds a call of a LAPACK routine, and returns the arguments at the positions `written`.

    Letters and sizes are passed as arrays. The status is added as the last argument, and must be 0.
    """

    def operand(item: Any) -> Value:
        if isinstance(item, str):
            return constant(ord(item), np.uint8)
        if isinstance(item, Tensor):
            return item.value
        return build.cast(graph(), build.scalars(graph(), [item]), np.intc)

    dtype = next(x.dtype for x in arguments if isinstance(x, Tensor))
    op = LapackCall(_PREFIXES[dtype.char] + name, (*written, len(arguments)))
    *results, status = map(new_array, graph().add_node(op, *map(operand, arguments), _INFO).outputs)
    _usually(status == 0, "the matrix is singular, or not positive definite")
    return results


def _in_fortran_order(transposed: Array) -> Array:
    """Returns a new matrix in Fortran order, as LAPACK leaves it, given its transpose."""
    value = transposed.T.value
    size = value.dtype.itemsize
    return Tensor(Storage(value, order=Order.UNKNOWN, strides=(size, size * value.shape[0])))


def _solved(name: str, options: tuple[str, ...], a: Array, b: Array, *pivots: Array) -> Array:
    """Returns the solution for `b` from the LAPACK routine `name`. `a` is the transposed factor."""
    n, columns = a.value.shape[0], b.T if b.ndim == 2 else b[None]
    arguments = *options, n, columns.value.shape[0], a, n, *pivots, columns, n
    [x] = _lapack(name, *arguments, written=(len(arguments) - 2,))
    return _in_fortran_order(x) if b.ndim == 2 else x[0]


def _factored(a: Array) -> list[Array]:
    """Returns the transpose of a matrix's LU factors, and LAPACK's pivots."""
    n = a.value.shape[0]
    return _lapack("getrf", n, n, a.T, n, np.zeros_like(a[0], np.intc), written=(2, 4))


def _norm(a: Array) -> Array:
    return abs(a).sum(0).max()


def _require_conditioned(reciprocal: Array, dtype: np.dtype) -> None:
    _usually(reciprocal > _MARGIN * float(np.finfo(dtype).eps), "the matrix is ill-conditioned")


def inv(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Array:
    [matrix] = _operands(a, overwrites=overwrite_a, check_finite=False)
    recorder().prefer_python(sym.less(_MOST_SIDE, matrix.value.shape[0]))
    inverse = np.linalg.inv(matrix)
    # This is NaN or 0 if the matrix is not finite.
    _require_conditioned(1 / (_norm(matrix) * _norm(inverse)), matrix.dtype)
    return inverse


def solve(
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: str | None = None,
) -> Array:
    matrix, side = _operands(a, b, overwrites=overwrite_a or overwrite_b, check_finite=check_finite)
    recorder().prefer_python(sym.less(_MOST_SIDE, n := matrix.value.shape[0]))
    if assume_a in ("pos", "positive definite", "her", "hermitian", "sym", "symmetric"):
        half = np.tril(matrix, -1) if lower else np.triu(matrix, 1)
        is_conjugated = not assume_a.startswith("sym")
        diagonal = np.diag(np.diag(matrix.real if is_conjugated else matrix))
        matrix = half + (half.conj() if is_conjugated else half).T + diagonal
        if assume_a.startswith("pos"):
            np.linalg.cholesky(matrix)  # For its error.
    else:
        require_native(assume_a in (None, "gen", "general"), f"with {assume_a=}")
    factors, pivots = _factored(matrix)
    norm, work = _norm(matrix), zeros(4 * n, matrix.dtype)
    more = np.zeros_like(work, norm.dtype if matrix.dtype.kind == "c" else np.intc)
    arguments = "1", n, factors, n, norm, np.zeros_like(norm), work, more
    _require_conditioned(_lapack("gecon", *arguments, written=(5, 6, 7))[0][()], matrix.dtype)
    return _solved("getrs", ("N",), factors, side, pivots).copy("C")


def cholesky(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Array:
    factor, is_lower = cho_factor(a, lower, overwrite_a, check_finite)
    return _in_fortran_order(np.triu(factor.T) if is_lower else np.tril(factor.T))


def cho_factor(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> tuple[Array, Any]:
    [matrix] = _operands(a, overwrites=overwrite_a, check_finite=check_finite)
    n = matrix.value.shape[0]
    [factor] = _lapack("potrf", "L" if lower else "U", n, matrix.T, n, written=(2,))
    return _in_fortran_order(factor), lower


def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True
) -> Array:
    factor, lower = c_and_lower
    factor, side = _operands(factor, b, overwrites=overwrite_b, check_finite=check_finite)
    return _solved("potrs", ("L" if lower else "U",), factor.T, side)


def lu_factor(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> tuple[Array, Array]:
    factors, pivots = _factored(*_operands(a, overwrites=overwrite_a, check_finite=check_finite))
    return _in_fortran_order(factors), pivots - 1


def _transposition(trans: Any) -> str:
    letter = trans if isinstance(trans, str) else "NTC"[trans]
    require_native(letter in ("N", "T", "C"), f"with {trans=}")
    return letter


def lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: Any = False, check_finite: Any = True
) -> Array:
    factors, pivots = map(as_array, lu_and_piv)
    require_native(pivots.ndim == 1 and not isinstance(trans, str), "for these arguments")
    factors, side = _operands(factors, b, overwrites=overwrite_b, check_finite=False)
    if check_finite:
        _usually(np.isfinite(side).all(), "an array holds infinity or NaN")
    is_valid = ((pivots >= 0) & (pivots < pivots.size)).all() & (pivots.size == side.shape[0])
    _usually(is_valid, "the pivots do not fit the factors")
    return _solved("getrs", (_transposition(trans),), factors.T, side, (pivots + 1).astype(np.intc))


def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Array:
    matrix, side = _operands(a, b, overwrites=overwrite_b, check_finite=check_finite)
    letter, is_lower, stored = _transposition(trans), bool(lower), matrix.T
    # A matrix in C order is the transpose of one in Fortran's, and needs no copy.
    if letter != "C" and not _is_dense(stored):
        letter, is_lower, stored = "T" if letter == "N" else "N", not is_lower, matrix
    options = "L" if is_lower else "U", letter, "U" if unit_diagonal else "N"
    return _solved("trtrs", options, stored, side)


def _is_dense(array: Array) -> bool:
    try:
        return is_contiguous(array.elements)
    except UnknownOrderError:
        return False


FUNCTIONS = cho_factor, cho_solve, cholesky, inv, lu_factor, lu_solve, solve, solve_triangular
