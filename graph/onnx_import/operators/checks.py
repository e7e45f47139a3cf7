"""Checks of a node's inputs: of their shapes at bind time, and of their indices in the run."""

from __future__ import annotations

from ... import symbolic as sym
from ...builders import build
from ...builders.terms import Term
from ...symbolic import Int
from .conversion import OperatorCall


def shaped_input(call: OperatorCall, position: int, *shape: Int) -> Term:
    """Returns an input that must have `shape`, with those sizes, which may be better known."""
    x = call.term(position)
    fits = sym.every(int(x.rank == len(shape)), *map(sym.equal, x.shape, shape))
    sizes = ",".join(["{}"] * len(shape))
    call.graph.require(fits, f"expected the shape [{sizes}] as input {position}", *shape)
    return x.reshape(*shape)


def ranked_input(call: OperatorCall, position: int, rank: int) -> Term:
    x = call.term(position)
    message = f"expected {rank} axes as input {position}, got {x.rank}"
    call.graph.require(int(x.rank == rank), message)
    return x


def refuse_inputs(call: OperatorCall, names: dict[int, str]) -> None:
    for position, name in names.items():
        if call.optional(position):
            raise call.unsupported(f"the input {name}")


def rows_at(table: Term, indices: Term) -> Term:
    """Returns rows of `table`.

    A negative index is out of range, and the error shows it as the size.
    """
    indices = indices.like(build.as_indices(indices.graph, indices.value))
    return table.take((indices < 0).choose(table.shape[0], indices), 0)


def within(numbers: Term, limit: Int) -> Term:
    """Returns `numbers` as int64, and fails the run unless each is from 0 to `limit - 1`."""
    return rows_at(Term.positions(numbers.graph, limit), numbers)
