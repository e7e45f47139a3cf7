"""NumPy 2's rules for the dtypes of operands, their casts, and checks of a run's values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.dtypes import is_narrow_float
from ...errors import InputError, also
from .. import ops
from .. import symbolic as sym
from ..builders import build, control
from ..contents import number_contents
from ..ir import Value, constant
from ..ops.control import Assert
from ..shapes import integer_range
from .recorder import NeedsPythonError, graph, recorder, refusal, require_native
from .storage import Storage
from .tensor import NUMBER_TYPES, Tensor

_OVERFLOW = also(InputError, OverflowError)


class HugeInteger(Tensor):
    """A constant Python integer beyond int64. Past uint64 its value is the nearest float."""

    def __init__(self, exact: int) -> None:
        self.exact = exact
        near = float(exact) if abs(exact) < 2**1023 else math.copysign(math.inf, exact > 0 or -1)
        value = constant(exact, np.uint64) if 0 <= exact < 2**64 else constant(near)
        super().__init__(Storage(value), is_number=True)

    @property
    def plain_type(self) -> type:
        return int


def is_arithmetic(dtype: np.dtype) -> bool:
    """Whether the built-in kernels can compute with a dtype."""
    return (dtype.kind in "biufc" and dtype.char not in "gG") or is_narrow_float(dtype)


def require_true(flag: Value, message: str, error: type[InputError] = InputError) -> None:
    """Adds a check that raises `error` with `message` if a boolean is false."""
    if (known := control.settled(graph(), flag)) is not None:
        graph().require(int(known), message.replace("{", "{{").replace("}", "}}"), error=error)
    else:
        graph().add_node(Assert(message, error), flag)


def speculate(flag: Value, problem: str) -> None:
    """Assumes that a boolean is true. A run in which it is false is left to Python."""
    recorder().relies_on_python |= not control.settled(graph(), flag)
    require_true(flag, problem, NeedsPythonError)


def parts_of(value: Value) -> Value:
    """Returns complex elements as pairs of floats, along a new last axis."""
    return graph().add(ops.Bitcast(np.finfo(value.dtype).dtype), value)


def from_parts(parts: Value) -> Value:
    """Returns the complex elements whose pairs of floats lie along the last axis."""
    return graph().add(ops.Bitcast(np.result_type(parts.dtype, np.complex64)), parts)


def complex_of(real: Value, imaginary: Value) -> Value:
    """Returns complex elements from parts of one dtype. `imaginary` broadcasts to `real`."""
    whole = build.expand(graph(), imaginary, real.shape)
    columns = (build.reshape(graph(), x, (*x.shape, 1)) for x in (real, whole))
    return from_parts(graph().add(ops.Concat(real.rank), *columns))


def cast(value: Value, dtype: Any) -> Value:
    """Returns `value.astype(dtype)`, for complex dtypes too."""
    dtype = np.dtype(dtype)
    if value.dtype == dtype:
        return value
    are_numbers = all(map(is_arithmetic, (value.dtype, dtype)))
    require_native(are_numbers and dtype.isnative, f"from {value.dtype} to {dtype}")
    if "c" not in (value.dtype.kind, dtype.kind):
        return build.cast(graph(), value, dtype)
    if value.dtype.kind != "c":
        part = np.finfo(dtype).dtype
        return complex_of(build.cast(graph(), value, part), constant(0, part))
    parts = parts_of(value)
    if dtype.kind == "c":
        return from_parts(build.cast(graph(), parts, np.finfo(dtype).dtype))
    if dtype.kind == "b":
        return build.reduce(graph(), "maximum", build.cast(graph(), parts, bool), [-1], keep=False)
    real = build.narrow(graph(), parts, value.rank, 0, 1)
    return build.cast(graph(), build.reshape(graph(), real, value.shape), dtype)


def converted(tensor: Tensor, dtype: DTypeLike) -> Value:
    """Returns the value of `tensor` as `dtype`. A Python integer must fit, as in NumPy."""
    value, dtype = tensor.value, np.dtype(dtype)
    if tensor.is_number and tensor.plain_type is int and dtype.kind in "iu":
        _require_fit(tensor, dtype)
    if tensor.is_number and value.dtype.kind == "c" and dtype.kind in "iuf":
        raise refusal(f"a Python complex number cannot become {dtype}; take its .real")
    if value.data is not None and value.rank == 0 and value.dtype.kind != "c":
        with np.errstate(all="ignore"):
            return constant(value.data.astype(dtype))
    return cast(value, dtype)


def _require_fit(tensor: Tensor, dtype: np.dtype) -> None:
    value, (low, high) = tensor.value, integer_range(dtype)
    if value.dtype == dtype:
        return
    message = f"the Python integer {{}} is out of bounds for {dtype}"
    if isinstance(tensor, HugeInteger):
        graph().require(0, message, tensor.exact, error=_OVERFLOW)
    elif (contents := number_contents(graph(), value)) is not None:
        number = contents.item()
        fits = sym.every(sym.at_most(low, number), sym.at_most(number, min(high, sym.INT_MAX)))
        graph().require(fits, message, number, error=_OVERFLOW)
    else:
        least, most = integer_range(value.dtype)
        above = build.apply(graph(), "less_equal", max(low, least), value)
        below = build.apply(graph(), "less_equal", value, min(high, most))
        inside = build.apply(graph(), "logical_and", above, below)
        require_true(inside, message.replace(" {}", ""), _OVERFLOW)


def result_dtype(tensors: Sequence[Tensor]) -> np.dtype:
    return np.result_type(*(t.plain_type() if t.is_number else t.dtype for t in tensors))


def weak_type(tensor: Tensor) -> type | np.dtype:
    """Returns what `ufunc.resolve_dtypes` takes for an operand: a Python type, or a dtype."""
    is_weak = tensor.is_number and tensor.dtype.kind in NUMBER_TYPES and tensor.dtype.kind != "b"
    return tensor.plain_type if is_weak else tensor.dtype
