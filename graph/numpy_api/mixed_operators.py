"""Python's operators on scalars of mixed type. The result's type follows from the operands'."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..tracing.mixed import (
    MOST_EXACT,
    TYPES,
    Mixed,
    require_exact,
    tag_for,
    types_of,
    with_one_type,
)
from ..tracing.operands import as_tensor
from ..tracing.promotion import HugeInteger, converted, speculate
from ..tracing.recorder import recorder
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from .dispatch import Array, call_numpy
from .operators import ASSIGNABLE, COMPARISONS, DIVISIONS, OTHERS, as_number, operate

_Operator = Callable[..., Any]
_EXACT_PAIRS = (int, float), (float, int), (int, complex), (complex, int)


def _operate(function: _Operator, *items: object) -> Any:
    if not all(map(_can_mix, items)):
        return function(*with_one_type(items))
    choices = itertools.product(*(sorted(types_of(x), key=TYPES.index) for x in items))
    try:
        outcomes = {kinds: type(function(*(kind(1) for kind in kinds))) for kinds in choices}
    except TypeError:
        outcomes = {}
    types = frozenset(outcomes.values())
    with recorder().call(function.__name__):
        is_logical = function is operator.invert and np.bool in types
        if not outcomes or not types <= set(TYPES) or is_logical:
            return function(*(x.assumed() if type(x) is Mixed else x for x in items))
        if function in COMPARISONS:
            # Python compares its own integer with its own float without rounding it.
            if not outcomes.keys().isdisjoint(_EXACT_PAIRS):
                for operand in (as_tensor(_plain(x, is_number=False)) for x in items):
                    if operand.dtype.kind == "i":
                        require_exact(operand.value)
            compared = operate(function, *(_plain(x, is_number=False) for x in items))
            value = Tensor.of(compared.value, is_number=types == {bool})
            return value if len(types) == 1 else Mixed(types, value, _tag(items, outcomes))
        if len(types) == 1:
            return operate(function, *(_as_type(x, *types) for x in items))
        result = Mixed(types, None, _tag(items, outcomes))
        is_integer = all(np.dtype(kind).kind in "biu" for kind in types)
        result.value = (_on_integers if is_integer else _on_floats)(function, items, result)
        return result


def _can_mix(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.plain_type in TYPES and type(item) is not HugeInteger
    return type(item) is Mixed or (type(item) in TYPES and _can_mix(as_tensor(item)))


def _plain(item: object, is_number: bool) -> object:
    if type(item) is not Mixed:
        return item
    return as_number(item.value) if is_number else item.value


def _as_type(item: object, kind: type) -> object:
    """Converts an operand of mixed type for an operator whose result is always a `kind`."""
    if type(item) is not Mixed:
        return item
    is_number = kind in NUMBER_DTYPES
    if not np.can_cast(item.value.dtype, kind, "same_kind") and item.value.dtype.kind == "c":
        return _plain(item, is_number)
    return Tensor.of(converted(as_number(item.value), kind), is_number=is_number)


def _tag(items: Sequence[object], outcomes: dict[tuple[type, ...], type]) -> Array:
    tag: Array = None
    for kinds, outcome in outcomes.items():
        pairs = zip(items, kinds, strict=True)
        flags = (x.is_any_of([kind]) for x, kind in pairs if type(x) is Mixed)
        new = tag_for(outcome)
        tag = new if tag is None else np.where(functools.reduce(operator.and_, flags), new, tag)[()]
    return tag


def _on_integers(function: _Operator, items: Sequence[object], result: Mixed) -> Array:
    """Computes with Python's integers, and wraps around where the result is a NumPy integer."""
    numbers = [as_number(_widened(x, np.int64)) for x in items]
    if function is operator.pow:
        speculate((numbers[1] >= 0).value, "an integer has a negative exponent")
    value = exact = _widened(operate(function, *numbers), np.int64)
    for kind in sorted(result.types - {int, np.int64}, key=TYPES.index):
        is_other = ~result.is_any_of([kind])
        for number in numbers:
            fits = _widened(number, np.int64).astype(kind) == number
            speculate((is_other | fits).value, f"an operand does not fit {kind.__name__}")
        value = np.where(is_other, value, exact.astype(kind))[()]
    return value


def _on_floats(function: _Operator, items: Sequence[object], result: Mixed) -> Array:
    """Computes in double precision, and rounds where the result is a narrower float."""
    dtypes = (as_tensor(_plain(x, is_number=False)).dtype for x in items)
    wide = np.result_type(np.float64, *dtypes)
    operands = [_widened(x, wide) for x in items]
    value = operate(function, *operands)
    integers = {kind for kind in result.types if np.dtype(kind).kind in "biu"}
    if integers:
        most = min(MOST_EXACT, *(_largest(kind) for kind in integers))
        is_signed = all(np.dtype(kind).kind == "i" for kind in integers)
        fits = (abs(value) <= most) & (is_signed | (value.real >= 0))
        fits &= value.real == np.floor(value.real)
        if function is operator.pow:
            fits &= operands[1].real >= 0
        speculate((~result.is_any_of(integers) | fits).value, "an integer overflows")
    if function in (*DIVISIONS, operator.pow):
        is_python = result.is_any_of(NUMBER_DTYPES)
        speculate((~is_python | np.isfinite(value)).value, "Python's number is not finite")
    for kind in sorted(result.types & {np.float32, np.complex64}, key=TYPES.index):
        value = np.where(result.is_any_of([kind]), value.astype(kind), value)[()]
    return value


def _largest(kind: type) -> int:
    return 1 if np.dtype(kind).kind == "b" else int(np.iinfo(kind).max)


def _widened(item: object, dtype: np.dtype | type) -> Array:
    return Tensor.of(converted(as_tensor(_plain(item, is_number=False)), dtype))


def _install(name: str, function: _Operator) -> None:
    setattr(Mixed, f"__{name}__", lambda *operands: _operate(function, *operands))
    if name in ASSIGNABLE:
        setattr(Mixed, f"__r{name}__", lambda self, other: _operate(function, other, self))


for _name, (_operator, _) in (ASSIGNABLE | OTHERS).items():
    _install(_name, _operator)
for _name, _special in {
    "__array_ufunc__": lambda self, ufunc, method, *inputs, **options: call_numpy(
        ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options
    ),
    "__divmod__": lambda self, other: (self // other, self % other),
    "__round__": lambda self, *digits: round(self.assumed() if digits else self.value, *digits),
    **{
        f"__{name}__": lambda self, _name=name: getattr(self.value, f"__{_name}__")()
        for name in ("floor", "ceil", "trunc", "index")
    },
}.items():
    setattr(Mixed, _name, _special)
