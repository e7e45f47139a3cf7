"""Python's operators on stand-ins: NumPy's for arrays and its scalars, Python's own for numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError, also
from .. import symbolic as sym
from ..tracing import integers
from ..tracing.kinds import holds_exactly
from ..tracing.mixed import require_exact
from ..tracing.operands import as_tensor
from ..tracing.promotion import HugeInteger, converted, require_true
from ..tracing.recorder import NeedsPythonError, graph, recorder, refusal, users_line
from ..tracing.tensor import Tensor
from .dispatch import Array, call_numpy

#: Operators by their special method's name. Unlike `OTHERS`, these have reflected and in-place
#: forms.
ASSIGNABLE: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "add": (operator.add, np.add),
    "sub": (operator.sub, np.subtract),
    "mul": (operator.mul, np.multiply),
    "truediv": (operator.truediv, np.divide),
    "pow": (operator.pow, np.power),
    "floordiv": (operator.floordiv, np.floor_divide),
    "mod": (operator.mod, np.remainder),
    "matmul": (operator.matmul, np.matmul),
    "and": (operator.and_, np.bitwise_and),
    "or": (operator.or_, np.bitwise_or),
    "xor": (operator.xor, np.bitwise_xor),
    "lshift": (operator.lshift, np.left_shift),
    "rshift": (operator.rshift, np.right_shift),
}
OTHERS: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "eq": (operator.eq, np.equal),
    "ne": (operator.ne, np.not_equal),
    "lt": (operator.lt, np.less),
    "le": (operator.le, np.less_equal),
    "gt": (operator.gt, np.greater),
    "ge": (operator.ge, np.greater_equal),
    "neg": (operator.neg, np.negative),
    "pos": (operator.pos, np.positive),
    "abs": (abs, np.absolute),
    "invert": (operator.invert, np.invert),
}
_UFUNCS = dict((ASSIGNABLE | OTHERS).values())
_BITWISE = operator.and_, operator.or_, operator.xor
DIVISIONS = operator.truediv, operator.floordiv, operator.mod
COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def operate(function: Callable[..., Any], *items: Array) -> Array:
    ufunc = _UFUNCS[function]
    # A list is no array to Python's numbers, nor to an integer that repeats it.
    scalars = (x for x in items if isinstance(x, Tensor) and x.is_scalar)
    if any(x.is_number or (function is operator.mul and _is_integer(x)) for x in scalars):
        items = tuple(list(x) if hasattr(type(x), "is_list") else x for x in items)
    if (plain := _with_python_object(function, items)) is not NotImplemented:
        return plain
    tensors = list(map(as_tensor, items))
    if all(tensor.is_number for tensor in tensors):
        with recorder().call(ufunc.__name__):
            return _on_numbers(function, tensors)
    base: Array = tensors[0]
    if (
        function is operator.pow
        and not base.is_scalar
        and type(items[1]) is float
        and items[1] == 0.5
    ):
        return np.sqrt(base if base.dtype.kind in "fc" else base * 1.0)
    if function is operator.pow and not base.is_scalar and type(items[1]) is int and items[1] == 2:
        return np.square(base)
    return call_numpy(ufunc, *tensors)


def operate_in_place(function: Callable[..., Any], target: Tensor, other: object) -> Array:
    if target.is_scalar:
        return operate(function, target, other)
    return call_numpy(_UFUNCS[function], target, other, out=target)


def _with_python_object(function: Callable[..., Any], items: tuple[Any, ...]) -> Any:
    """Applies an operator whose other operand is no array, such as a list to repeat.

    Returns `NotImplemented` if the operator is NumPy's to apply.
    """
    [tensor, *_] = (item for item in items if isinstance(item, Tensor))
    others = [item for item in items if item is not tensor]
    if not others or isinstance(other := others[0], Tensor):
        return NotImplemented
    if function in (operator.eq, operator.ne) and tensor.is_scalar:
        is_sequence = tensor.is_number and isinstance(other, list | tuple)
        if is_sequence or other is None or isinstance(other, str):
            return function is operator.ne
    repeats = function is operator.mul and tensor.is_scalar and _is_integer(tensor)
    if repeats and isinstance(other, list | tuple | str):
        count = integers.integer(tensor)
        if (made := recorder().repeated(other, count)) is not None:
            return made
        return other * integers.pinned(count, "repeating a sequence")
    if tensor.is_number and isinstance(other, list | tuple):
        raise refusal(f"Python has no {function.__name__} of a number and a {type(other).__name__}")
    return NotImplemented


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "biu" or isinstance(tensor, HugeInteger)


def as_number(tensor: Array) -> Array:
    return Tensor.of(tensor.value, is_number=True)


def _on_numbers(function: Callable[..., Any], tensors: list[Tensor]) -> Array:
    ufunc = _UFUNCS[function]
    if all(map(_is_integer, tensors)):
        if function in _BITWISE and all(tensor.dtype == bool for tensor in tensors):
            return as_number(call_numpy(ufunc, *tensors))
        if function in integers.INTEGER_OPERATORS:
            numbers = list(map(integers.integer, tensors))
            if function is not operator.pow or not _is_negative(numbers[1]):
                return integers.compute(function, *numbers)
        if function not in (operator.truediv, operator.pow):
            return as_number(call_numpy(ufunc, *tensors))
    wide = np.result_type(np.float64, *(tensor.dtype for tensor in tensors))
    # Python compares an integer with a float without rounding it.
    for tensor in tensors if function in COMPARISONS else ():
        if isinstance(tensor, HugeInteger) or not holds_exactly(tensor.value, wide):
            require_exact(tensor.value)
    operands: list[Array] = [Tensor.of(converted(tensor, wide)) for tensor in tensors]
    result = call_numpy(ufunc, *operands)
    if function in DIVISIONS:
        error = also(InputError, ZeroDivisionError)
        require_true((operands[1] != 0).value, "division of a Python number by zero", error)
    elif function is operator.pow:
        problem = "this power of Python numbers is complex, infinite or too large"
        require_finite(result, operands, problem)
    return as_number(result)


def require_finite(result: Array, operands: list[Array], problem: str) -> None:
    """Records the error that Python raises where NumPy makes NaN or infinity of finite numbers."""
    fine = np.isfinite(result)
    for operand in operands:
        if operand.value.data is None or not np.isfinite(operand.value.data):
            fine = fine | ~np.isfinite(operand)
    require_true(fine.value, problem, also(NeedsPythonError, ValueError))


def _is_negative(exponent: sym.Int) -> bool:
    """Whether an integer exponent is negative, which makes Python's power a float."""
    negative = sym.less(exponent, 0)
    if not sym.is_data_dependent(negative):
        return bool(graph().shapes.guard(negative, f"{users_line()}: the sign of an exponent"))
    if sym.bounds(exponent)[1] < 0:
        return True
    if recorder().is_optional:
        return integers.pinned(exponent, "the sign of an exponent") < 0
    message = "an integer has a negative exponent that depends on data; make the base a float"
    graph().require(1 - negative, message, error=integers.IntegerOverflowError)
    return False
