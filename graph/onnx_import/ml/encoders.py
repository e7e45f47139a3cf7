"""The operators that look categories up, be they numbers or strings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....base.dtypes import STRING_CODE
from ....errors import ModelError
from ...builders import selection
from ...builders.terms import Term
from ..format.vocabulary import UNUSED
from ..operators.conversion import OperatorCall, converts
from ..operators.strings import codes_of
from .operands import refuse_any

#: By the word for it in the names of attributes: a dtype, and the default for a missing key.
_TYPES: dict[str, tuple[type, str | float]] = {
    "string": (object, UNUSED),
    "int64": (np.int64, -1),
    "float": (np.float32, -0.0),
}


def positions_in(call: OperatorCall, keys: np.ndarray, x: Term) -> Term:
    """Returns each element's first position in `keys`, or `len(keys)` if absent. NaN finds NaN."""
    stored = call.constant(keys).data
    assert stored is not None
    expected = "strings" if keys.dtype == object else keys.dtype
    call.graph.require(int(x.dtype == stored.dtype), f"expected {expected}, as its keys are")
    if x.dtype == STRING_CODE:
        stored, x = stored.view(np.int64), codes_of(x)
    ordered, first = np.unique(stored, return_index=True)

    def table(entries: np.ndarray, beyond: int) -> Term:
        return x.like(call.constant(np.append(entries, entries.dtype.type(beyond))))

    place = x.like(selection.search(call.graph, call.constant(ordered), x.value, right=False))
    nearest = table(ordered, 0).take(place, 0)
    is_found = nearest.apply("equal", x)
    if ordered.dtype.kind == "f" and np.isnan(ordered).any():
        is_found = is_found.apply("logical_or", x.apply("not_equal", x))
    return is_found.choose(table(first, len(keys)).take(place, 0), len(keys))


def _last_positions_in(call: OperatorCall, keys: np.ndarray, x: Term) -> Term:
    """Returns each element's last position in `keys`, or -1 if absent."""
    return len(keys) - 1 - positions_in(call, keys[::-1], x)


def _input(call: OperatorCall) -> Term:
    return Term(call.graph, call.tensor(0))


def _listed(call: OperatorCall, prefix: str) -> np.ndarray:
    """Returns the one attribute that begins with `prefix`, as an array."""
    found: list[np.ndarray] = [
        np.array(call.attribute(name), dtype)
        for word, (dtype, _) in _TYPES.items()
        if call.attribute(name := f"{prefix}_{word}s", None)
    ]
    if (tensor := call.attribute(f"{prefix}_tensor", None)) is not None:
        found.append(tensor)
    if len(found) != 1 or found[0].ndim != 1:
        raise ModelError(f"{call.node.location}: expected one list as attribute {prefix}_*")
    return found[0]


def _values_at(call: OperatorCall, keys: np.ndarray, values: np.ndarray, positions: Term) -> Term:
    """Looks `positions` up in `values`. Both `len(values)` and -1 give the node's default."""
    call.graph.require(int(len(keys) == len(values)), "expected as many values as keys")
    word = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    default = call.attribute("default_tensor", call.attribute(f"default_{word}", _TYPES[word][1]))
    table = np.concatenate([values, np.array(default, values.dtype).reshape(1)])
    return positions.like(call.constant(table)).take(positions, 0)


def _between(call: OperatorCall, strings: list[str], integers: Sequence[int]) -> Term:
    """Maps strings to integers or the reverse, as the input's type decides."""
    x, lists = _input(call), (np.array(strings, object), np.array(integers, np.int64))
    keys, values = lists if x.dtype == STRING_CODE else reversed(lists)
    return _values_at(call, keys, values, _last_positions_in(call, keys, x))


@converts("ai.onnx.ml::CategoryMapper", as_stored=True)
def _category_mapper(call: OperatorCall) -> Term:
    return _between(call, call.attribute("cats_strings"), call.attribute("cats_int64s"))


@converts("ai.onnx.ml::LabelEncoder", as_stored=True)
def _label_encoder(call: OperatorCall) -> Term:
    if classes := call.attribute("classes_strings", None):  # The operator's first version.
        return _between(call, classes, range(len(classes)))
    keys, values = _listed(call, "keys"), _listed(call, "values")
    return _values_at(call, keys, values, positions_in(call, keys, _input(call)))


@converts("ai.onnx.ml::OneHotEncoder", as_stored=True)
def _one_hot_encoder(call: OperatorCall) -> Term:
    graph, x, categories = call.graph, _input(call), _listed(call, "cats")
    integers = x if x.dtype == STRING_CODE else x.cast(np.int64)
    found = _last_positions_in(call, categories, integers)
    if x.dtype.kind == "f":  # What a cast makes of NaN might be a category.
        found = x.apply("equal", x).choose(found, -1)
    if not call.attribute("zeros", 1):
        refuse_any(found < 0, "expected one of its categories, since zeros=0")
    columns = Term.positions(graph, len(categories))
    return found.reshape(*x.shape, 1).apply("equal", columns).cast(np.float32)
