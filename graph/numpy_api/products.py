"""Traced products of vectors, matrices and tensors."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .. import symbolic as sym
from ..builders import build
from ..builders import einsum as summation
from ..builders.terms import Term
from ..ir import Value, constant
from ..tracing.operands import as_axes, as_axis, as_tensor
from ..tracing.promotion import cast, complex_of, from_parts, parts_of
from ..tracing.recorder import graph, require_native
from ..tracing.storage import Order
from .arguments import ArrayLike, AxesLike, DTypeLike, IntLike
from .dispatch import Array, as_array, new_result, traced
from .ufuncs import apply, promoted
from .views import at_least, diagonal_of, expand_dims, flattened, moveaxis, transpose


def _product(a: Value, b: Value) -> Value:
    if a.dtype.kind != "c":
        return build.matmul(graph(), a, b)
    graph().require(int(a.rank > 0 and b.rank > 0), "expected operands with at least one axis")
    graph().require(sym.equal(a.shape[-1], b.shape[-2:][0]), "inner sizes differ")
    signs = constant([1, -1], np.finfo(a.dtype).dtype)

    def swapped(parts: Value) -> Value:
        return new_result(parts)[..., ::-1].value

    def widened(parts: Value) -> Value:
        """Lays the real and imaginary parts side by side, as real rows that are twice as long."""
        return build.reshape(graph(), parts, (*parts.shape[:-2], 2 * parts.shape[-2]))

    if b.rank == 1:
        rows = apply("multiply", parts_of(b), signs), swapped(parts_of(b))
        both = graph().add(ops.Concat(0), *(new_result(widened(row))[None].value for row in rows))
        columns = build.transpose(graph(), both, (1, 0))
        return from_parts(_product(widened(parts_of(a)), columns))
    halves = (
        _product(x.value, widened(parts_of(b))) for x in (new_result(a).real, new_result(a).imag)
    )
    by_real, by_imaginary = (
        build.reshape(graph(), x, (*x.shape[:-1], b.shape[-1], 2)) for x in halves
    )
    return from_parts(apply("subtract", by_real, apply("multiply", swapped(by_imaginary), signs)))


@traced(np.matmul, np.linalg.matmul)
def matmul(x1: ArrayLike, x2: ArrayLike, *, dtype: DTypeLike = None) -> Array:
    a, b = (
        promoted(x1, x2) if dtype is None else (cast(as_tensor(x).value, dtype) for x in (x1, x2))
    )
    return new_result(_product(a, b))


@traced(np.tensordot, np.linalg.tensordot, order=Order.C)
def tensordot(a: ArrayLike, b: ArrayLike, axes: AxesLike = 2) -> Array:
    x, y = as_array(a), as_array(b)
    if isinstance(axes, Sequence):
        left, right = (
            graph().axes(as_axes(s) or (), z.ndim) for s, z in zip(axes, (x, y), strict=True)
        )
    else:
        count = as_axis(axes)
        left, right = graph().axes(range(-count, 0), x.ndim), graph().axes(range(count), y.ndim)
    graph().require(int(len(left) == len(right)), "expected as many axes of each operand")
    for i, j in zip(left, right, strict=True):
        graph().require(sym.equal(x.value.shape[i], y.value.shape[j]), "inner sizes differ")
    rows, columns = ([a for a in range(z.ndim) if a not in s] for z, s in ((x, left), (y, right)))
    down, across = [x.value.shape[a] for a in rows], [y.value.shape[a] for a in columns]
    depth, other = (sym.product(z.value.shape[a] for a in s) for z, s in ((x, left), (y, right)))
    first = transpose(x, [*rows, *left]).reshape(sym.product(down), depth)
    second = transpose(y, [*right, *columns]).reshape(other, sym.product(across))
    return matmul(first, second).reshape((*down, *across))


@traced(np.dot)
def dot(a: ArrayLike, b: ArrayLike) -> Array:
    x, y = as_array(a), as_array(b)
    if not x.ndim or not y.ndim:
        return x * y
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@traced(np.inner)
def inner(a: ArrayLike, b: ArrayLike, /) -> Array:
    x, y = as_array(a), as_array(b)
    return tensordot(x, y, (-1, -1))[()] if x.ndim and y.ndim else x * y


@traced(np.vdot)
def vdot(a: ArrayLike, b: ArrayLike, /) -> Array:
    return matmul(flattened(a).conj(), flattened(b))


@traced(np.vecdot, np.linalg.vecdot)
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: IntLike = -1) -> Array:
    a, b = moveaxis(x1, axis, -1).conj(), moveaxis(x2, axis, -1)
    return matmul(a[..., None, :], b[..., None])[..., 0, 0][()]


@traced(np.matvec)
def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return matmul(x1, expand_dims(x2, -1))[..., 0]


@traced(np.vecmat)
def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return matmul(expand_dims(x1, -2).conj(), x2)[..., 0, :]


@traced(np.outer, np.linalg.outer, order=Order.C)
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    return flattened(a)[:, None] * flattened(b)


@traced(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    rank = max(as_array(a).ndim, as_array(b).ndim)
    x, y = at_least(a, rank), at_least(b, rank)
    blocks = expand_dims(x, range(1, 2 * rank, 2)) * expand_dims(y, range(0, 2 * rank, 2))
    return blocks.reshape([m * n for m, n in zip(x.value.shape, y.value.shape, strict=True)])[()]


@traced(np.cross)
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: IntLike = -1,
    axisb: IntLike = -1,
    axisc: IntLike = -1,
    axis: IntLike | None = None,
) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    are_triples = sym.every(sym.equal(x.value.shape[-1], 3), sym.equal(y.value.shape[-1], 3))
    if sym.is_data_dependent(are_triples):
        graph().require(are_triples, "expected vectors of 3 elements")
    else:
        require_native(graph().shapes.guard(are_triples), "for vectors of other than 3 elements")
    parts = [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return moveaxis(np.stack(parts, -1), -1, axisc)


@traced(np.linalg.cross)
def last_cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: IntLike = -1) -> Array:
    return cross(x1, x2, axis=axis)


@traced(np.einsum, order=Order.UNKNOWN)
def einsum(*operands: Any, optimize: bool = False, dtype: DTypeLike = None) -> Array:
    equation, arrays = _as_equation(operands)
    dtype = np.result_type(*(x.dtype for x in arrays)) if dtype is None else np.dtype(dtype)
    if (
        len(arrays) == 1
        and dtype == arrays[0].dtype
        and (view := _as_view(equation, arrays[0])) is not None
    ):
        return view
    wide = np.dtype(np.int64) if dtype.kind == "b" else dtype
    return new_result(cast(_summed(equation, [cast(x.value, wide) for x in arrays], 0), dtype))


def _as_equation(operands: Sequence[Any]) -> tuple[str, list[Array]]:
    if isinstance(operands[0], str):
        return operands[0], list(map(as_array, operands[1:]))
    letters = string.ascii_uppercase + string.ascii_lowercase
    lists = [*operands[1::2], *operands[len(operands) // 2 * 2 :]]
    terms = ["".join("..." if label is ... else letters[label] for label in ls) for ls in lists]
    arrays = list(map(as_array, operands[:-1:2]))
    return "->".join([",".join(terms[: len(arrays)]), *terms[len(arrays) :]]), arrays


def _as_view(equation: str, x: Array) -> Array:
    """Returns the view that `np.einsum` gives if nothing is summed, and otherwise None.

    A diagonal can be written through it.
    """
    [labels], output = summation.parse(graph(), equation, [x.ndim])
    if set(labels) != set(output):
        return None
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        pair = first, labels.index(repeated, first + 1)
        sizes = (x.value.shape[axis] for axis in pair)
        graph().require(sym.equal(*sizes), f"the axes labelled {repeated} differ in size")
        x = diagonal_of(moveaxis(x, pair, (-2, -1)))
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), repeated]
    return transpose(x, list(map(labels.index, output)))


def _summed(equation: str, values: list[Value], position: int) -> Value:
    """Computes an einsum, splitting the complex operands from `position` on into real parts.

    That works because the sum is linear in each operand.
    """
    if position == len(values):
        return summation.einsum(graph(), equation, [Term(graph(), x) for x in values]).value
    if values[position].dtype.kind != "c":
        return _summed(equation, values, position + 1)
    z = new_result(values[position])
    real, imaginary = (
        new_result(_summed(equation, [*values[:position], part.value, *values[position + 1 :]], 0))
        for part in (z.real, z.imag)
    )
    if real.dtype.kind != "c":
        return complex_of(real.value, imaginary.value)
    return complex_of((real.real - imaginary.imag).value, (real.imag + imaginary.real).value)
