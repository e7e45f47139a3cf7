"""Derivative rules of solvers and factorisations: NumPy's, and SciPy's LAPACK.

A function that reads one triangle of a matrix has no derivative in the other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..builders import build
from ..ir import constant
from ..numpy_api.creation import eye
from ..numpy_api.dispatch import Array, new_array
from ..tracing.control import cond
from ..tracing.recorder import graph
from .rules import OpCall, expansion, linear, or_zeros, tangent, times


def _adjoint(a: Array) -> Array:
    return a.mT.conj()


def _identity(like: Array) -> Array:
    return eye(like.value.shape[-1], dtype=like.dtype)


def _diagonal(a: Array) -> Array:
    return np.diagonal(a, 0, -2, -1)


def _hermitian(a: Array, is_lower: bool) -> Array:
    """Returns the Hermitian matrix that one triangle of `a` stands for."""
    half = np.tril(a, -1) if is_lower else np.triu(a, 1)
    return half + _adjoint(half) + np.tril(np.triu(a.real))


def _over(a: Array, b: Array) -> Array:
    """Returns `a @ inv(b)`."""
    return np.linalg.solve(b.mT, a.mT).mT


def _off_diagonal_inverse(gaps: Array) -> Array:
    return np.where(_identity(gaps) == 1, 0, 1 / gaps)


def _completed(whole: Array, part: Array, moved: Array) -> Array:
    """The tangent of an orthonormal basis, whose columns beyond `part` turn no more than needed."""
    rest = whole[..., part.shape[-1] :]
    return np.concatenate([moved, -part @ (_adjoint(moved) @ rest)], -1)


@linear("solve", operand=1)
def _solved_back(call: OpCall, cotangent: Array) -> Array:
    return np.linalg.solve(_adjoint(call.inputs[0]), cotangent)


@tangent("solve")
def _solve(call: OpCall, da: Array, db: Array) -> Array:
    side = db if da is None else or_zeros(db, call.output) - da @ call.output
    return np.linalg.solve(call.inputs[0], side)


@tangent("det")
def _det(call: OpCall, da: Array) -> Array:
    [a], det = call.inputs, call.output

    def of_singular() -> Array:
        u, s, vh = np.linalg.svd(a)
        others = np.where(_identity(s) == 1, 1, s[..., None, :]).prod(-1)
        return np.linalg.det(u @ vh)[..., None, None] * ((u * others[..., None, :]) @ vh).conj()

    cofactors = cond(
        (det == 0).any(), of_singular, lambda: det[..., None, None] * np.linalg.inv(a).mT
    )
    return times(da, cofactors).sum((-2, -1))


@tangent("slogdet")
def _slogdet(call: OpCall, da: Array) -> tuple[Array, Array]:
    trace = times(da, np.linalg.inv(call.inputs[0]).mT).sum((-2, -1))
    return 1j * trace.imag * call.output if da.dtype.kind == "c" else None, trace.real


def _of_cholesky(factor: Array, change: Array) -> Array:
    inner = _over(np.linalg.solve(factor, change), _adjoint(factor))
    return factor @ (np.tril(inner, -1) + 0.5 * np.tril(np.triu(inner)))


tangent("cholesky_lo")(lambda call, da: _of_cholesky(call.output, _hermitian(da, True)))


@tangent("eigh_lo", "eigh_up")
def _eigh(call: OpCall, da: Array) -> tuple[Array, Array]:
    w, v = call.outputs
    inner = _adjoint(v) @ _hermitian(da, call.op.name.endswith("lo")) @ v
    gaps = w[..., None, :] - w[..., None]
    return _diagonal(inner).real, v @ times(inner, _off_diagonal_inverse(gaps))


expansion("eigvalsh_lo")(lambda call, a: np.linalg.eigh(a, "L")[0])
expansion("eigvalsh_up")(lambda call, a: np.linalg.eigh(a, "U")[0])
expansion("svd")(lambda call, a: np.linalg.svd(a, full_matrices=False)[1])


@tangent("svd_s", "svd_f")
def _svd(call: OpCall, da: Array) -> tuple[Array, Array, Array]:
    whole_u, s, whole_vh = call.outputs
    count, whole_v = s.shape[-1], _adjoint(whole_vh)
    u, v, across = whole_u[..., :count], whole_v[..., :count], s[..., None, :]
    inner = _adjoint(u) @ da @ v
    # `U` and `V` turn alike by its Hermitian part, and against each other by the rest.
    alike = times(inner + _adjoint(inner), 0.5 * _off_diagonal_inverse(across - s[..., None]))
    against = times(inner - _adjoint(inner), 0.5 / (across + s[..., None]))
    du = u @ (alike + against) + times(da @ v - u @ inner, 1 / across)
    dv = v @ (alike - against) + times(_adjoint(da) @ u - v @ _adjoint(inner), 1 / across)
    if call.op.name.endswith("svd_f"):
        du, dv = _completed(whole_u, u, du), _completed(whole_v, v, dv)
    return du, _diagonal(inner).real, _adjoint(dv)


@tangent("qr")
def _qr(call: OpCall, da: Array, *_: Array) -> tuple[Array, Array]:
    whole_q, whole_r = call.outputs
    count = np.minimum(*da.shape[-2:])
    q, r = whole_q[..., :count], whole_r[..., :count, :]
    moved = _over(da[..., :count], r[..., :count])
    inner = _adjoint(q) @ moved
    turn = np.tril(inner, -1) - _adjoint(np.tril(inner, -1))
    if da.dtype.kind == "c":
        turn = turn + 1j * np.tril(np.triu(inner.imag))
    dq = _completed(whole_q, q, moved - q @ (inner - turn))
    return dq, np.triu(_adjoint(whole_q) @ (da - dq @ whole_r))


@tangent("pinv")
def _pinv(call: OpCall, da: Array, _: Array) -> Array:
    a, p = call.inputs[0], call.output
    left, right = p @ _adjoint(p) @ _adjoint(da), _adjoint(da) @ _adjoint(p) @ p
    return left - left @ a @ p + right - p @ a @ right - p @ da @ p


@expansion("lstsq")
def _lstsq(call: OpCall, a: Array, b: Array, rcond: Array) -> list[Array]:
    x = np.linalg.pinv(a, np.where(rcond < 0, np.finfo(float).eps, rcond)) @ b
    misses = b - a @ x
    return [x, (misses * misses.conj()).real.sum(0), call.outputs[2], np.linalg.svdvals(a)]


# LAPACK gets the transpose of each matrix, and a letter for each option.


def _letter(option: Array) -> str:
    return chr(option.value.data)


def _triangle(a: Array, side: Array, strictly: bool = False) -> Array:
    return np.tril(a, -strictly) if _letter(side) == "L" else np.triu(a, int(strictly))


def _solved_adjoint(call: OpCall, option: int, cotangent: Array) -> Array:
    """Solves the adjoint system with the same factors.

    `option` is the position of the LAPACK letter that transposes them.
    """
    letter, side = _letter(call.inputs[option]), call.op.written[0]
    other = new_array(constant(ord("C" if letter == "N" else "N"), np.uint8))
    if letter == "T":
        return call.again({option: other, side: cotangent.conj()}).conj()
    return call.again({option: other, side: cotangent})


def _of_solution(call: OpCall, db: Array, change: Callable[[], Array] | None) -> Array:
    """Returns the tangent of a solve's result. `change` computes that of its matrix."""
    side = or_zeros(db, call.output)
    return call.again({call.op.written[0]: side - call.output @ change().T if change else side})


def _as_applied(a: Array, option: Array) -> Array:
    return {"N": lambda: a, "T": lambda: a.T, "C": lambda: _adjoint(a)}[_letter(option)]()


linear("trtrs", operand=7)(lambda call, x: _solved_adjoint(call, 1, x))
linear("getrs", operand=6)(lambda call, x: _solved_adjoint(call, 0, x))
linear("potrs", operand=5)(lambda call, x: call.again({5: x}))


@tangent("trtrs")
def _trtrs(call: OpCall, *tangents: Array) -> Array:
    (side, option, unit, *_), da = call.inputs, tangents[5]
    is_unit = _letter(unit) == "U"
    change = None if da is None else lambda: _as_applied(_triangle(da.T, side, is_unit), option)
    return _of_solution(call, tangents[7], change)


@tangent("potrs")
def _potrs(call: OpCall, *tangents: Array) -> Array:
    side = call.inputs[0]

    def change() -> Array:
        factor, moved = (_triangle(x.T, side) for x in (call.inputs[3], tangents[3]))
        half = moved @ _adjoint(factor) if _letter(side) == "L" else _adjoint(factor) @ moved
        return half + _adjoint(half)

    return _of_solution(call, tangents[5], None if tangents[3] is None else change)


@tangent("potrf")
def _potrf(call: OpCall, *tangents: Array) -> Array:
    side, da = call.inputs[0], tangents[2].T
    factor, is_lower = _triangle(call.output.T, side), _letter(side) == "L"
    moved = _of_cholesky(factor if is_lower else _adjoint(factor), _hermitian(da, is_lower))
    return ((moved if is_lower else _adjoint(moved)) + da - _triangle(da, side)).T


def _lu(call: OpCall, factors: Array, pivots: Array) -> tuple[Array, Array, Array]:
    """Returns P, L and U, whose product is the matrix. LAPACK applies the pivots."""
    one, name = _identity(factors), call.op.routine[0] + "getrs"
    size = build.cast(graph(), build.scalars(graph(), [one.value.shape[0]]), np.intc)
    operands = size, size, one.value, size, pivots.value, one.value, size, constant(0, np.intc)
    op = replace(call.op, routine=name, written=(6, 8))
    permutation = graph().add_node(op, constant(ord("N"), np.uint8), *operands).outputs[0]
    return new_array(permutation), np.tril(factors.T, -1) + one, np.triu(factors.T)


@tangent("getrs")
def _getrs(call: OpCall, *tangents: Array) -> Array:
    def change() -> Array:
        (p, lower, upper), da = _lu(call, call.inputs[3], call.inputs[5]), tangents[3].T
        return _as_applied(p @ (np.tril(da, -1) @ upper + lower @ np.triu(da)), call.inputs[0])

    return _of_solution(call, tangents[6], None if tangents[3] is None else change)


@tangent("getrf")
def _getrf(call: OpCall, *tangents: Array) -> Array:
    p, lower, upper = _lu(call, *call.outputs[:2])
    inner = _over(np.linalg.solve(lower, p.T @ tangents[2].T), upper)
    return (lower @ np.tril(inner, -1) + np.triu(inner) @ upper).T
