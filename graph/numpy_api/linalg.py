"""`numpy.linalg`, by the loops through which NumPy itself calls LAPACK."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import _linalg as results
from numpy.linalg import _umath_linalg as lapack

from ...errors import InputError, also
from .. import symbolic as sym
from ..builders.numpy_loops import determinant
from ..tracing.operands import as_axes, as_axis, as_tensor
from ..tracing.promotion import converted
from ..tracing.recorder import graph, recorder, require_native
from .arguments import ArrayLike, AxesLike, IntLike
from .creation import eye
from .dispatch import OWN_OPS, Array, as_array, new_result, traced
from .ufunc_methods import reduced_axes
from .ufuncs import as_floats, call_loop
from .views import expand_dims, moveaxis

_ERROR = also(InputError, np.linalg.LinAlgError)
_REAL = np.dtype(np.float64)


class _LapackProblem:
    """The operands of a LAPACK call. As in NumPy, it solves in double precision and rounds back."""

    def __init__(self, *items: object, square: bool = False) -> None:
        arrays = [new_result(as_floats(item)) for item in items]
        self.dtype = np.result_type(*(x.dtype for x in arrays))
        require_native(self.dtype.char in "fdFD", f"for {self.dtype}")
        self.wide = np.result_type(self.dtype, _REAL)
        self.operands = [converted(x, self.wide) for x in arrays]
        shape = self.operands[0].shape
        graph().require(int(len(shape) > 1), "expected at least two axes", error=_ERROR)
        self.rows, self.columns = shape[-2:]
        self.least = sym.minimum(self.rows, self.columns)
        if square:
            graph().require(sym.equal(*shape[-2:]), "expected square matrices", error=_ERROR)

    def run(
        self, ufunc: np.ufunc, kinds: str, failure: str = "", small: str = "", **options: Any
    ) -> list[Array]:
        """Calls a loop of NumPy's LAPACK wrappers, and returns its results unrounded.

        `kinds` has a letter for each: "r" for float64, "x" for the operands' dtype and "i" for int.
        """
        dtypes = [{"r": _REAL, "x": self.wide, "i": np.dtype(np.intc)}[kind] for kind in kinds]
        small = small if self.wide == _REAL else ""
        values = call_loop(ufunc, self.operands, dtypes, failure=failure, small=small, **options)
        return list(map(new_result, values))

    def rounded(self, arrays: Sequence[Array]) -> list[Array]:
        real = np.finfo(self.dtype).dtype
        return [x.astype(self.dtype if x.dtype.kind == "c" else real) for x in arrays]

    def solution(self, *args: Any, **options: Any) -> list[Array]:
        return self.rounded(self.run(*args, **options))


@traced(np.linalg.solve)
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    if as_tensor(b).ndim == 1:
        return solve(a, expand_dims(b, 1))[..., 0]
    return _LapackProblem(a, b, square=True).solution(
        lapack.solve, "x", "Singular matrix", "solve"
    )[0]


@traced(np.linalg.inv)
def inv(a: ArrayLike) -> Array:
    problem = _LapackProblem(a, square=True)
    return solve(a, eye(problem.rows, dtype=problem.dtype))


@traced(np.linalg.det)
def det(a: ArrayLike) -> Array:
    problem = _LapackProblem(a, square=True)
    return problem.rounded([new_result(determinant(graph(), *problem.operands))])[0]


@traced(np.linalg.slogdet)
def slogdet(a: ArrayLike) -> tuple[Array, Array]:
    return results.SlogdetResult(*_LapackProblem(a, square=True).solution(lapack.slogdet, "xr"))


@traced(np.linalg.cholesky)
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Array:
    if upper:
        return cholesky(as_array(a).mT).mT
    failure = "Matrix is not positive definite"
    return _LapackProblem(a, square=True).solution(lapack.cholesky_lo, "x", failure, "cholesky")[0]


def _symmetric(name: str, kinds: str, a: ArrayLike, triangle: str) -> list[Array]:
    require_native(triangle.upper() in ("L", "U"), f"with UPLO={triangle!r}")
    ufunc = getattr(lapack, f"{name}_{'lo' if triangle.upper() == 'L' else 'up'}")
    return _LapackProblem(a, square=True).solution(ufunc, kinds, "Eigenvalues did not converge")


@traced(np.linalg.eigh)
def eigh(a: ArrayLike, UPLO: str = "L") -> tuple[Array, Array]:  # noqa: N803
    return results.EighResult(*_symmetric("eigh", "rx", a, UPLO))


@traced(np.linalg.eigvalsh)
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Array:  # noqa: N803
    return _symmetric("eigvalsh", "r", a, UPLO)[0]


@traced(np.linalg.svd)
def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    problem = _LapackProblem(a)
    run = functools.partial(
        problem.solution, failure="SVD did not converge", sizes={"p": problem.least}
    )
    if not compute_uv:
        return run(lapack.svd, "r")[0]
    return results.SVDResult(*run(lapack.svd_f if full_matrices else lapack.svd_s, "xrx"))


@traced(np.linalg.svdvals)
def svdvals(x: ArrayLike, /) -> Array:
    return svd(x, compute_uv=False)


@traced(np.linalg.qr)
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    require_native(mode in ("reduced", "complete", "r"), f"with {mode=}")
    problem, failure = _LapackProblem(a), "QR did not succeed"
    sizes = {"p": problem.least}
    scales, packed = problem.run(lapack.qr_r_raw, "x", failure, sizes=sizes, overwrites=True)
    [r] = problem.rounded(
        [np.triu(packed if mode == "complete" else packed[..., : problem.least, :])]
    )
    if mode == "r":
        return qr(a)[1] if recorder().is_differentiating else r
    matrix = problem.rounded([new_result(*problem.operands)])[0].value
    problem.operands = [packed.value, scales.value]
    if mode == "complete":
        # NumPy's loop for "complete" is for tall matrices. Any other has a square Q anyway.
        is_tall = sym.less(problem.columns, problem.rows)
        require_native(not sym.is_data_dependent(is_tall), "for sizes that depend on data")
        mode = mode if graph().shapes.guard(is_tall) else "reduced"
    [q] = problem.solution(getattr(lapack, f"qr_{mode}"), "x", failure)
    factors = recorder().differentiated_as([matrix], [q.value, r.value], "qr")
    return results.QRResult(*map(new_result, factors))


@traced(np.linalg.lstsq)
def lstsq(a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None) -> tuple[Array, ...]:
    is_vector = as_tensor(b).ndim == 1
    problem = _LapackProblem(a, expand_dims(b, 1) if is_vector else b)
    graph().require(int(all(x.rank == 2 for x in problem.operands)), "expected matrices")
    graph().require(
        sym.less(0, problem.rows * problem.operands[1].shape[1]), "expected a and b with elements"
    )
    if rcond is None:
        rcond = _epsilon(problem.wide) * as_array(sym.maximum(problem.rows, problem.columns))
    problem.operands.append(converted(as_tensor(rcond), _REAL))
    failure, sizes = "SVD did not converge", {"p": problem.least}
    x, residuals, rank, values = problem.run(lapack.lstsq, "xrir", failure, sizes=sizes)
    has_residuals = (rank == problem.columns) & sym.less(problem.columns, problem.rows)
    residuals = residuals[: np.where(has_residuals, residuals.size, 0)[()]]
    x, residuals, values = problem.rounded([x, residuals, values])
    return x[:, 0] if is_vector else x, residuals, rank, values


def _epsilon(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).eps)


@traced(np.linalg.pinv)
def pinv(a: ArrayLike, rcond: ArrayLike | None = None, *, rtol: ArrayLike = 1e-15) -> Array:
    u, s, vh = svd(as_array(a).conj(), full_matrices=False)
    if rcond is None:
        longest = as_array(sym.maximum(*as_tensor(a).value.shape[-2:]))
        rcond = longest * _epsilon(s.dtype) if rtol is None else rtol
    cutoff = as_array(rcond)[..., None] * s.max(-1, keepdims=True, initial=0)
    inverse = vh.mT @ (np.where(s > cutoff, 1 / s, 0)[..., None] * u.mT)
    return new_result(*recorder().differentiated_as([as_floats(a)], [inverse.value], "pinv"))


@traced(np.linalg.matrix_rank)
def matrix_rank(
    A: ArrayLike,  # noqa: N803
    tol: ArrayLike | None = None,
    *,
    rtol: ArrayLike | None = None,
) -> Array:
    x = as_array(A)
    if x.ndim < 2:
        return (x != 0).any().astype(np.int64).item()
    s = svdvals(x)
    if tol is None:
        longest = as_array(sym.maximum(*x.value.shape[-2:]))
        tol = s.max(-1, initial=0) * (longest * _epsilon(s.dtype) if rtol is None else rtol)
    return np.count_nonzero(s > as_array(tol)[..., None], -1)


@traced(np.linalg.matrix_power)
def matrix_power(a: ArrayLike, n: IntLike) -> Array:
    x, exponent = as_array(a), as_axis(n)
    is_square = x.ndim > 1 and sym.equal(*x.value.shape[-2:])
    graph().require(is_square, "expected square matrices", error=_ERROR)
    if not exponent:
        return np.zeros_like(x) + eye(x.value.shape[-1], dtype=x.dtype)
    factors, square = [], x if exponent > 0 else inv(x)
    for position, bit in enumerate(f"{abs(exponent):b}"[::-1]):
        square = square @ square if position else square
        factors += [square] if bit == "1" else []
    return functools.reduce(np.matmul, factors)


@traced(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[ArrayLike]) -> Array:
    return functools.reduce(np.matmul, map(as_array, arrays))


@traced(np.linalg.vector_norm)
def vector_norm(
    x: ArrayLike, /, *, axis: AxesLike = None, keepdims: bool = False, ord: Any = 2
) -> Array:
    array = new_result(as_floats(x))
    order = ord if type(ord) in (int, float) else as_axis(ord)
    sizes, options = abs(array), {"axis": axis, "keepdims": keepdims}
    if order == 2:
        return np.sqrt(np.square(sizes if array.dtype.kind == "c" else array).sum(**options))
    if abs(order) == np.inf:
        return sizes.max(**options, initial=0) if order > 0 else sizes.min(**options)
    if order in (0, 1):
        return (sizes if order else (sizes != 0).astype(sizes.dtype)).sum(**options)
    return (sizes**order).sum(**options) ** (1 / order)


@traced(np.linalg.matrix_norm)
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return norm(x, ord, (-2, -1), keepdims)


@traced(np.linalg.norm)
def norm(x: ArrayLike, ord: Any = None, axis: AxesLike = None, keepdims: bool = False) -> Array:
    """Computes a vector or matrix norm, as `numpy.linalg.norm` does.

    Parameters
    ----------
    x : array_like
        The input. Integers and booleans are converted to float64.
    ord : int, float, "fro" or "nuc", optional
        The order of the norm. The default is the root of the sum of squares.
    axis : int or pair of ints, optional
        The axis of the vectors, or the two axes of the matrices. The default is all of `x`.
    keepdims : bool, default False
        Whether the reduced axes stay, with size 1.

    Returns
    -------
    ndarray or scalar
        The norm of each vector or matrix.

    Examples
    --------
    >>> tl.ops.norm(np.array([[3.0, 4.0], [5.0, 12.0]]), axis=1)
    array([ 5., 13.])
    """
    array = new_result(as_floats(x))
    count = len(reduced_axes(array, axis))
    if ord is None or count == 1:
        return vector_norm(array, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    graph().require(int(count == 2), "expected vectors or matrices")
    order = ord if type(ord) in (str, int, float) else as_axis(ord)
    if order in ("fro", "f"):
        return vector_norm(array, axis=axis, keepdims=keepdims)
    graph().require(
        int(order in ("nuc", 1, -1, 2, -2, np.inf, -np.inf)), f"ord={order!r} is not a matrix norm"
    )
    axes = graph().axes(as_axes(axis) or (0, 1), array.ndim)
    matrices = moveaxis(array, axes, (-2, -1))
    if order == "nuc":
        found = svdvals(matrices).sum(-1)
    else:
        lines = -1 if abs(order) == np.inf else -2
        candidates = svdvals(matrices) if abs(order) == 2 else abs(matrices).sum(lines)
        found = candidates.max(-1, initial=0) if order > 0 else candidates.min(-1)
    return expand_dims(found, axes) if keepdims else found


@traced(np.linalg.cond)
def cond(x: ArrayLike, p: ArrayLike | None = None) -> Array:
    array = as_array(x)
    graph().require(sym.less(0, array.value.size), "expected a matrix with elements", error=_ERROR)
    if p in (None, 2, -2):
        s = svdvals(array)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        ratio = norm(array, p, (-2, -1)) * norm(inv(array), p, (-2, -1))
    return np.where(np.isnan(ratio) & ~np.isnan(array).any((-2, -1)), np.inf, ratio)[()]


OWN_OPS["norm"] = np.linalg.norm
