"""SciPy's native functions and sparse matrices, against SciPy itself."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse
import scipy.special

import thunkline as tl
from support import assert_same, defined, floats, run_python
from support.programs import agrees, assert_same_types, behaves
from thunkline.errors import InputError

NAMES = {"la": scipy.linalg, "special": scipy.special, "fft": scipy.fft}


def function_of(parameters, expressions):
    return defined(f"def f({parameters}): return {expressions}", **NAMES)["f"]


def matrix(*shape, dtype=float, seed=0):
    real, imaginary = floats(2, *shape, dtype=float, seed=seed)
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def problem(n, dtype=float):
    """A general matrix, a positive definite one, a vector and some columns."""
    a = matrix(n, n, dtype=dtype) + 4 * np.eye(n, dtype=dtype)
    return a, a @ a.conj().T, matrix(n, dtype=dtype), matrix(n, 2, dtype=dtype, seed=1)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
@pytest.mark.parametrize(
    "calls",
    [
        "la.inv(a), la.solve(a, v), la.solve(p, b, assume_a='pos'), la.solve(a, b, True, assume_a='sym')",
        "la.cholesky(p), la.cholesky(p, lower=True), la.cho_solve(la.cho_factor(p, True), b)",
        "la.lu_factor(a), la.lu_solve(la.lu_factor(a), v), la.lu_solve(la.lu_factor(a), b, trans=2)",
        "la.solve_triangular(a, v), la.solve_triangular(a.T, b, 'T', True, True), la.solve_triangular(a, b, 2)",
        "np.linalg.cond(a), np.linalg.cond(a, 1), np.linalg.cond(p, 'fro')",
        "fft.fft(v), fft.ifft2(a, norm='ortho'), fft.irfft(v, 7), fft.rfftn(a.real), fft.fftshift(b)",
    ],
    ids=range(6),
)
def test_dense_functions_agree(calls, dtype):
    function, tolerance = function_of("a, p, v, b", calls), 1e-11 if dtype is np.float64 else 1e-3
    agrees(
        function,
        problem(3, dtype),
        problem(11, dtype),
        variants=1,
        tolerance=tolerance,
        optimize=False,
    )


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_cosine_transforms_agree(norm):
    calls = f"[f(x, t, axis=0, norm={norm!r}) for f in (fft.dct, fft.idct) for t in (2, 3)]"
    agrees(
        function_of("x", calls), (matrix(6, 2),), (matrix(7, 3),), tolerance=1e-12, optimize=False
    )


def test_special_functions_agree_at_the_extremes():
    x = np.array(
        [[0, -40, -50], [-np.inf] * 3, [np.inf, 1, 1], [np.nan, 0, 0], [800, 800, -np.inf]]
    )
    calls = "special.logsumexp(x, 1), special.logsumexp(x[:1]), special.softmax(x, -1), special.log_softmax(x[::4], 1)"
    function = function_of("x", calls)
    with np.errstate(all="ignore"):
        for ours, theirs in zip(tl.jit(function, strict=True)(x), function(x), strict=True):
            assert type(ours) is type(theirs)
            np.testing.assert_allclose(ours, theirs, 1e-12)


@pytest.mark.parametrize(
    "call",
    ["la.inv(a)", "la.solve(a, a)", "la.cho_factor(a)[0][0, 0]", "la.solve_triangular(a, a)"],
)
def test_a_bad_matrix_raises_as_in_scipy(call):
    bad = np.zeros((2, 2)), np.full((2, 2), np.nan), np.ones((2, 3))
    behaves(function_of("a", f"{call} * 2"), (np.eye(2),), *((a,) for a in bad))


@pytest.mark.parametrize(
    ("call", "corner"),
    [("la.inv(a)", 1 + 3e-16), ("la.solve(a, a)", 1 + 3e-16), ("la.lu_factor(a)", 1)],
)
def test_scipys_warnings_are_given(call, corner):
    with pytest.warns(scipy.linalg.LinAlgWarning):
        tl.jit(function_of("a", call), strict=True)(np.array([[1, 1], [1.0, corner]]))


def sparse(kind, rows, columns, dtype=float, density=0.3):
    made = scipy.sparse.random_array((rows, columns), density=density, dtype=dtype, rng=rows)
    return getattr(scipy.sparse, kind)(made)


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array"])
def test_sparse_products_agree(kind):
    function = function_of(
        "a, x, y", "a @ x, a.dot(x[:, 0]), a.T @ y, y @ (-2 * a), a.diagonal(), a.shape"
    )
    calls = ((sparse(kind, m, n), matrix(n, 3), matrix(m)) for m, n in [(5, 7), (30, 4)])
    agrees(function, *calls, variants=1, tolerance=1e-12)


@pytest.mark.parametrize(
    ("stored", "given"), [(float, complex), (complex, float), (np.float32, float)]
)
def test_a_sparse_product_has_scipys_dtype(stored, given):
    call = sparse("csr_matrix", 5, 4, stored), matrix(4, dtype=given)
    agrees(function_of("a, x", "a * x"), call, tolerance=1e-12)


@pytest.mark.parametrize("kind", ["csr_array", "csc_array", "coo_array"])
def test_a_captured_matrix_is_read_in_each_call_by_all_threads(kind):
    a, x = sparse(kind, 3000, 3000, density=0.02), matrix(3000)
    executable = tl.jit(lambda x: a @ x, threads=2, strict=True)
    for _ in range(2):
        assert_same_types(executable(x), a @ x, 1e-11)
        a.data *= 2


@pytest.mark.parametrize("length", [1, 2, 5, 7, 8])
def test_runs_of_rows_of_one_length(length):
    band = scipy.sparse.diags_array(list(matrix(length)), offsets=range(length), shape=(40, 37))
    agrees(function_of("a, x", "a @ x"), (band.tocsr(), matrix(37)), tolerance=1e-12)


def test_a_damaged_sparse_matrix_is_refused():
    a = sparse("csr_array", 5, 5)
    a.indices[0] = 1 << 30
    with pytest.raises(InputError, match="index of the sparse matrix"):
        tl.jit(lambda x: a @ x, strict=True).profile(np.ones(5))


def test_other_uses_of_a_sparse_matrix_are_pythons():
    a, x = sparse("csr_array", 4, 4), matrix(4)
    function = function_of(
        "a, x", "(a * x).toarray(), (a @ a).sum(), (2 * a).nnz, a[1, 1], (a + a) @ x"
    )
    with pytest.warns(tl.errors.PythonTaskWarning):
        assert_same(tl.jit(function)(a, x), function(a, x))


def test_scipy_is_not_imported_for_a_program_that_does_not_use_it():
    script = """
        import sys, numpy as np, thunkline as tl
        tl.jit(lambda x: np.linalg.inv(x) * 2)(np.eye(2))
        print([name for name in ("linalg", "sparse", "fft") if f"scipy.{name}" in sys.modules])
    """
    run_python(script)  # Numba imports parts of it, while it fills the cache.
    assert run_python(script) == "[]"
