"""Turns a model's raw scores, with a row for each sample, into its outputs.

The specification says little of models with one score. There, ONNX Runtime sets the rules.
"""

from __future__ import annotations

import numpy as np

from ... import ops
from ...builders import build
from ...builders.terms import Term
from ..operators.conversion import OperatorCall
from ..operators.strings import class_labels
from .operands import expect, fixed, listed

#: The values of `post_transform`, in the order of their numbers.
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
# SOFTMAX_ZERO takes a score up to this for 0.
_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147


def post_transform(call: OperatorCall) -> str:
    return call.choice("post_transform", *TRANSFORMS)


def transformed(scores: Term, transform: str) -> Term:
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return scores.apply("sigmoid")
    if transform == "SOFTMAX":
        return scores.then(ops.Softmax((1,)))
    shifted = scores - scores.reduce("maximum", [1])
    weights = (abs(scores) <= _NEGLIGIBLE).choose(0, shifted.apply("exp"))
    return weights / weights.reduce("add", [1])


def _probit(p: Term) -> Term:
    """Returns the probit by Winitzki's approximate inverse erf, as ONNX's reference does."""
    x = 2 * p - 1
    log = ((1 - x) * (1 + x)).apply("log")
    middle = 2 / (np.pi * _WINITZKI) + log / 2
    square = (middle * middle - log / _WINITZKI).apply("sqrt") - middle
    return (2 * square).apply("sqrt").apply("copysign", x)


def for_both_classes(call: OperatorCall, score: Term, is_probability: bool) -> Term:
    """Returns the transformed scores of two classes, from the score of the second."""
    transform = post_transform(call)
    if transform == "PROBIT":
        raise call.unsupported("post_transform='PROBIT' with one score for two classes")
    opposed = score * fixed(call, np.array([-1, 1], score.dtype))
    if transform == "LOGISTIC":
        return opposed.apply("sigmoid")
    return opposed + fixed(call, np.array([1, 0], score.dtype)) if is_probability else opposed


def best(scores: Term) -> Term:
    """Returns the first class with the highest score, for each sample."""
    return scores.like(build.find_extreme(scores.graph, "maximum", scores.value, 1, keep=False))


class Classes:
    """A classifier's labels, which are strings or else the integers in the attribute `name`."""

    def __init__(self, call: OperatorCall, name: str) -> None:
        self._call = call
        self._strings = call.attribute("classlabels_strings", [])
        self._integers = listed(call, name, np.int64)
        self.count = len(self._strings) or len(self._integers)
        expect(call, self.count, f"classlabels_strings or {name}")

    def labels(self, choices: Term) -> Term:
        """Returns each sample's label, given its class's position (for two, a boolean)."""
        positions = choices.reshape(choices.shape[0]).cast(np.int64)
        if self._strings:
            return class_labels(self._call, self._strings, positions)
        if np.array_equal(self._integers, np.arange(self.count)):
            return positions
        return fixed(self._call, self._integers).take(positions, 0)
