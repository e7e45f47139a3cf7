"""Tree ensembles: forests and boosted trees."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...builders.terms import Term
from ...ops.trees import NO_VOTE, Forest, TreeEnsemble
from ..operators.conversion import OperatorCall, converts
from .forests import read_by_ids, read_by_positions
from .operands import expect, fixed, listed, samples
from .scores import TRANSFORMS, Classes, best, for_both_classes, post_transform, transformed

#: The function that combines weights, in the order of the aggregates' numbers.
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}


@converts("ai.onnx.ml::TreeEnsemble")
def _ensemble(call: OperatorCall) -> Term:
    aggregate = _numbered(call, "aggregate_function", [*_AGGREGATES], "SUM")
    targets, function = call.attribute("n_targets"), _AGGREGATES[aggregate]
    forest = _once(call, lambda dtype: read_by_positions(call, dtype, targets, function))
    transform = _numbered(call, "post_transform", [*TRANSFORMS], "NONE")
    return transformed(_aggregated(call, forest, aggregate), transform).cast(call[0].dtype)


@converts("ai.onnx.ml::TreeEnsembleRegressor")
def _regressor(call: OperatorCall) -> Term:
    aggregate = call.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    targets, function = call.attribute("n_targets"), _AGGREGATES[aggregate]
    forest = _once(call, lambda dtype: read_by_ids(call, "target", dtype, targets, function))
    scores = _aggregated(call, forest, aggregate)
    if (base := listed(call, "base_values", scores.dtype, 0, targets)).size:
        scores = scores + fixed(call, base)
    return transformed(scores, post_transform(call)).cast(np.float32)


@converts("ai.onnx.ml::TreeEnsembleClassifier")
def _classifier(call: OperatorCall) -> list[Term]:
    classes = Classes(call, "classlabels_int64s")
    forest = _once(call, lambda dtype: read_by_ids(call, "class", dtype, classes.count, "add"))
    totals = _totals(call, forest)
    if classes.count == 2:
        choices, scores = _one_of_two(call, totals)
    else:
        choices, scores = _one_of_many(call, totals, classes.count)
    return [classes.labels(choices), scores.cast(np.float32)]


def _one_of_many(call: OperatorCall, totals: Term, count: int) -> tuple[Term, Term]:
    """Returns the winning class and the scores, for more than two classes.

    A class with neither a vote nor a base value scores 0, but cannot win.
    """
    if (base := listed(call, "base_values", totals.dtype, 0, count)).size:
        scores = ranked = totals + fixed(call, base)
    else:
        has_vote = _has_vote(totals)
        scores, ranked = has_vote.choose(totals, 0), has_vote.choose(totals, -np.inf)
    return best(ranked), transformed(scores, post_transform(call))


def _one_of_two(call: OperatorCall, totals: Term) -> tuple[Term, Term]:
    """Returns the winning class and the scores for two classes, by ONNX Runtime's rules.

    Exporters rely on those. They give all votes to class 0, and mean them for class 1: as a
    probability if no weight is negative, and otherwise as a margin. Votes for class 1 itself are
    taken as they are.
    """
    base = listed(call, "base_values", totals.dtype, 0, 1, 2).tolist()
    voted = set(call.attribute("class_ids", ()))
    is_probability = len(voted) == 1 and listed(call, "class_weights", totals.dtype).min() >= 0
    cut = 0.5 if is_probability else 0
    first, second = totals.narrow(1, 0, 1), totals.narrow(1, 1, 1)
    lone = first + base[0] if base else first
    if 1 not in voted and len(base) < 2:
        return lone > cut, for_both_classes(call, lone, is_probability)

    has_first, has_second, shown = _has_vote(first), _has_vote(second), lone
    if len(base) == 2:
        second = first + base[1]
        shown = has_second.choose(-second, lone)
    pair = has_first.choose(shown, 0).join(1, has_second.choose(second, 0))
    scores = transformed(pair, post_transform(call))
    if len(base) < 2 and post_transform(call) != "PROBIT":
        scores = has_second.choose(scores, for_both_classes(call, lone, is_probability))
    return has_second.choose(second, lone) > cut, scores


def _numbered(call: OperatorCall, name: str, options: list[str], default: str) -> str:
    number = call.attribute(name, options.index(default))
    expect(call, number in range(len(options)), f"{name} below {len(options)}, got {number}")
    return options[number]


def _once(call: OperatorCall, read: Callable[[np.dtype], Forest]) -> Forest:
    """Returns the node's forest, read once for all variants.

    It is in float64 if the input or one of the node's tensors is.
    """
    tensors = (x for x in call.node.attributes.values() if isinstance(x, np.ndarray))
    is_double = np.float64 in (call[0].dtype, *(tensor.dtype for tensor in tensors))
    dtype = np.dtype(np.float64 if is_double else np.float32)
    if dtype not in call.node.memory:
        call.node.memory[dtype] = read(dtype)
    return call.node.memory[dtype]


def _totals(call: OperatorCall, forest: Forest) -> Term:
    return samples(call, forest.thresholds.dtype).then(TreeEnsemble(forest))


def _aggregated(call: OperatorCall, forest: Forest, aggregate: str) -> Term:
    """Returns each target's aggregate over the trees, or 0 if it has no vote."""
    totals = _totals(call, forest)
    totals = totals.apply("equal", NO_VOTE[forest.function]).choose(0, totals)
    return totals / len(forest.roots) if aggregate == "AVERAGE" else totals


def _has_vote(sums: Term) -> Term:
    """Returns where a sum has had a vote. It starts at -0, which every vote changes."""
    return sums.apply("not_equal", 0).apply("logical_or", sums.like(1).apply("copysign", sums) > 0)
