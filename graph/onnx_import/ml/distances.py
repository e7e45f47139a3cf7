"""Distances between all pairs of rows, which skl2onnx writes as ONNX Runtime's CDist."""

from __future__ import annotations

from ... import symbolic as sym
from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts


@converts("com.microsoft::CDist")
def _pairwise_distances(call: OperatorCall) -> Term:
    a, b = call.term(0), call.term(1)
    call.graph.require(int(a.rank == b.rank == 2), "expected matrices")
    call.graph.require(sym.equal(a.shape[1], b.shape[1]), "expected rows of one length")
    is_squared = call.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    squares = squared_distances(a, b)
    return squares if is_squared else squares.apply("sqrt")


def squared_distances(a: Term, b: Term) -> Term:
    """Returns the squared distance between each row of `a` and each of `b`.

    It sums differences, since a matrix product would lose the digits of near neighbours.
    """
    rows, features = a.shape[0], b.shape[1]
    differences = a.reshape(rows, 1, features) - b
    return (differences * differences).reduce("add", [2], keep=False)
