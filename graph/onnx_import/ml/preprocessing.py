"""Operators that scale, fill in, pick and join features."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from ... import symbolic as sym
from ...builders.terms import Term
from ..operators.checks import within
from ..operators.conversion import OperatorCall, converts
from .operands import expect, fixed, listed, numeric, samples


@converts("ai.onnx.ml::Scaler")
def _scaler(call: OperatorCall) -> Term:
    x = numeric(call)
    x = x if x.dtype == np.float64 else x.cast(np.float32)
    offset, scale = (_by_feature(call, name, x.dtype) for name in ("offset", "scale"))
    return ((x - offset) * scale).cast(np.float32)


@converts("ai.onnx.ml::Imputer")
def _imputer(call: OperatorCall) -> Term:
    x = numeric(call)
    kind = "float" if x.dtype.kind == "f" else "int64"
    replaced = call.attribute(f"replaced_value_{kind}", 0)
    is_missing = x.apply("isnan") if np.isnan(replaced) else x.apply("equal", replaced)
    return is_missing.choose(_by_feature(call, f"imputed_value_{kind}s", x.dtype), x)


@converts("ai.onnx.ml::Binarizer")
def _binarizer(call: OperatorCall) -> Term:
    x = numeric(call)
    exact = x if x.dtype.kind == "f" else x.cast(np.float64)
    return (exact > call.attribute("threshold", 0.0)).cast(x.dtype)


@converts("ai.onnx.ml::Normalizer")
def _normalizer(call: OperatorCall) -> Term:
    x = samples(call)
    match call.choice("norm", "MAX", "L1", "L2"):
        case "MAX":
            norm = x.apply("isnan").choose(-np.inf, x).reduce("maximum", [1])
        case "L1":
            norm = abs(x).reduce("add", [1])
        case _:
            norm = (x * x).reduce("add", [1]).apply("sqrt")
    return (x / norm.apply("equal", 0).choose(1, norm)).reshape(*call[0].shape)


@converts("ai.onnx.ml::ArrayFeatureExtractor", as_stored=True)
def _feature_extractor(call: OperatorCall) -> Term:
    x, indices = call.term(0), call.term(1)
    call.graph.require(int(x.rank > 0), "expected at least one axis")
    x = x.reshape(1, *x.shape) if x.rank == 1 else x
    return x.take(within(indices.reshape(indices.value.size), x.shape[-1]), -1)


@converts("ai.onnx.ml::FeatureVectorizer")
def _feature_vectorizer(call: OperatorCall) -> Term:
    """Converts FeatureVectorizer: cuts or zero-pads each input to its width, and joins them."""
    parts = []
    widths = listed(call, "inputdimensions", np.int64, len(call.inputs)).tolist()
    for position, width in enumerate(widths):
        expect(call, 0 <= width <= sym.SIZE_LIMIT, f"a size in inputdimensions, got {width}")
        x = numeric(call, position).cast(np.float32)
        rows, *rest = x.shape if x.rank > 1 else (1, *x.shape)
        kept = sym.minimum(features := sym.product(rest), width)
        part = x.reshape(rows, features).narrow(1, 0, kept).pad(1, 0, width - kept)
        parts.append(part.reshape(rows, width))
    return parts[0].join(1, *parts[1:])


def _by_feature(call: OperatorCall, name: str, dtype: DTypeLike) -> Term:
    """Returns an attribute that has a number for each feature, or one for all."""
    values = listed(call, name, dtype)
    expect(call, values.size, f"attribute {name}, but it is absent")
    call.graph.require(int(call[0].rank > 0), "expected at least one axis")
    if values.size > 1:
        features, message = call[0].shape[-1], "expected {} features, got {}"
        call.graph.require(sym.equal(features, values.size), message, values.size, features)
    return fixed(call, values)
