"""The operators that make maps of tensors, and tensors of maps."""

from __future__ import annotations

import numpy as np

from ....base.dtypes import STRING_CODE
from ....errors import ModelError
from ... import ops
from ... import symbolic as sym
from ...builders.terms import Term
from ..operators.conversion import OperatorCall, converts
from ..values.containers import Map, Maps, noun_of, zeros
from .encoders import positions_in
from .operands import refuse_any


def _keys(call: OperatorCall, strings: str, integers: str) -> np.ndarray:
    if found := call.attribute(strings, None):
        return np.array(found, object)
    return np.array(call.attribute(integers), np.int64)


def _map(call: OperatorCall) -> tuple[Term, Term]:
    """Returns the keys and the values of the node's input."""
    if not isinstance(item := call.item(0), Map):
        raise ModelError(f"{call.node.location}: expected a map as input 0, got {noun_of(item)}")
    if item.values.dtype == STRING_CODE:
        raise call.unsupported("a map whose values are strings")
    return Term(call.graph, item.keys), Term(call.graph, item.values)


def _scattered(count: int, positions: Term, values: Term) -> Term:
    """Returns a row of `count` zeros with `values` put in.

    Those at position `count` are dropped.
    """
    row = values.like(zeros(values.graph, (count + 1,), values.dtype))
    return row.then(ops.Scatter(0), positions, values).narrow(0, 0, count).reshape(1, count)


@converts("ai.onnx.ml::ZipMap", as_stored=True)
def _zip_map(call: OperatorCall) -> Maps:
    x, labels = call.term(0), _keys(call, "classlabels_strings", "classlabels_int64s")
    is_table = int(x.dtype == np.float32 and x.rank in (1, 2))
    call.graph.require(is_table, "expected a vector or a matrix of float32")
    call.graph.require(sym.equal(x.shape[-1], len(labels)), "expected {} columns", len(labels))
    rows = x.reshape(sym.product(x.shape[:-1]), len(labels))
    # As in ONNX Runtime, the keys ascend, and the last of those that repeat holds.
    columns = dict(sorted({label: column for column, label in enumerate(labels)}.items()))
    if (order := list(columns.values())) != list(range(len(labels))):
        rows = rows.take(rows.like(call.constant(np.array(order, np.int64))), 1)
    return Maps(call.constant(labels[order]), rows.value)


@converts("ai.onnx.ml::DictVectorizer", as_stored=True)
def _dict_vectorizer(call: OperatorCall) -> Term:
    keys, values = _map(call)
    columns = _keys(call, "string_vocabulary", "int64_vocabulary")
    distinct, inverse = np.unique(columns, return_inverse=True)
    row = _scattered(len(distinct), positions_in(call, distinct, keys), values)
    return row.take(row.like(call.constant(inverse)), 1)


@converts("ai.onnx.ml::CastMap", as_stored=True)
def _cast_map(call: OperatorCall) -> Term:
    graph, (keys, values) = call.graph, _map(call)
    graph.require(int(keys.dtype == np.int64), "expected integers as its keys")
    is_float = call.choice("cast_to", "TO_FLOAT", "TO_INT64") == "TO_FLOAT"
    values = values.cast(np.float32 if is_float else np.int64)
    if call.choice("map_form", "DENSE", "SPARSE") == "DENSE":
        return values.reshape(1, *values.shape)
    count = call.attribute("max_map", 1)
    graph.require(int(count > 0), "expected a positive max_map")
    refuse_any(keys < 0, "expected keys of at least 0")
    return _scattered(count, keys.clip(0, count), values)
