"""The stand-in for a `numpy.matrix`, whose operators differ from an array's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...base.members import Holder
from ..tracing.operands import as_tensor
from ..tracing.recorder import refusal


def _array(item: object) -> Any:
    return item.A if isinstance(item, Matrix | np.matrix) else item


class Matrix(Holder):
    """The stand-in for a `numpy.matrix`: its operators, and a few attributes. `.A` is its array."""

    plain_type = np.matrix
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, array: Any) -> None:
        tensor = as_tensor(array)
        self.A: Any = tensor if tensor.ndim == 2 else np.atleast_2d(tensor)

    def held(self) -> Iterable[object]:
        return [self.A]

    def __getattr__(self, name: str) -> Any:
        array = self.A
        if name in ("shape", "dtype", "ndim", "size"):
            return getattr(array, name)
        made: dict[str, Callable[[], Any]] = {
            "T": lambda: Matrix(array.T),
            "H": lambda: Matrix(array.T.conj()),
            "I": lambda: Matrix(np.linalg.inv(array)),
            "A1": array.ravel,
            "copy": lambda: lambda: Matrix(array.copy()),
        }
        if name in ("sum", "mean", "max", "min"):
            method = getattr(array, name)
            return lambda axis=None: (
                method() if axis is None else Matrix(method(axis, keepdims=True))
            )
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(name)
        if name not in made:
            raise refusal(f".{name} of a traced matrix is not supported; use that of its .A")
        return made[name]()

    def __getitem__(self, index: object) -> Any:
        part = self.A[index]
        is_column = (
            isinstance(index, tuple) and len(index) > 1 and not isinstance(index[1], slice | list)
        )
        return (
            part
            if not part.ndim
            else Matrix(part[:, None] if part.ndim == 1 and is_column else part)
        )

    def __setitem__(self, index: object, value: object) -> None:
        part = self[index]
        if isinstance(part, Matrix) and part.A.storage is self.A.storage:
            part.A[...] = _array(value)
        else:
            self.A[index] = _array(value)

    def __pow__(self, exponent: Any) -> Matrix:
        return Matrix(np.linalg.matrix_power(self.A, exponent))

    def __neg__(self) -> Matrix:
        return Matrix(-self.A)

    def __bool__(self) -> bool:
        return bool(self.A)

    def __array_function__(self, function: Any, *rest: Any) -> Any:
        raise refusal(f"np.{function.__name__} cannot take a traced matrix; pass its .A")


def _product(a: Any, b: Any) -> Any:
    x, y = as_tensor(a), as_tensor(b)
    return np.matmul(np.atleast_2d(x), np.atleast_2d(y)) if x.ndim and y.ndim else a * b


def _install(name: str, function: Callable[[Any, Any], Any]) -> None:
    def in_place(self: Matrix, other: object) -> Matrix:
        np.copyto(self.A, function(self.A, _array(other)))
        return self

    setattr(Matrix, f"__{name}__", lambda self, other: Matrix(function(self.A, _array(other))))
    setattr(Matrix, f"__r{name}__", lambda self, other: Matrix(function(_array(other), self.A)))
    setattr(Matrix, f"__i{name}__", in_place)


_install("mul", _product)
for _name in ["add", "sub", "truediv", "matmul", "eq", "ne", "lt", "le", "gt", "ge"]:
    _install(_name, getattr(operator, _name))
