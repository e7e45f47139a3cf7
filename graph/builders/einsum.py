"""Einstein summation, as sums, views and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .. import symbolic as sym
from ..ir import Graph
from ..shapes import broadcast_shapes
from .terms import Term

_SUBSCRIPTS = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"({_SUBSCRIPTS}(?:,{_SUBSCRIPTS})*)(?:->({_SUBSCRIPTS}))?")
# Choosing their order takes time in the fourth power of this.
_MOST_OPERANDS = 64

#: A letter, or for an axis of the ellipsis its position from the back, as in "-1".
_Labels = list[str]


class _Factor(NamedTuple):
    term: Term
    labels: _Labels

    def arranged(self, *groups: _Labels) -> Term:
        return self.term.transpose(*map(self.labels.index, itertools.chain(*groups)))

    def sizes(self, labels: _Labels) -> sym.Shape:
        return tuple(self.term.shape[self.labels.index(label)] for label in labels)


def einsum(graph: Graph, equation: str, operands: Sequence[Term]) -> Term:
    """Adds `numpy.einsum` of operands of one dtype."""
    inputs, output = parse(graph, equation, [operand.rank for operand in operands])
    factors = [_diagonals(_Factor(*pair)) for pair in zip(operands, inputs, strict=True)]
    while len(factors) > 1:
        # Any order is right, so the sizes of this call may choose it for all.
        pairs = itertools.combinations(range(len(factors)), 2)
        i, j = min(pairs, key=lambda pair: _result_size(graph, factors, pair, output))
        needed = _needed(factors, (i, j), output)
        factors[i] = _contract(graph, factors[i], factors.pop(j), needed)
    return _summed(factors[0], set(output)).arranged(output)


def parse(graph: Graph, equation: str, ranks: Sequence[int]) -> tuple[list[_Labels], _Labels]:
    """Returns the labels of each operand's axes, and those of the result's."""

    def require(condition: object, problem: str) -> None:
        graph.require(int(bool(condition)), f"equation {equation!r}: {problem}")

    def labels(subscripts: str, hidden: int) -> _Labels:
        before, ellipsis, after = subscripts.partition("...")
        return [*before, *(map(str, range(-hidden, 0)) if ellipsis else ()), *after]

    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    require(match, 'expected a form such as "...ij,jk->...ik"')
    assert match is not None
    terms = match[1].split(",")
    require(len(terms) == len(ranks), f"expected {len(terms)} operands, got {len(ranks)}")
    require(len(terms) <= _MOST_OPERANDS, f"expected at most {_MOST_OPERANDS} operands")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    inputs = list(map(labels, terms, spans))
    require(list(map(len, inputs)) == list(ranks), "the subscripts do not fit the operands' ranks")
    counts = Counter(itertools.chain(*inputs))
    once = "".join(sorted(label for label in counts if label.isalpha() and counts[label] == 1))
    output = labels(f"...{once}" if match[2] is None else match[2], max(spans))
    is_valid = len(set(output)) == len(output) and set(output) <= counts.keys()
    require(is_valid, "each subscript of the result must be an operand's, and stand once")
    return inputs, output


def _diagonals(factor: _Factor) -> _Factor:
    """Returns `factor` with the diagonal taken wherever a label repeats."""
    term, labels = factor
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            rest = [axis for axis in range(len(labels)) if axis not in (first, second)]
            size, message = term.shape[first], f"the axes labelled {labels[first]} differ in size"
            term.graph.require(sym.equal(size, term.shape[second]), message)
            moved = term.transpose(*rest, first, second)
            diagonal = moved.reshape(*moved.shape[:-2], size * size).narrow(-1, 0, size, size + 1)
            return _diagonals(_Factor(diagonal, [labels[axis] for axis in (*rest, first)]))
    return factor


def _needed(factors: Sequence[_Factor], pair: Sequence[int], output: _Labels) -> set[str]:
    """Returns the labels that are still needed after a pair of factors is contracted."""
    return set(output).union(*(f.labels for i, f in enumerate(factors) if i not in pair))


def _result_size(
    graph: Graph, factors: Sequence[_Factor], pair: Sequence[int], output: _Labels
) -> int:
    needed = _needed(factors, pair, output)
    axes = (
        axis for i in pair for axis in zip(factors[i].labels, factors[i].term.shape, strict=True)
    )
    return math.prod(graph.shapes.example(n) for label, n in dict(axes).items() if label in needed)


def _summed(factor: _Factor, kept: set[str]) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    labels = [label for label in factor.labels if label in kept]
    return _Factor(factor.term.reduce("add", axes, keep=False), labels)


def _contract(graph: Graph, a: _Factor, b: _Factor, needed: set[str]) -> _Factor:
    a, b = _summed(a, needed.union(b.labels)), _summed(b, needed.union(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in f.labels if label not in shared] for f in (a, b))
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    down, across = a.sizes(rows), b.sizes(columns)
    if not inner:
        left = left.reshape(*left.shape, *[1] * len(columns))
        right = right.reshape(*b.sizes(batch), *[1] * len(rows), *across)
        return _Factor(left * right, batch + rows + columns)
    deep = broadcast_shapes(graph.require, a.sizes(inner), b.sizes(inner))
    left = left.expand(*a.sizes(batch), *down, *deep)
    right = right.expand(*b.sizes(batch), *deep, *across)
    left = left.reshape(*a.sizes(batch), sym.product(down), sym.product(deep))
    product = left @ right.reshape(*b.sizes(batch), sym.product(deep), sym.product(across))
    return _Factor(product.reshape(*product.shape[:-2], *down, *across), batch + rows + columns)
