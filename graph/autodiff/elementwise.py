"""Derivatives of elementwise functions. At a kink, the slope is the mean of both sides."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable

import numpy as np

from ..numpy_api.dispatch import Array, new_array
from ..numpy_api.networks import erf, sigmoid
from ..tracing.promotion import complex_of
from .rules import TERMS, TRANSPOSES, OpCall, expansion, times

_LN2, _LN10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(math.tau)


def _special(name: str, *operands: Array) -> Array:
    return getattr(sys.modules["scipy.special._ufuncs"], name)(*operands)


def _share(a: Array, b: Array) -> Array:
    """The slope of `maximum(a, b)` in `a`."""
    return np.where(a == b, 0.5, (a > b).astype(a.dtype))


def _share_of_numbers(a: Array, b: Array) -> Array:
    """The slope of `fmax(a, b)` in `a`."""
    return np.where(np.isnan(b), 1, _share(a, b))


def _of_base(y: Array, a: Array, b: Array) -> Array:
    if (exponent := b.value.data) is not None and not exponent.ndim:
        number = exponent.item()
        return number if number in (0, 1) else number * (a if number == 2 else a ** (number - 1))
    return times(b, a ** (b - 1))


def _of_exponent(y: Array, a: Array, b: Array) -> Array:
    return y * np.log(np.where(a == 0, 1, a))


def _over(a: Array, b: Array) -> Array:
    """Returns `a / b`, or 0 where `a` is 0."""
    return times(a, 1 / b)


def _sign(x: Array) -> Array:
    return np.copysign(1, x)


def _bell(x: Array) -> Array:
    return np.exp(-0.5 * x * x) / _ROOT_TAU


def _of_sinc(y: Array, x: Array) -> Array:
    """The slope of `sinc`. Near 0 the quotient loses its digits, so a series takes over."""
    square = (np.pi * x) ** 2
    series = np.pi**2 * x * (-1 / 3 + square * (1 / 30 - square * (1 / 840 - square / 45360)))
    return np.where(abs(x) < 0.03, series, (np.cos(np.pi * x) - y) / x)


def _of_arccosh(y: Array, x: Array) -> Array:
    return 1 / (np.sqrt(x - 1) * np.sqrt(x + 1))


#: By function: its slope in each operand, from the result and the operands. None means no rule.
SLOPES: dict[str, tuple[Callable[..., Array] | None, ...]] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "subtract": (lambda y, a, b: 1, lambda y, a, b: -1),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "multiply_add": (lambda y, a, b, c: b, lambda y, a, b, c: a, lambda y, a, b, c: 1),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    "fmod": (lambda y, a, b: 1, lambda y, a, b: np.rint((y - a) / b)),
    "power": (_of_base, _of_exponent),
    "float_power": (_of_base, _of_exponent),
    "maximum": (lambda y, a, b: _share(a, b), lambda y, a, b: _share(b, a)),
    "minimum": (lambda y, a, b: _share(b, a), lambda y, a, b: _share(a, b)),
    "fmax": (lambda y, a, b: _share_of_numbers(a, b), lambda y, a, b: _share_of_numbers(b, a)),
    "fmin": (lambda y, a, b: _share_of_numbers(-a, -b), lambda y, a, b: _share_of_numbers(-b, -a)),
    "copysign": (lambda y, a, b: np.sign(a) * _sign(b), lambda y, a, b: 0),
    "heaviside": (lambda y, a, b: 0, lambda y, a, b: (a == 0).astype(y.dtype)),
    "nextafter": (lambda y, a, b: 1, lambda y, a, b: 0),
    "ldexp": (lambda y, a, b: np.ldexp(y.dtype.type(1), b),),
    "hypot": (lambda y, a, b: _over(a, y), lambda y, a, b: _over(b, y)),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "logaddexp": (lambda y, a, b, *_: np.exp(a - y), lambda y, a, b, *_: np.exp(b - y)),
    "logaddexp2": (lambda y, a, b: np.exp2(a - y), lambda y, a, b: np.exp2(b - y)),
    "sinc": (lambda y, x, _: _of_sinc(y, x),),
    "positive": (lambda y, x: 1,),
    "negative": (lambda y, x: -1,),
    "absolute": (lambda y, x: np.sign(x),),
    "square": (lambda y, x: 2 * x,),
    "reciprocal": (lambda y, x: -y * y,),
    "sqrt": (lambda y, x: 0.5 / y,),
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: _LN2 * y,),
    "expm1": (lambda y, x: np.exp(x),),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / _LN2 / x,),
    "log10": (lambda y, x: 1 / _LN10 / x,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sin": (lambda y, x: np.cos(x),),
    "cos": (lambda y, x: -np.sin(x),),
    "tan": (lambda y, x: 1 + y * y,),
    "sinh": (lambda y, x: np.cosh(x),),
    "cosh": (lambda y, x: np.sinh(x),),
    "tanh": (lambda y, x: (1 - y) * (1 + y),),
    "arcsin": (lambda y, x: 1 / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda y, x: -1 / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda y, x: 1 / (1 + x * x),),
    "arcsinh": (lambda y, x: 1 / np.sqrt(1 + x * x),),
    "arccosh": (_of_arccosh,),
    "arctanh": (lambda y, x: 1 / ((1 - x) * (1 + x)),),
    "sigmoid": (lambda y, x: y * sigmoid(-x),),
    "gelu": (lambda y, x: 0.5 + 0.5 * erf(x / math.sqrt(2)) + x * _bell(x),),
    # SciPy's special functions
    "erf": (lambda y, x: 2 / _ROOT_PI * np.exp(-x * x),),
    "erfc": (lambda y, x: -2 / _ROOT_PI * np.exp(-x * x),),
    "erfcx": (lambda y, x: 2 * x * y - 2 / _ROOT_PI,),
    "erfinv": (lambda y, x: _ROOT_PI / 2 * np.exp(y * y),),
    "erfcinv": (lambda y, x: -_ROOT_PI / 2 * np.exp(y * y),),
    "ndtr": (lambda y, x: _bell(x),),
    "ndtri": (lambda y, x: 1 / _bell(y),),
    "log_ndtr": (lambda y, x: np.exp(-0.5 * x * x - y) / _ROOT_TAU,),
    "logit": (lambda y, x: 1 / (x * (1 - x)),),
    "log_expit": (lambda y, x: sigmoid(-x),),
    "entr": (lambda y, x: -1 - np.log(x),),
    "xlogy": (lambda y, a, b: np.log(b), lambda y, a, b: _over(a, b)),
    "xlog1py": (lambda y, a, b: np.log1p(b), lambda y, a, b: _over(a, 1 + b)),
    "rel_entr": (lambda y, a, b: np.log(a / b) + 1, lambda y, a, b: -_over(a, b)),
    "gamma": (lambda y, x: y * _special("psi", x),),
    "gammaln": (lambda y, x: _special("psi", x),),
    "loggamma": (lambda y, x: _special("psi", x),),
    "psi": (lambda y, x: _special("_zeta", 2, x),),
    "_zeta": (None, lambda y, s, x: -s * _special("_zeta", s + 1, x)),
    "betaln": (
        lambda y, a, b: _special("psi", a) - _special("psi", a + b),
        lambda y, a, b: _special("psi", b) - _special("psi", a + b),
    ),
    "gammainc": (
        None,
        lambda y, a, x: np.exp(_special("xlogy", a - 1, x) - x - _special("gammaln", a)),
    ),
    "j0": (lambda y, x: -_special("j1", x),),
    "j1": (lambda y, x: (_special("j0", x) - _special("jv", 2, x)) / 2,),
    "jv": (None, lambda y, v, x: (_special("jv", v - 1, x) - _special("jv", v + 1, x)) / 2),
    "i0": (lambda y, x: _special("i1", x),),
    "i1": (lambda y, x: (_special("i0", x) + _special("iv", 2, x)) / 2,),
    "iv": (None, lambda y, v, x: (_special("iv", v - 1, x) + _special("iv", v + 1, x)) / 2),
    # Random draws, whose first operand is the generator. Each shifts and scales a standard one.
    **dict.fromkeys(
        [f"draw {name}" for name in ("normal", "uniform", "laplace", "logistic", "gumbel")],
        (None, lambda y, _, loc, scale: 1, lambda y, _, loc, scale: (y - loc) / scale),
    ),
    "draw lognormal": (
        None,
        lambda y, _, mean, sigma: y,
        lambda y, _, mean, sigma: y * (np.log(y) - mean) / sigma,
    ),
    **dict.fromkeys(["draw exponential", "draw rayleigh"], (None, lambda y, _, scale: y / scale)),
}


def _scaled(slope: Callable[..., Array], is_adjoint: bool, call: OpCall, linear: Array) -> Array:
    factor = slope(call.output, *call.inputs)
    return times(linear, factor.conjugate() if is_adjoint else factor)


for _name, _slopes in SLOPES.items():
    for _position, _slope in enumerate(_slopes):
        if _slope:
            TERMS[_name, _position] = functools.partial(_scaled, _slope, False)
            TRANSPOSES[_name, _position] = functools.partial(_scaled, _slope, True)

TERMS["where", 1] = TRANSPOSES["where", 1] = lambda call, x: np.where(call.inputs[0], x, 0)
TERMS["where", 2] = TRANSPOSES["where", 2] = lambda call, x: np.where(call.inputs[0], 0, x)


@expansion("complex conjugate")
def _conjugate(call: OpCall, z: Array) -> Array:
    return new_array(complex_of(z.real.value, (-z.imag).value))


expansion("complex absolute")(lambda call, z: np.hypot(z.real, z.imag))
expansion("complex sign")(lambda call, z: z / abs(z))
expansion("modf")(lambda call, x: (x - np.trunc(x), np.trunc(x)))
expansion("frexp")(lambda call, x: (np.ldexp(x, -call.outputs[1]), call.outputs[1]))
expansion("divmod")(lambda call, a, b: (a // b, a % b))
