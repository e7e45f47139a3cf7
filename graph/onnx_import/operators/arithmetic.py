"""ONNX's elementwise operators and reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ....base.dtypes import bits_of
from ... import ops
from ...builders import build, low_bits
from ...builders.terms import Term
from ...ir import Value
from .conversion import OperatorCall, converts

_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Sqrt", "Exp", "Tanh", "Erf", "Sigmoid")},
    **{name: name.lower() for name in ("Expm1", "Log1p")},
    **{name: name.lower() for name in ("Floor", "Ceil", "Sign", "Equal", "Less", "Where")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "Abs": "absolute",
    "Round": "rint",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "not_equal",
    "Not": "logical_not",
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
    "BitwiseNot": "invert",
    "LessOrEqual": "less_equal",
}


@converts(*_FUNCTIONS)
def _function(call: OperatorCall) -> Value:
    return call.apply(_FUNCTIONS[call.node.operator], *call.inputs)


@converts("Greater", "GreaterOrEqual")
def _greater(call: OperatorCall) -> Value:
    return call.apply("less" if call.node.operator == "Greater" else "less_equal", call[1], call[0])


@converts("Max", "Min", "Sum", "Mean")
def _variadic(call: OperatorCall) -> Value:
    function = {"Max": "maximum", "Min": "minimum"}.get(call.node.operator, "add")
    result = functools.reduce(functools.partial(call.apply, function), call.inputs)
    return (
        call.apply("divide", result, len(call.inputs)) if call.node.operator == "Mean" else result
    )


@converts("Div")
def _divide(call: OperatorCall) -> Value:
    return call.apply("divide" if call[0].dtype.kind == "f" else "truncate_divide", *call.inputs)


@converts("Mod")
def _modulo(call: OperatorCall) -> Value:
    return call.apply("fmod" if call.attribute("fmod", 0) else "remainder", *call.inputs)


@converts("Pow")
def _power(call: OperatorCall) -> Term:
    """Converts Pow: in the base's dtype if that holds the exponent, and otherwise in 64 bits."""
    base, exponent = call.term(0), call.term(1)
    if _holds(base.dtype, exponent.value):
        return base.apply("power", exponent.cast(base.dtype))
    dtype = np.float64 if "f" in (base.dtype.kind, exponent.dtype.kind) else np.int64
    result = base.cast(dtype).apply("power", exponent.cast(dtype)).cast(base.dtype)
    if base.dtype.kind != "f" or exponent.dtype.kind == "f":
        return result
    # Even float64 makes the largest odd numbers even.
    is_odd = exponent.apply("bitwise_and", 1).cast(bool)
    return is_odd.choose(result.apply("copysign", base), result)


def _holds(dtype: np.dtype, exponent: Value) -> bool:
    if exponent.dtype == dtype:
        return True
    if exponent.data is None or (dtype.kind != "f" and exponent.dtype.kind == "f"):
        return False
    with np.errstate(all="ignore"):  # Python compares an integer with a float exactly.
        return exponent.data.astype(dtype).tolist() == exponent.data.tolist()


@converts("BitShift")
def _shift(call: OperatorCall) -> Value:
    return call.apply(f"{call.choice('direction', 'LEFT', 'RIGHT').lower()}_shift", *call.inputs)


@converts("IsNaN")
def _is_nan(call: OperatorCall) -> Term:
    return low_bits.decoded(call.term(0)).apply("isnan")


@converts("IsInf")
def _is_infinite(call: OperatorCall) -> Value:
    wanted = (bool(call.attribute(f"detect_{sign}", 1)) for sign in ("negative", "positive"))
    x = low_bits.decoded(call.term(0)).value
    detected = call.apply("where", call.apply("less", x, 0), *wanted)
    return call.apply("logical_and", call.apply("isinf", x), detected)


@converts("Cast", "CastLike", as_stored=True)
def _cast(call: OperatorCall) -> Term:
    dtype = call.dtype("to") if call.node.operator == "Cast" else call[1].dtype
    saturate = bool(call.attribute("saturate", 1))
    round_mode = call.choice("round_mode", *low_bits.ROUND_MODES)
    return low_bits.converted(call.term(0), dtype, saturate, round_mode)


@converts("BitCast", as_stored=True)
def _bit_cast(call: OperatorCall) -> Term:
    is_as_wide = bits_of(call[0].dtype) == bits_of(call.dtype("to"))
    call.graph.require(int(is_as_wide), f"{call.dtype('to')} has another width than the input")
    return low_bits.reinterpreted(call.term(0), call.dtype("to"))


@converts("Clip")
def _clip(call: OperatorCall) -> Value:
    x = call[0]
    for position, name, function in (1, "min", "maximum"), (2, "max", "minimum"):
        if (bound := call.optional(position) or call.attribute(name, None)) is not None:
            x = call.apply(function, x, bound)
    return x


def _below_zero(call: OperatorCall, x: Value, otherwise: Value) -> Value:
    return call.apply("where", call.apply("less", x, 0), otherwise, x)


def _leaky(call: OperatorCall, slope: Value | float) -> Value:
    return _below_zero(call, call[0], call.apply("multiply", call[0], slope))


def _elu(call: OperatorCall, x: Value, alpha: float) -> Value:
    return _below_zero(call, x, call.apply("multiply", call.apply("expm1", x), alpha))


def _hard_sigmoid(call: OperatorCall, alpha: float, beta: float) -> Value:
    line = call.apply("add", call.apply("multiply", call[0], alpha), beta)
    return call.apply("minimum", call.apply("maximum", line, 0), 1)


def _softplus(call: OperatorCall) -> Value:
    decay = call.apply("exp", call.apply("negative", call.apply("absolute", call[0])))
    return call.apply("add", call.apply("maximum", call[0], 0), call.apply("log1p", decay))


def _selu(call: OperatorCall) -> Value:
    curve = _elu(call, call[0], call.attribute("alpha", 1.6732631921768188))
    return call.apply("multiply", curve, call.attribute("gamma", 1.0507010221481323))


def _gelu(call: OperatorCall) -> Value:
    exact = call.choice("approximate", "none", "tanh") == "none"
    return call.apply("gelu", call[0]) if exact else build.gelu_tanh(call.graph, call[0])


_ACTIVATIONS: dict[str, Callable[[OperatorCall], Value]] = {
    "Relu": lambda c: c.apply("maximum", c[0], 0),
    "Reciprocal": lambda c: c.apply("divide", 1, c[0]),
    "LeakyRelu": lambda c: _leaky(c, c.attribute("alpha", 0.01)),
    "PRelu": lambda c: _leaky(c, c[1]),
    "Elu": lambda c: _elu(c, c[0], c.attribute("alpha", 1.0)),
    "ThresholdedRelu": lambda c: (c.term(0) > c.attribute("alpha", 1.0)).choose(c[0], 0).value,
    "Selu": _selu,
    "Gelu": _gelu,
    "HardSigmoid": lambda c: _hard_sigmoid(c, c.attribute("alpha", 0.2), c.attribute("beta", 0.5)),
    "HardSwish": lambda c: c.apply("multiply", c[0], _hard_sigmoid(c, 1 / 6, 0.5)),
    "Softplus": _softplus,
    "Softsign": lambda c: c.apply("divide", c[0], c.apply("add", c.apply("absolute", c[0]), 1)),
    "Mish": lambda c: c.apply("multiply", c[0], c.apply("tanh", _softplus(c))),
}


@converts(*_ACTIVATIONS)
def _activation(call: OperatorCall) -> Value:
    return _ACTIVATIONS[call.node.operator](call)


#: For each operator: the function to apply first, the reduction, and the function to apply last.
_REDUCTIONS = {
    "ReduceSum": (None, "add", None),
    "ReduceProd": (None, "multiply", None),
    "ReduceMean": (None, "mean", None),
    "ReduceMax": (None, "maximum", None),
    "ReduceMin": (None, "minimum", None),
    "ReduceL1": ("absolute", "add", None),
    "ReduceL2": ("square", "add", "sqrt"),
    "ReduceSumSquare": ("square", "add", None),
    "ReduceLogSum": (None, "add", "log"),
}


def _reduced_axes(call: OperatorCall) -> list[int] | None:
    return call.axes(1) or ([] if call.attribute("noop_with_empty_axes", 0) else None)


@converts(*_REDUCTIONS)
def _reduce(call: OperatorCall) -> Value:
    before, function, after = _REDUCTIONS[call.node.operator]
    x = call[0]
    if x.dtype.kind != "f" and (after or function == "mean"):
        x = build.cast(call.graph, x, np.float64)
    if before:
        x = call.apply("multiply", x, x) if before == "square" else call.apply(before, x)
    x = build.reduce(call.graph, function, x, _reduced_axes(call), call.attribute("keepdims", 1))
    return build.cast(call.graph, call.apply(after, x) if after else x, call[0].dtype)


@converts("ReduceLogSumExp")
def _log_sum_exp(call: OperatorCall) -> Term:
    x, axes = call.term(0), _reduced_axes(call)
    x = x if x.dtype.kind == "f" else x.cast(np.float64)
    peak = x.reduce("maximum", axes)
    shift = peak.apply("isinf").choose(0, peak)
    total = (x - shift).apply("exp").reduce("add", axes, call.attribute("keepdims", 1))
    return (total.apply("log") + shift.reshape(*total.shape)).cast(call[0].dtype)


@converts("ArgMax", "ArgMin")
def _find_extreme(call: OperatorCall) -> Value:
    function = "maximum" if call.node.operator == "ArgMax" else "minimum"
    keep, last = call.attribute("keepdims", 1), call.attribute("select_last_index", 0)
    return build.find_extreme(call.graph, function, call[0], call.axis(0), keep, last)


@converts("CumSum", "CumProd")
def _accumulate(call: OperatorCall) -> Term:
    function = "add" if call.node.operator == "CumSum" else "multiply"
    axis = call.graph.axis(call.graph.shapes.guard(call.size(1, "the axis")), call[0].rank)
    exclusive, reverse = (bool(call.attribute(name, 0)) for name in ("exclusive", "reverse"))
    return call.term(0).then(ops.Accumulate(function, axis, exclusive, reverse))
