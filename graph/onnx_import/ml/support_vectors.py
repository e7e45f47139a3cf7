"""Support vector machines, with the parameters that LIBSVM gives them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...builders import control
from ...builders.terms import Term
from ...ir import Value, constant
from ..operators.conversion import OperatorCall, converts
from .distances import squared_distances
from .linear import products
from .operands import expect, fixed, listed, matrix, samples
from .scores import Classes, best, for_both_classes, post_transform, transformed

# LIBSVM's limits on the probability within a pair, and on the iteration that couples those.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


@converts("ai.onnx.ml::SVMRegressor")
def _regressor(call: OperatorCall) -> Term:
    """Converts SVMRegressor. As in ONNX Runtime, its post_transform has no effect."""
    if count := call.attribute("n_supports", 0):
        coefficients = listed(call, "coefficients", np.float32, count)
        score = _kernel(call, count) @ fixed(call, coefficients[:, None])
    else:
        score = products(call, matrix(call, "coefficients", 1))
    score = score + fixed(call, listed(call, "rho", np.float32, 1))
    return (score > 0).choose(score.like(1), -1) if call.attribute("one_class", 0) else score


@converts("ai.onnx.ml::SVMClassifier")
def _classifier(call: OperatorCall) -> list[Term]:
    classes, transform = Classes(call, "classlabels_ints"), post_transform(call)
    counts = listed(call, "vectors_per_class", np.int64, 0, classes.count).tolist()
    if not any(counts):
        return _without_vectors(call, classes)
    expect(call, classes.count > 1 and min(counts) >= 0, "support vectors of two classes or more")
    decisions = _decisions(call, counts)
    wins = (decisions > 0).cast(np.float32)
    labels = classes.labels(best(_by_class(call, wins, classes.count).reduce("add", [2], False)))
    if call.attribute("prob_a", ()):
        return [labels, transformed(_probabilities(call, decisions, classes.count), transform)]
    if classes.count == 2:
        return [labels, for_both_classes(call, decisions, is_probability=transform != "NONE")]
    return [labels, transformed(decisions, transform)]


def _without_vectors(call: OperatorCall, classes: Classes) -> list[Term]:
    weights = matrix(call, "coefficients", classes.count)
    scores = products(call, weights) + float(listed(call, "rho", np.float32)[0])
    choices = best(scores)
    if classes.count == 2 and not call.attribute("prob_a", ()):
        # ONNX Runtime takes a high score of either class to speak for the second.
        highest = scores.reduce("maximum", [1], keep=False)
        choices = (highest >= 0.5 if weights.min() >= 0 else highest > 0).choose(1, choices)
    return [classes.labels(choices), transformed(scores, post_transform(call))]


def _kernel(call: OperatorCall, count: int) -> Term:
    """Returns the kernel function of each sample and each of `count` support vectors."""
    vectors = matrix(call, "support_vectors", count)
    gamma, offset, degree = listed(call, "kernel_params", np.float32, 0, 3).tolist() or (0, 0, 0)
    match call.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "RBF":
            x = samples(call, features=vectors.shape[1])
            return (squared_distances(x, fixed(call, vectors)) * -gamma).apply("exp")
        case "POLY":
            return (products(call, vectors) * gamma + offset).apply("power", degree)
        case "SIGMOID":
            return (products(call, vectors) * gamma + offset).apply("tanh")
    return products(call, vectors)


def _decisions(call: OperatorCall, counts: list[int]) -> Term:
    """Returns a score for each pair of classes, which is positive if the first wins.

    The vectors are grouped by class, and each has a coefficient against every other class.
    """
    rivals, kernel = len(counts) - 1, _kernel(call, sum(counts))
    rho = listed(call, "rho", np.float32, len(counts) * rivals // 2)
    coefficients = listed(call, "coefficients", np.float32, rivals * sum(counts))
    weights, starts = coefficients.reshape(rivals, -1).T, np.cumsum([0, *counts]).tolist()
    head, *rest = (
        kernel.narrow(1, start, count) @ fixed(call, weights[start : start + count])
        for start, count in zip(starts, counts, strict=False)
    )
    shares, (first, second) = head.join(1, *rest), np.triu_indices(len(counts), 1)
    of_first = shares.take(fixed(call, first * rivals + second - 1), 1)
    of_second = shares.take(fixed(call, second * rivals + first), 1)
    return of_first + of_second + fixed(call, rho)


def _by_class(call: OperatorCall, chances: Term, count: int) -> Term:
    """Returns the chance of class i against j at [:, i, j], from that of each pair's first."""
    pairs = np.zeros((count, count), np.int64)
    pairs[np.triu_indices(count, 1)] = np.arange(count * (count - 1) // 2)
    spread, order = chances.take(fixed(call, pairs + pairs.T), 1), np.arange(count)
    of_second = fixed(call, order[:, None] > order).choose(1 - spread, 0)
    return fixed(call, order[:, None] < order).choose(spread, of_second)


def _probabilities(call: OperatorCall, decisions: Term, count: int) -> Term:
    """Returns class probabilities: Platt's scaling, then method 2 of Wu, Lin and Weng (2004)."""
    pairs = count * (count - 1) // 2
    a, b = (fixed(call, listed(call, name, np.float32, pairs)) for name in ("prob_a", "prob_b"))
    chances = (-(decisions * a + b)).apply("sigmoid")
    chances = chances.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    # With the samples last, vectors are full however few the classes are.
    wins = _by_class(call, chances, count).transpose(1, 2, 0)
    losses = wins.transpose(1, 0, 2)
    is_diagonal = fixed(call, np.eye(count, dtype=bool)[..., None])
    q = is_diagonal.choose((losses * losses).reduce("add", [1]), -wins * losses)
    return _minimize_on_simplex(q, count).transpose(1, 0)


def _minimize_on_simplex(q: Term, count: int) -> Term:
    """Returns for each matrix `q[:, :, n]` the `p` with a sum of 1 that minimises `p @ q @ p`.

    The tolerance is coarse, so a sample stops at the very sweep at which it does in LIBSVM.
    """
    graph = q.graph

    def repeat(most: int, trip: control.Trip, *state: Term) -> list[Term]:
        values = [term.value for term in state]
        results = control.loop(graph, constant(most, np.int64), control.TRUE, values, trip)
        return [q.like(value) for value in results]

    def step(state: Sequence[Value]) -> tuple[Value, list[Value]]:
        p, qp, i = map(q.like, state)
        row = q.take(i, 0)
        change = ((p * qp).reduce("add", [0]) - qp.take(i, 0)) / row.take(i, 0)
        p = Term.positions(graph, count, 0, 2).apply("equal", i).choose(p + change, p)
        following = p / (1 + change), (qp + change * row) / (1 + change), i + 1
        return control.TRUE, [term.value for term in following]

    def sweep(state: Sequence[Value]) -> tuple[Value, list[Value]]:
        [p] = map(q.like, state)
        qp = (q * p).reduce("add", [1], keep=False)
        errors = abs(qp - (p * qp).reduce("add", [0]))
        is_open = errors.reduce("maximum", [0]) >= _TOLERANCE / count
        improved, *_ = repeat(count, step, p, qp, Term.number(graph, 0, np.int64))
        return is_open.reduce("maximum", None, False).value, [is_open.choose(improved, p).value]

    [p] = repeat(_MOST_SWEEPS, sweep, q.like(1 / count).expand(count, q.shape[2]))
    return p
