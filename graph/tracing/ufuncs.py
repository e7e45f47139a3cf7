"""Elementwise functions and operators on traced arrays, with NumPy 2's promotion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import symbolic as sym
from ..builders import build
from ..contents import host_contents
from ..ir import Value, constant
from ..ops import FUNCTIONS
from ..shapes import integer_range
from .recorder import graph, refusal
from .tensor import TRACED, Storage, Tensor, as_tensor, call_traced, traced

_NUMBER_TYPES = {"b": bool, "i": int, "u": int, "f": float}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
#: What NumPy's arithmetic means on booleans.
_ON_BOOLEANS = {
    "add": "logical_or",
    "multiply": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_and": "logical_and",
    "bitwise_xor": "not_equal",
    "invert": "logical_not",
}


def apply(function: str, *operands: Value | float) -> Value:
    return build.apply(graph(), function, *operands)


def converted(tensor: Tensor, dtype: Any) -> Value:
    """The value of `tensor` as `dtype`. A Python integer must fit, as in NumPy."""
    value, dtype = tensor.value, np.dtype(dtype)
    if (
        tensor.is_number
        and value.dtype.kind in "iu"
        and dtype.kind in "iu"
        and value.dtype != dtype
    ):
        contents = host_contents(graph(), value)
        if contents is not None:
            (low, high), number = integer_range(dtype), contents.item()
            fits = sym.every(sym.at_most(low, number), sym.at_most(number, high))
            graph().require(fits, f"the Python integer {{}} is out of bounds for {dtype}", number)
    if value.data is not None and value.rank == 0:
        with np.errstate(all="ignore"):
            return constant(value.data.astype(dtype))
    return build.cast(graph(), value, dtype)


def result_dtype(tensors: Sequence[Tensor]) -> np.dtype:
    return np.result_type(
        *(_NUMBER_TYPES[t.dtype.kind]() if t.is_number else t.dtype for t in tensors)
    )


def promoted(*items: Any) -> list[Value]:
    tensors = list(map(as_tensor, items))
    dtype = result_dtype(tensors)
    return [converted(tensor, dtype) for tensor in tensors]


def as_floats(item: Any) -> Value:
    tensor = as_tensor(item)
    return converted(tensor, tensor.dtype if tensor.dtype.kind in "fc" else np.float64)


def _resolved(ufunc: np.ufunc, tensors: list[Tensor], dtype: Any) -> list[Value]:
    """The operands, cast to the loop that NumPy would choose."""
    weak = not all(tensor.is_number for tensor in tensors)
    kinds = [
        _NUMBER_TYPES[t.dtype.kind] if weak and t.is_number and t.dtype.kind != "b" else t.dtype
        for t in tensors
    ]
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    try:
        dtypes = ufunc.resolve_dtypes((*kinds, None), signature=signature)[:-1]
    except TypeError:
        given = " and ".join(str(tensor.dtype) for tensor in tensors)
        raise refusal(f"NumPy does not define {ufunc.__name__} on {given}") from None
    if ufunc.__name__ in _COMPARISONS and all(d.kind in "iu" for d in dtypes):
        # Integers compare by value, even where one does not fit the other's dtype.
        dtypes = tuple(t.dtype if t.is_number else d for t, d in zip(tensors, dtypes, strict=True))
    return [converted(tensor, d) for tensor, d in zip(tensors, dtypes, strict=True)]


def _compare(function: str, a: Value, b: Value) -> Value:
    if a.dtype == b.dtype:
        return apply(function, a, b)
    if np.uint64 not in (a.dtype, b.dtype):
        return apply(function, *(build.cast(graph(), x, np.int64) for x in (a, b)))
    # No dtype holds both, but a negative number is below every unsigned one.
    unsigned = apply(function, *(build.cast(graph(), x, np.uint64) for x in (a, b)))
    signed, order = (a, (-1, 0)) if b.dtype == np.uint64 else (b, (0, -1))
    return apply("where", apply("less", signed, 0), getattr(np, function)(*order), unsigned)


def _logical(function: str) -> Callable[..., Value]:
    return lambda *values: apply(function, *(build.cast(graph(), x, bool) for x in values))


def _rounding(function: str) -> Callable[[Value], Value]:
    return lambda x: apply(function, x) if x.dtype.kind == "f" else x


def _ignoring_nan(function: str) -> Callable[[Value, Value], Value]:
    def choose(a: Value, b: Value) -> Value:
        unless_a = apply("where", apply("isnan", b), a, apply(function, a, b))
        return apply("where", apply("isnan", a), b, unless_a)

    return choose


def _logaddexp(a: Value, b: Value) -> Value:
    gap = apply("negative", apply("absolute", apply("subtract", a, b)))
    # Equal infinities have no difference.
    rise = apply("where", apply("equal", a, b), np.log(2), apply("log1p", apply("exp", gap)))
    return apply("add", apply("maximum", a, b), rise)


#: The ufuncs that are not one of `FUNCTIONS` as it stands.
_COMPOSED: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_compare, name) for name in _COMPARISONS & FUNCTIONS.keys()},
    **{name: _logical(name) for name in ("logical_and", "logical_or", "logical_not")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "greater": lambda a, b: _compare("less", b, a),
    "greater_equal": lambda a, b: _compare("less_equal", b, a),
    "logical_xor": _logical("not_equal"),
    "positive": lambda x: x,
    "fabs": lambda x: apply("absolute", x),
    "square": lambda x: apply("multiply", x, x),
    "reciprocal": lambda x: apply("divide" if x.dtype.kind == "f" else "truncate_divide", 1, x),
    "isfinite": lambda x: apply(
        "logical_not", apply("logical_or", apply("isnan", x), apply("isinf", x))
    ),
    "signbit": lambda x: apply("less", apply("copysign", 1, x), 0),
    "deg2rad": lambda x: apply("multiply", x, np.pi / 180),
    "rad2deg": lambda x: apply("multiply", x, 180 / np.pi),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "logaddexp": _logaddexp,
}


_ALIASES = {"absolute": ["abs"], "remainder": ["mod"], "divide": ["true_divide"], "power": ["pow"]}


def _define(name: str) -> Callable[..., Tensor]:
    ufunc = getattr(np, name)

    def function(*operands: Any, dtype: Any = None) -> Tensor:
        if len(operands) != ufunc.nin:
            raise refusal(f"{name} takes {ufunc.nin} operands, got {len(operands)}")
        values = _resolved(ufunc, list(map(as_tensor, operands)), dtype)
        if name in _COMPOSED:
            return Tensor.of(_COMPOSED[name](*values))
        return Tensor.of(
            apply(_ON_BOOLEANS.get(name, name) if values[0].dtype == bool else name, *values)
        )

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.{name}`."
    return traced(*_ALIASES.get(name, ()))(function)


UFUNCS = {
    name: _define(name) for name in FUNCTIONS | _COMPOSED if hasattr(np, name) and name != "where"
}


@traced()
def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`numpy.where`, with three operands."""
    result = apply("where", converted(as_tensor(condition), bool), *promoted(x, y))
    return Tensor(Storage(result))


@traced()
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    """`numpy.clip`."""
    result = Tensor.of(as_tensor(a).value)
    for name, bound in ("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max):
        if type(bound) is int and result.dtype.kind in "iu":
            bound = sym.clamp(bound, *integer_range(result.dtype))
        if bound is not None:
            result = UFUNCS[name](result, bound)
    return result


@traced("around")
def round(a: Any, decimals: int = 0) -> Tensor:
    """`numpy.round`: halves go to the even neighbour."""
    x, decimals = as_tensor(a), int(decimals)
    if x.dtype.kind != "f" and decimals >= 0:
        return Tensor.of(x.value)
    there, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    rounded = apply(back, apply("rint", apply(there, as_floats(x), scale)), scale)
    return Tensor.of(build.cast(graph(), rounded, x.dtype))


@traced()
def erf(x: Any) -> Tensor:
    """The error function."""
    return Tensor.of(apply("erf", as_floats(x)))


@traced("expit")
def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return Tensor.of(apply("sigmoid", as_floats(x)))


@traced()
def relu(x: Any) -> Tensor:
    """`maximum(x, 0)`."""
    return UFUNCS["maximum"](x, 0)


@traced()
def gelu(x: Any, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit. `approximate` is "none" or "tanh"."""
    if approximate not in ("none", "tanh"):
        raise refusal(f'expected approximate="none" or "tanh", got {approximate!r}')
    value = as_floats(x)
    return Tensor.of(
        build.gelu_tanh(graph(), value) if approximate == "tanh" else apply("gelu", value)
    )


def _operate(name: str, *items: Any) -> Tensor:
    """An operator, which unlike its ufunc gives a Python number when it gets only those."""
    tensors = list(map(as_tensor, items))
    if not all(tensor.is_number for tensor in tensors):
        if name == "power" and type(items[1]) is float and items[1] == 0.5:
            return UFUNCS["sqrt"](UFUNCS["multiply"](items[0], 1.0))
        return TRACED[name](*tensors)
    if not name.startswith("bitwise"):
        tensors = [Tensor.of(converted(t, np.int64)) if t.dtype == bool else t for t in tensors]
    if name == "power" and type(items[1]) is int and items[1] < 0:
        tensors[0] = Tensor.of(as_floats(tensors[0]))
    return Tensor.of(TRACED[name](*tensors).value, is_number=True)


def _install_operator(symbol: str, name: str, assignable: bool) -> None:
    def in_place(self: Tensor, other: Any) -> Tensor:
        return (
            _operate(name, self, other)
            if self.is_scalar
            else call_traced(name, self, other, out=self)
        )

    setattr(Tensor, f"__{symbol}__", lambda *operands: _operate(name, *operands))
    if assignable:
        setattr(Tensor, f"__r{symbol}__", lambda self, other: _operate(name, other, self))
        setattr(Tensor, f"__i{symbol}__", in_place)


_ASSIGNABLE = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_PLAIN = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}
for _symbol, _name in (_ASSIGNABLE | _PLAIN).items():
    _install_operator(_symbol, _name, _symbol in _ASSIGNABLE)
