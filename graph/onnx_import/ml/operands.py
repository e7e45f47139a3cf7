"""A node's features, and its parameters, which these operators hold in attributes."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from ....errors import InputError, ModelError
from ... import symbolic as sym
from ...builders.terms import Term
from ...ir import constant
from ...ops.control import Assert
from ..operators.conversion import OperatorCall


def expect(call: OperatorCall, condition: object, expectation: str) -> None:
    if not condition:
        raise ModelError(f"{call.node.location}: expected {expectation}")


def refuse_any(flags: Term, message: str) -> None:
    """Adds a check that fails the run with `message` if one of `flags` is true."""
    count = flags.cast(np.int64).reduce("add", None, keep=False)
    flags.graph.add_node(Assert(message, InputError), count.apply("equal", 0).value)


def listed(call: OperatorCall, name: str, dtype: DTypeLike, *lengths: int) -> np.ndarray:
    """Returns a list or tensor attribute as a vector, which is empty if the attribute is absent.

    If `lengths` are given, it must have one of them.
    """
    given = call.attribute(f"{name}_as_tensor", call.attribute(name, ()))
    values = np.asarray(given).reshape(-1)
    is_of_kind = not values.size or values.dtype.kind in np.dtype(dtype).kind + "iu"
    expect(call, is_of_kind, f"{np.dtype(dtype)} in {name}, got {values.dtype}")
    counts = " or ".join(map(str, sorted(set(lengths))))
    expect(call, not lengths or values.size in lengths, f"{counts} {name}, got {values.size}")
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def matrix(call: OperatorCall, name: str, rows: int) -> np.ndarray:
    """Returns an attribute that lists a matrix of floats row by row."""
    values = listed(call, name, np.float32)
    is_whole = rows > 0 and values.size and not values.size % rows
    expect(call, is_whole, f"{rows} rows of {name}, got {values.size} numbers")
    return values.reshape(rows, -1)


def fixed(call: OperatorCall, array: np.ndarray) -> Term:
    return Term(call.graph, constant(np.ascontiguousarray(array)))


def numeric(call: OperatorCall, position: int = 0) -> Term:
    x = call.term(position)
    call.graph.require(int(x.dtype.kind in "iuf"), f"expected numbers, got {x.dtype}")
    return x


def samples(call: OperatorCall, dtype: DTypeLike = np.float32, features: int | None = None) -> Term:
    """Returns the input as a matrix with a row for each sample. A vector is one sample."""
    x = numeric(call)
    call.graph.require(int(x.rank in (1, 2)), "expected 1 or 2 axes, got {}", x.rank)
    rows, columns = (1, *x.shape)[-2:]
    if features is None:
        return x.reshape(rows, columns).cast(dtype)
    message = "expected {} features, got {}"
    call.graph.require(sym.equal(columns, features), message, features, columns)
    return x.reshape(rows, features).cast(dtype)
