"""Linear models."""

from __future__ import annotations

import numpy as np

from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts
from .operands import fixed, listed, matrix, samples
from .scores import Classes, best, for_both_classes, post_transform, transformed


@converts("ai.onnx.ml::LinearRegressor")
def _linear_regressor(call: OperatorCall) -> Term:
    return transformed(_scores(call, call.attribute("targets", 1)), post_transform(call))


@converts("ai.onnx.ml::LinearClassifier")
def _linear_classifier(call: OperatorCall) -> list[Term]:
    classes = Classes(call, "classlabels_ints")
    if classes.count == 2 and len(call.attribute("intercepts", ())) == 1:
        score = _scores(call, 1)
        return [classes.labels(score > 0), for_both_classes(call, score, is_probability=True)]
    scores = _scores(call, classes.count)
    return [classes.labels(best(scores)), transformed(scores, post_transform(call))]


def products(call: OperatorCall, weights: np.ndarray) -> Term:
    """Returns the dot product of each sample with each row of `weights`."""
    return samples(call, features=weights.shape[1]) @ fixed(call, weights.T)


def _scores(call: OperatorCall, count: int) -> Term:
    scores = products(call, matrix(call, "coefficients", count))
    intercepts = listed(call, "intercepts", np.float32, 0, count)
    return scores + fixed(call, intercepts) if intercepts.size else scores
