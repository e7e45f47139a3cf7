"""Fourier transforms and determinants, by the loops through which NumPy calls its libraries."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.fft import _pocketfft_umath as pocketfft  # type: ignore[attr-defined]
from numpy.linalg import _umath_linalg as lapack

from .. import symbolic as sym
from ..ir import Graph, Value
from ..ops.ufuncs import InnerLoop, UfuncCall
from ..shapes import TensorType
from ..symbolic import Int


def fourier(graph: Graph, name: str, x: Value, points: Int, scale: Value) -> Value:
    """Adds the "fft", "ifft", "rfft" or "irfft" of the last axis, times a real scalar.

    The signal is cut or padded to `points`. Only "rfft" takes real numbers, and only "irfft" gives
    them.
    """
    *batch, size = x.shape
    graph.require(sym.less(0, points), "expected at least one point, got {}", points)
    if name == "irfft":
        graph.require(sym.less(0, size), "expected at least one frequency")
    points = sym.maximum(points, 1)
    dtype = scale.dtype if name == "irfft" else np.result_type(scale.dtype, 1j)
    if name == "rfft":
        ufuncs, count, choice = ["rfft_n_even", "rfft_n_odd"], points // 2 + 1, points % 2
    else:
        ufuncs, count, choice = [name], points, 0
    loops = (_loop(graph, getattr(pocketfft, u), x.dtype, scale.dtype, dtype) for u in ufuncs)
    result = TensorType(dtype, (*batch, count))
    op = UfuncCall(tuple(loops), (result,), (1, 0, 1), (size, count), choice)
    return graph.add(replace(op, transform=(name, points)), x, scale)


def determinant(graph: Graph, x: Value) -> Value:
    """Adds the determinants of square matrices of float64 or complex128."""
    loop, result = _loop(graph, lapack.det, x.dtype, x.dtype), TensorType(x.dtype, x.shape[:-2])
    small = "det" if x.dtype.kind == "f" else ""
    return graph.add(UfuncCall((loop,), (result,), (2, 0), x.shape[-1:], small=small), x)


def _loop(graph: Graph, ufunc: np.ufunc, *dtypes: np.dtype) -> InnerLoop:
    loop = InnerLoop.find(ufunc, dtypes)
    graph.require(int(loop is not None), f"expected floats, got {dtypes[0]}")
    assert loop is not None
    return loop
