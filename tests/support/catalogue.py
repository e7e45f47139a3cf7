"""One catalogue of NumPy calls, as expressions over the arrays that `operands` makes.

| Name | Holds |
|---|---|
| `v`, `w` | Vectors of one length. `r` is one that rises. |
| `m`, `k`, `t` | Two matrices of one shape, whose rows are as long as `v`, and an array of three axes |
| `q`, `f` | Square matrices, in C and in Fortran order |
| `s`, `p` | A stack of well-conditioned square matrices, and a positive definite matrix |
| `g` | Like `m`, with some NaN if the dtype has it |
| `i`, `j`, `b`, `n` | A few indices into `v`, all of them shuffled, a mask for it, and its length as a Python integer |
"""

import functools
import re

import numpy as np

from . import defined

REAL = "float64", "float32", "int64", "uint8", "bool"
DTYPES = (*REAL, "complex128")
LAYOUTS = "dense", "strided", "larger", "empty"

#: For every dtype.
GENERAL = """
np.array([v[0], -w[1] * 2]); np.array([[n, 1.5], [v[0], 2]]); np.array(m, ndmin=3)
np.asarray(m); np.asarray(v, np.complex64); np.ascontiguousarray(m.T); np.asfortranarray(m)
np.from_dlpack(v); np.copy(m); np.astype(m, np.complex128); m.astype(bool); m.copy(order="F")
np.zeros(m.shape, m.dtype); np.ones((n, 2), order="F"); np.full((2, n), v[0]); np.empty(n).shape
np.zeros_like(m); np.ones_like(m, np.int8); np.full_like(m, 3, shape=(n,)); np.empty_like(v).shape
np.eye(n, n + 1, -1, v.dtype); np.identity(n); np.tri(n, k=1); np.tril(t, 1); np.triu(m, -1); np.triu(v)
np.diag(v, -2); np.diag(m, 1); np.diagonal(t, -1, 2, 0); np.linalg.diagonal(t, offset=1); m.diagonal()
np.meshgrid(v, w[:2]); np.meshgrid(v, w, i, indexing="ij", sparse=True); np.indices((n, 2))
np.reshape(t, (-1, 2), order="F"); m.reshape(n, 3); m.T.ravel("K"); m.flatten("F"); np.ravel(m, "A")
np.permute_dims(t, (1, 2, 0)); np.matrix_transpose(t); np.linalg.matrix_transpose(m); t.swapaxes(0, 2)
np.moveaxis(t, (0, 1), (-1, 0)); np.expand_dims(m, (0, -1)); np.squeeze(m[None], 0)
np.atleast_1d(v.sum()); np.atleast_2d(v, m); np.atleast_3d(v); np.broadcast_to(v, (2, n))
np.broadcast_arrays(v, m); np.flip(t, (0, 2)); np.flipud(m); np.fliplr(m); np.rot90(m, 3)
np.split(t, 2); np.array_split(v, 3); np.hsplit(m, [1, 3]); np.vsplit(m, 3); np.dsplit(t, [2]); np.unstack(m)
np.lib.stride_tricks.sliding_window_view(m, (2, 2)); np.lib.stride_tricks.sliding_window_view(t, 2, 1)
np.concat([m, k], axis=1); np.concatenate([m, v], None); np.concatenate(m); np.stack([v, w], -1)
np.vstack([m, v]); np.hstack([v, 1]); np.dstack([m, k]); np.column_stack([v, m.T]); np.append(v, m)
np.block([[m, k], [v, w]]); np.r_[v, 1, w]; np.c_[v, w]; np.tile(v, (2, 2)); np.resize(v, (3, 4))
np.insert(v, 2, w[0]); np.insert(m, -1, v, 0); np.insert(m, n, v[1], 1); np.delete(v, 1); np.delete(t, -2, 1)
np.repeat(m, 2, 0); np.repeat(v[:4], i % 3); np.roll(t, (1, -2), (0, 2)); np.roll(m, n + 1)
np.pad(m, ((1, 0), (2, 3))); np.pad(v, 2, "edge"); np.take(m, i, 1); np.take(v, i * 5, mode="wrap")
v.take(i + 3, mode="clip"); np.take_along_axis(m, i[None], 1); m[np.ix_([0, 2], i)]; m.flat[i]
np.where(b, m, 2); np.where(m); np.select([b, ~b], [v, w]); np.compress(b, m, 1); np.extract(b, v)
np.nonzero(m); np.flatnonzero(m); np.argwhere(m); np.count_nonzero(t, (0, 2)); np.count_nonzero(v)
np.real(m); np.imag(m); m.real + 1; np.conj(m); np.angle(m); np.round(m * 10, -1); abs(m)
m + k; m * v; m / (k + 7); m == k; m**2; np.exp(m); np.sqrt(m); np.isfinite(m); np.square(m); np.tanh(v)
np.add(m, v, where=b, out=m * 1); np.multiply(v, 2, dtype=complex); np.add.outer(v, w); np.logical_not(m)
np.sum(t, (0, 2)); m.sum(where=b, initial=1); np.prod(m, 0, keepdims=True); np.mean(t, -1); m.mean(where=b)
np.var(m, 1, ddof=1); np.std(m, correction=1); np.all(m, 0); np.any(t); np.trace(t, 1); np.linalg.trace(s)
np.cumsum(m); np.cumsum(t, 1); v.cumprod(); np.cumulative_sum(m, axis=1, include_initial=True)
np.cumulative_prod(v, include_initial=True); np.add.reduce(t, 1); np.multiply.accumulate(m, 1)
np.diff(m, 2); np.diff(m, axis=0, prepend=k[:1]); np.average(m, 1, np.arange(n) + 1); np.average(m, returned=True)
np.nansum(g, 0); np.nanprod(g); np.nancumsum(g, 1); np.nancumprod(g); np.nanmean(g, 1); np.nanvar(g); np.nanstd(g, 0)
m @ v; np.matmul(t, m.T); np.linalg.matmul(m, k.T); np.dot(m, t.mT); np.dot(v, 2.0); np.inner(m, k); np.vdot(m, k)
np.vecdot(m, v); np.linalg.vecdot(m, k, axis=0); np.matvec(m, v); np.vecmat(v, m.T); np.outer(v, m)
np.linalg.outer(v, w); np.kron(m, v); np.tensordot(t, m); np.linalg.tensordot(m, t, axes=([1], [2]))
np.einsum("ij,kj->ik", m, k); np.einsum("...ii->...i", s); np.einsum("i,i,i", v, w, v); np.einsum(m, [0, 1], [1])
np.isclose(m, k, atol=1); np.allclose(m, m * 1); np.array_equal(m, k); np.array_equal(v, v[1:])
np.convolve(v, w[:3]); np.convolve(v[:2], w, "same"); np.convolve(v, w[:2], "valid")
np.correlate(v, w[:4], "same"); np.correlate(v[:2], w, "same"); np.correlate(v[:3], w, "full"); np.cov(m, v)
np.linalg.norm(m); np.linalg.norm(m, 1, 0); np.linalg.vector_norm(t, axis=(0, 1), ord=3); np.linalg.norm(v, np.inf)
np.linalg.matrix_norm(t, ord=1); np.linalg.norm(m, -np.inf, keepdims=True); np.linalg.matrix_power(s, 3)
np.fft.fft(m); np.fft.ifft(m, 7, 0, "ortho"); np.fft.fftn(t); np.fft.ifftn(t, (3, 2), (2, 0)); np.fft.fft2(m)
np.fft.ifft2(m, norm="forward"); np.fft.irfft(m); np.fft.irfft(v, 7); np.fft.irfftn(t); np.fft.irfft2(m); np.fft.hfft(v)
v[j]; q[j]; q[:, j]; v[b]; 2 * f + 1; f * q; q.sum(0); q.sum(1); f.sum(0); q @ v; v @ q; m.T + m[:, 0]
np.fft.fftshift(m); np.fft.ifftshift(t, 2); np.shape(m); np.size(m, 1); np.ndim(t); m.nbytes
np.ones(1, np.result_type(m, 1.0)); np.ones(1, np.common_type(m * 1.0)); np.isrealobj(m); np.iterable(m)
np.asanyarray(m); np.around(m * 1.0, 1); np.finfo(np.result_type(m, 1.0)).bits; np.iinfo(i.dtype).bits; np.transpose(m); np.iscomplexobj(m); np.isscalar(v[0]); np.can_cast(m.dtype, float); m.view(np.uint8)
"""
#: For the dtypes that are not complex.
ORDERED = """
np.amin(m); np.max(t, 1); m.min(initial=1); np.amax(m, 1, where=b, initial=0); np.argmax(m, 0); t.argmin(keepdims=True)
np.clip(m, 1, 3); np.clip(m, None, 2**70); np.clip(v, -n, k); np.maximum.accumulate(v); np.minimum.reduce(m)
np.sort(m, 0); np.sort(g, None); np.argsort(m, stable=True); np.searchsorted(r, m); np.searchsorted(r, r, "right")
np.digitize(m, r); np.digitize(v, r[::-1], True); np.isin(m, v); np.unique(m, True, True, True); np.unique(m, axis=1)
np.unique_all(g); np.unique_counts(g); np.unique_inverse(m)[0]; np.sort(np.unique_values(m)); np.unique(g)
np.sort(v); v[np.argsort(v)]; np.sort(q); np.argmax(v); q.argmin(0); q.argmax(1); q.max(0); np.bincount(j // 9)
np.nanmax(g, 0); np.nanmin(g); np.nanargmax(g, 1); np.nanargmin(g); np.nan_to_num(g, nan=2); np.isposinf(m); np.isneginf(v)
np.interp(m, r, v); np.interp(v, r, w, -1, 9); np.corrcoef(m); np.fft.rfft(m); np.fft.rfft(v, 8); np.fft.rfftn(t)
np.fft.rfft2(m); np.fft.ihfft(v); np.heaviside(m, 0.5); np.logaddexp.reduce(m, 1); np.hypot.accumulate(v)
np.fmax.reduce(g, 0); np.modf(m); np.frexp(v); np.nextafter(v, w); np.float_power(v, 2); np.sinc(m)
"""
#: For the dtypes that are not complex or boolean.
NUMERIC = """
np.median(m, 1); np.median(t, (0, 2), keepdims=True); np.median(g); np.nanmedian(g, 0); np.percentile(m, 30)
np.percentile(t, [10, 50, 100], 1); np.quantile(m, 0.4, method="nearest"); np.quantile(v, [[0.3]], method="higher")
np.nanpercentile(g, 75, 1); np.nanquantile(g, [0.2], method="midpoint"); np.ptp(m, 0)
np.histogram(m, 4); np.histogram(m, r, weights=k); np.histogram(v, 3, (0, 5), True); np.histogram_bin_edges(v, n)
np.gradient(m); np.gradient(m, r, axis=1, edge_order=2); np.gradient(v, 0.5, edge_order=2); np.trapezoid(m, r); np.trapezoid(t, dx=2, axis=0)
np.cross(m.T, k.T); np.linalg.cross(m, k, axis=0); np.polyval(v[:3], m); np.subtract.reduce(m, 1); divmod(m, k + 9)
np.linspace(v[0], 7, n); np.linspace(v, w, 4, False, True, axis=1); np.logspace(0, v[0], 3); np.linspace(0, 9, n, dtype=int)
"""
#: For floats and complex numbers.
SOLVING = """
np.linalg.solve(s, v); np.linalg.solve(p, m.T); np.linalg.inv(s); np.linalg.det(s); np.linalg.slogdet(s)
np.linalg.cholesky(p); np.linalg.cholesky(p, upper=True); np.linalg.eigh(p); np.linalg.eigvalsh(s, "U")
np.linalg.svd(m); np.linalg.svd(t, False); np.linalg.svdvals(m); np.linalg.qr(m); np.linalg.qr(m.T, "complete")
np.linalg.qr(t, "r"); np.linalg.qr(m, "complete"); np.linalg.pinv(t); np.linalg.matrix_rank(t); np.linalg.lstsq(m.T, v)
np.linalg.lstsq(m, k); np.linalg.matrix_power(s, -2); np.linalg.norm(m, 2); np.linalg.matrix_norm(s, ord="nuc")
np.linalg.cond(s); np.linalg.cond(p, 1); np.linalg.multi_dot([m, p, k.T]); np.log(p); m ** 0.5; (m + 1j) * (2 - 1j); np.power(v, 1.5 + 1j)
"""
#: For which the dtype does not count.
COUNTING = """
np.arange(n); np.arange(2, n, 0.5); np.arange(n, -3, -2, np.int32); np.mgrid[0:n, 1:3]; np.ogrid[:n, 0:1:3j]
np.bincount(i); np.bincount(i, v[:4], n + 9); np.unravel_index(i, (n, 2)); np.fft.fftfreq(n, 0.1); np.fft.rfftfreq(n)
np.gcd(i, n); np.bitwise_or.reduce(i); np.bitwise_count(i); np.ndarray((n, 2)).shape; np.ldexp(v[:4], i)
"""


def _expressions(text):
    return [part.strip() for part in re.split(r"[;\n]", text) if part.strip()]


#: The dtypes of each expression.
CASES = {
    expression: dtypes
    for text, dtypes in (
        (GENERAL, DTYPES),
        (ORDERED, REAL),
        (NUMERIC, REAL[:-1]),
        (SOLVING, ("float64", "float32", "complex128")),
        (COUNTING, ("float64",)),
    )
    for expression in _expressions(text)
}


def arguments(names, dtype, n):
    """Each is the same whichever others are made."""
    kind = np.dtype(dtype).kind

    def array(name, *shape):
        generator = np.random.default_rng(ord(name))
        values = generator.standard_normal(shape) * 2
        values = values + 1j * generator.standard_normal(shape) if kind == "c" else values
        return (values > 0 if kind == "b" else abs(values) if kind == "u" else values).astype(dtype)

    def stack():
        return array("s", 2, n, n) + (max(9, 5 * n**0.5) * np.eye(n)).astype(dtype)

    def with_gaps():
        values = array("g", 3, n)
        if kind in "fc":
            values[0, ::2] = values[2, 1:2] = np.nan
        return values

    makers = {
        **{name: functools.partial(array, name, n) for name in "vw"},
        **{name: functools.partial(array, name, 3, n) for name in "mk"},
        "t": lambda: array("t", 2, 3, n),
        "q": lambda: array("q", n, n),
        "f": lambda: array("f", n, n).T,
        "r": lambda: np.cumsum(np.random.default_rng(0).uniform(1, 2, n)).astype(dtype),
        "s": stack,
        "p": lambda: (first := stack()[0]) @ first.T.conj(),
        "g": with_gaps,
        "i": lambda: np.array([3, 0, 1, 3]),
        "j": lambda: np.random.default_rng(0).permutation(n),
        "b": lambda: np.arange(n) % 3 != 1,
        "n": lambda: n,
    }
    return [makers[name]() for name in names]


def operands(names, dtype, layout):
    made = arguments(names, dtype, {"empty": 0, "larger": 11}.get(layout, 5))
    if layout == "strided":
        return [np.repeat(x.T, 2, 0)[::2].T if np.ndim(x) else x for x in made]
    return made


def function_of(expression):
    """Also gives the names of its parameters."""
    names = sorted(set(re.findall(r"(?<![\w.\"])[vwrmktqfspgijbn](?![\w\"=])", expression)))
    return defined(f"def case({', '.join(names)}): return {expression}")["case"], names
