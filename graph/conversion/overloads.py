"""The traced forms of Python's built-in functions, and of those of `math` and `cmath`.

An overload returns `NotImplemented` where the function itself will do.
"""

from __future__ import annotations

import cmath
import copy
import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ...base.members import MISSING, Holder
from .. import symbolic as sym
from ..lists.tables import Table, TableRow
from ..lists.traced_list import TracedList
from ..numpy_api.dispatch import Array, as_array
from ..numpy_api.methods import Flat, to_integer
from ..numpy_api.operators import as_number, require_finite
from ..tracing.integers import IntegerOverflowError, integer
from ..tracing.mixed import Mixed
from ..tracing.operands import as_tensor, holds_traced
from ..tracing.promotion import complex_of, converted
from ..tracing.recorder import graph, recorder
from ..tracing.tensor import Tensor, size_number
from .access import assign_attribute, attribute, use
from .conditionals import not_, truth
from .containers import OuterList, opened
from .context import context
from .objects import ObjectStandIn, Super, special
from .ranges import Range

#: The overloads, by the id of the function that each replaces.
OVERLOADS: dict[int, Callable[..., Any]] = {}
_MOST_FACTORIAL = 20
#: The objects whose attributes may change between calls, so that each lookup needs a guard.
_OPEN_ENDED = ObjectStandIn | ModuleType | type | enum.Enum | FunctionType


def always(*functions: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that registers the overload for every call of `functions`."""

    def register(overload: Callable[..., Any]) -> Callable[..., Any]:
        OVERLOADS.update(dict.fromkeys(map(id, functions), overload))
        return overload

    return register


def _if_traced(function: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that registers the overload for the calls that have a traced argument."""

    def register(overload: Callable[..., Any]) -> Callable[..., Any]:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            given = args if function is len else opened(args)
            return overload(*given, **kwargs) if holds_traced(given) else NotImplemented

        OVERLOADS[id(function)] = dispatch
        return overload

    return register


def _plain_type(item: object) -> type:
    item = item.assumed() if type(item) is Mixed else item
    return item.plain_type if isinstance(item, Holder) else type(item)  # type: ignore[attr-defined]


@always(type)
def _type(*args: Any) -> Any:
    return _plain_type(args[0]) if len(args) == 1 else NotImplemented


@always(isinstance)
def _isinstance(item: Any, kinds: Any) -> Any:
    if type(item) is Mixed:
        return truth(item.is_any_of(kind for kind in item.types if issubclass(kind, kinds)))
    return issubclass(_plain_type(item), kinds)


@always(callable)
def _callable(item: object) -> bool:
    return any("__call__" in vars(base) for base in _plain_type(item).__mro__)


@always(super)
def _super(after: type, instance: object) -> Super:
    return Super(after, instance)


@always(dataclasses.replace)
def _replace(item: object, /, **changes: object) -> Any:
    kind = _plain_type(item)
    names = (field.name for field in dataclasses.fields(kind) if field.name not in changes)
    return context().adapt(kind)(**{name: use(attribute(item, name)) for name in names}, **changes)


@always(hasattr)
def _hasattr(item: object, name: str) -> bool:
    if isinstance(item, Holder) and not isinstance(item, ObjectStandIn):
        return hasattr(_plain_type(item), name)
    if not isinstance(item, _OPEN_ENDED):
        return hasattr(item, name)
    return _getattr(item, name, MISSING) is not MISSING


@always(getattr)
def _getattr(item: object, name: str, *default: object) -> Any:
    if default and not isinstance(item, _OPEN_ENDED):
        return attribute(item, name) if _hasattr(item, name) else default[0]
    try:
        return attribute(item, name)
    except AttributeError as error:
        # One that the user's code raises may follow writes, or be a fault of the tracer's.
        if not default or error.name is not None or name not in str(error):
            raise
        return default[0]


always(setattr)(assign_attribute)
_if_traced(bool)(truth)
_if_traced(operator.not_)(not_)


@_if_traced(range)
def _range(*ends: object) -> Range:
    return Range.make(*(x.as_index() if type(x) is Mixed else x for x in ends))


for _empty, _zeros in (np.empty, np.zeros), (np.empty_like, np.zeros_like):
    # What happens to be in memory would make a large constant, and zeros make none.
    always(_empty)(lambda *args, _f=_zeros, **options: context().adapt(_f)(*args, **options))


@_if_traced(len)
def _len(item: Any) -> Any:
    if isinstance(item, Range):
        return size_number(item.count)
    if isinstance(item, ObjectStandIn):
        return special(item, "__len__")
    if type(item) is OuterList:
        return item.length()
    if type(item) in (Table, TableRow):
        return size_number(item.length)
    if type(item) is TracedList:
        return size_number(item.length)
    array = item.as_array() if isinstance(item, Flat) else item
    return array.shape[0] if isinstance(array, Tensor) and array.ndim else NotImplemented


@_if_traced(int)
def _int(x: object) -> Any:
    return to_integer(_single(x), np.trunc)


@_if_traced(operator.index)
def _index(x: object) -> Any:
    x = x.as_index() if type(x) is Mixed else as_tensor(x)
    if x.dtype.kind not in "iu" and x.plain_type is not bool:
        raise TypeError(f"expected an integer, got {x!r}")
    return _int(x)


def _single(item: object) -> Array:
    item = item.value if type(item) is Mixed else item
    if not isinstance(item, Tensor) or item.ndim or item.dtype.kind == "c":
        raise TypeError(f"expected a real number without axes, got {item!r}")
    return item


def _real(item: object) -> Array:
    """Returns a real scalar as a NumPy float64, whose functions raise no error."""
    return Tensor.of(
        converted(_single(item if type(item) is Mixed else as_tensor(item)), np.float64)
    )


@_if_traced(float)
def _float(x: object) -> Any:
    return as_number(_real(x))


@_if_traced(complex)
def _complex(real: object, imag: object = 0.0) -> Any:
    a, b = as_tensor(real), as_tensor(imag)
    if "c" in (a.dtype.kind, b.dtype.kind):
        return as_number(as_array(a).astype(complex) + as_array(b).astype(complex) * 1j)
    return Tensor.of(complex_of(_real(a).value, _real(b).value), is_number=True)


@always(copy.deepcopy)
def _deepcopy(item: object) -> Any:
    return copy.deepcopy(opened(item))


def _as_python_does(name: str, compute: Callable[..., Array], *items: object) -> Any:
    """Traces a function of `math` by NumPy's, with a check for the errors that `math` raises."""
    with recorder().call(name):
        operands = list(map(_real, items))
        result = compute(*operands)
        if result.dtype != bool:
            require_finite(result, operands, "math domain or range error")
        return as_number(result)


def _gamma(x: float) -> float:
    return math.gamma(x)


def _lgamma(x: float) -> float:
    return math.lgamma(x)


def _erf(x: float) -> float:
    return math.erf(x)


def _erfc(x: float) -> float:
    return math.erfc(x)


def _by_numba(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: as_array(context().subject.engine.as_op(function)(x))


_SAME_NAMES = (
    "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees exp exp2 expm1 fabs "
    "fmod isfinite isinf isnan log10 log1p log2 nextafter pow radians sin sinh sqrt tan tanh"
)
_ON_FLOATS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_NAMES.split()},
    **{f.__name__[1:]: _by_numba(f) for f in (_gamma, _lgamma, _erf, _erfc)},
    "log": lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x),
    "hypot": lambda *sides: abs(functools.reduce(np.hypot, sides)),
    "remainder": lambda x, y: x - np.rint(x / y) * y,
}
for _name, _compute in _ON_FLOATS.items():
    _if_traced(getattr(math, _name))(functools.partial(_as_python_does, f"math.{_name}", _compute))


@_if_traced(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    x, y = _real(a), _real(b)
    allowed = np.maximum(rel_tol * np.maximum(abs(x), abs(y)), abs_tol)
    return as_number((x == y) | (abs(x - y) <= allowed) & np.isfinite(x - y))


@_if_traced(math.dist)
def _dist(p: object, q: object) -> Any:
    a, b = as_array(p).astype(float), as_array(q)
    graph().require(sym.equal(a.value.size, b.value.size), "the points' lengths differ")
    return as_number(np.linalg.norm(a - b))


@_if_traced(math.gcd)
def _gcd(*numbers: object) -> Any:
    return abs(functools.reduce(np.gcd, (as_array(_index(n)) for n in numbers)).item())


@_if_traced(math.lcm)
def _lcm(*numbers: object) -> Any:
    return functools.reduce(lambda a, b: abs(a // _max_of(_gcd(a, b), 1) * b), numbers, 1)


def _max_of(a: Any, b: Any) -> Any:
    return np.maximum(a, b).item()


@_if_traced(math.isqrt)
def _isqrt(n: object) -> Any:
    root = as_array(_int(_as_python_does("math.isqrt", np.sqrt, _index(n))))
    return (root - (root * root > n)).item()


@_if_traced(math.factorial)
def _factorial(n: object) -> Any:
    number = integer(as_tensor(_index(n)))
    fits = sym.every(sym.at_most(0, number), sym.at_most(number, _MOST_FACTORIAL))
    if not sym.is_data_dependent(fits):
        if not graph().shapes.guard(fits):
            return NotImplemented
    elif recorder().is_optional:
        return NotImplemented
    graph().require(
        fits, "a factorial of {} does not fit 64 bits", number, error=IntegerOverflowError
    )
    return as_tensor(np.array(list(map(math.factorial, range(_MOST_FACTORIAL + 1)))))[n].item()


def _on_complex(name: str, compute: Callable[[Array], Array], z: object) -> Any:
    with recorder().call(name):
        operand = Tensor.of(converted(as_tensor(z), np.complex128))
        require_finite(result := compute(operand), [operand], "math domain or range error")
        return as_number(result)


for _name in ["sqrt", "exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "phase"]:
    _compute = np.angle if _name == "phase" else getattr(np, _name)
    _if_traced(getattr(cmath, _name))(functools.partial(_on_complex, f"cmath.{_name}", _compute))
