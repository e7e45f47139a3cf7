"""Flattens arguments and results into their floats, and rebuilds them with other floats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.members import Record, has_attributes
from ...base.tree import Flattener, Tree, leaves_like, paths, unflatten
from ...errors import InputError, also
from .. import symbolic as sym
from ..builders import build
from ..conversion import objects
from ..conversion.access import use
from ..conversion.containers import OuterDict, OuterList
from ..conversion.context import is_numeric
from ..ir import Value
from ..libraries.matrices import Matrix
from ..libraries.sparse import Sparse
from ..lists.tables import Table, TableRow
from ..lists.traced_list import TracedList
from ..tracing.mixed import Mixed
from ..tracing.operands import as_tensor
from ..tracing.promotion import cast
from ..tracing.recorder import graph, refusal, users_line
from ..tracing.storage import Order, Storage
from ..tracing.tensor import Tensor
from .rules import is_inexact


def type_error(message: str) -> Exception:
    """Returns the error for a wrong call of `grad` or a relative, at the user's line."""
    return also(InputError, TypeError)(f"{users_line()}: {message}")


def private(item: Any, seen: dict[int, Any] | None = None) -> Any:
    """Deep-copies a structure and its arrays, so that a function may change them unnoticed."""
    item, seen = use(item), {} if seen is None else seen
    kind = type(item)
    if isinstance(item, OuterList) and item.is_table:
        return private(item.traced(), seen)
    if isinstance(item, OuterList | OuterDict):
        return private(item.opened(), seen)
    if (kind is np.ndarray and is_numeric(item)) or (kind is Tensor and not item.is_scalar):
        return _like(item, as_tensor(item).value)
    if kind in (TracedList, TableRow):
        return item.copy()
    if kind is Table:
        return Table(item.cells.copy(), item.length, item.width)
    if kind is Matrix:
        return Matrix(private(item.A))
    if kind is Sparse:
        return replace(item, data=private(item.data))
    if kind is dict:
        return {key: private(part, seen) for key, part in item.items()}
    if kind is list or isinstance(item, tuple):
        parts = [private(part, seen) for part in item]
        return parts if kind is list else tuple.__new__(kind, parts)
    if isinstance(item, Record) or (kind is objects.OuterObject and has_attributes(item.real)):
        if id(item) not in seen:
            seen[id(item)], attributes = objects.blank_like(item)
            vars(seen[id(item)]).update({k: private(x, seen) for k, x in attributes.items()})
        return seen[id(item)]
    return item


def _as_tensor(leaf: object) -> Tensor | None:
    """Returns the numbers of `leaf` as a traced array, or None if it is not numeric."""
    if type(leaf) is Mixed:
        return leaf.value
    if isinstance(leaf, TracedList | Table):
        form = (leaf if isinstance(leaf, TracedList) else leaf.cells).item_form()
        if form and (form.tree is not None or form.is_ragged):
            raise refusal(
                "cannot differentiate a list that a loop or a branch fills with tuples, objects "
                "or arrays of varying shape; keep numbers, or arrays of one shape, in each list"
            )
    is_number = isinstance(leaf, Tensor | TracedList | Table | Matrix) or is_numeric(leaf)
    return as_tensor(leaf) if is_number else None


def _like(leaf: Any, value: Value) -> Any:
    """Returns a stand-in of the same kind as `leaf`, with the elements of `value`."""
    if type(leaf) is Matrix:
        return Matrix(_like(leaf.A, value))
    if type(leaf) is Table:
        cells = _like(leaf.cells, build.reshape(graph(), value, [value.size]))
        return Table(cells, leaf.length, leaf.width)
    if type(leaf) is TracedList:
        [kind, *others] = form.fields[0].types if (form := leaf.item_form()) else [float]
        return TracedList.of_array(Tensor(Storage(value)), float if others else kind)
    old = leaf.value if type(leaf) is Mixed else as_tensor(leaf)
    storage = Storage(value)
    if old.ndim > 1:
        storage.order, storage.operands = Order.LIKE, (old.elements,)
    return Tensor(storage, is_scalar=old.is_scalar, is_number=old.is_number)


class _Flattener(Flattener):
    def members(self, item: Any) -> dict[Any, Any] | None:
        if isinstance(item, Record):
            self.recognise_last()
        return super().members(item)


class Structure:
    """A pytree: a number, an array, or tuples, lists, dicts and objects of those.

    `values` are its floating-point and complex leaves.
    """

    def __init__(self, item: object, name: str) -> None:
        flattener, self._name = _Flattener(), name
        self._tree, self._leaves = flattener.tree(private(item)), flattener.leaves
        tensors = enumerate(map(_as_tensor, self._leaves))
        self._floats = {n: x.value for n, x in tensors if x is not None and is_inexact(x.dtype)}
        self.values, self.is_bare = list(self._floats.values()), self._tree is None

    def require_floats(self) -> Structure:
        if not self.values:
            raise type_error(
                f"{self._name} has no floats, and only floats have derivatives; "
                "convert it with float() or .astype(float)"
            )
        return self

    def holding(self, values: Iterable[Value]) -> Any:
        """Rebuilds the structure with `values` in place of its floats."""
        made = dict(zip(self._floats, self._stand_ins(values), strict=True))
        return unflatten(self._tree, (made.get(*pair) for pair in enumerate(self._leaves)))

    def of_derivatives(self, values: Iterable[Value]) -> Any:
        """Rebuilds the structure with `values` for its floats, and None for all other leaves."""
        return self.of_items(self._stand_ins(values))

    def of_items(self, items: Iterable[object]) -> Any:
        """Rebuilds the structure with any objects for its floats, and None for other leaves."""
        made = dict(zip(self._floats, items, strict=True))
        return unflatten(self._tree, map(made.get, range(len(self._leaves))))

    def matching(self, item: object, name: str) -> list[Value]:
        """Returns the tangent or cotangent that `item` holds in the place of each float."""
        if (leaves := leaves_like(self._tree, _unlisted(private(item), self._tree))) is None:
            raise type_error(
                f"{name}: expected the structure of {self._name}, with the same nesting, "
                "lengths and keys"
            )
        names, found = list(paths(self._tree, name)), []
        for position, like in self._floats.items():
            leaf = leaves[position]
            given = as_tensor(leaf) if isinstance(leaf, list | tuple) else _as_tensor(leaf)
            if given is None or (given.dtype.kind == "c" and like.dtype.kind != "c"):
                raise type_error(
                    f"{names[position]}: expected a number or an array that converts to "
                    f"{like.dtype}, got {type(leaf).__name__ if given is None else given.dtype}"
                )
            with graph().at(f"{users_line()}: {names[position]}", [like, value := given.value]):
                fits = sym.every(
                    int(value.rank == like.rank), *map(sym.equal, value.shape, like.shape)
                )
                graph().require(fits, "expected the shape of the value that it is a derivative of")
            found.append(build.reshape(graph(), cast(value, like.dtype), like.shape))
        return found

    def _stand_ins(self, values: Iterable[Value]) -> Sequence[object]:
        return [_like(self._leaves[n], x) for n, x in zip(self._floats, values, strict=True)]


def _unlisted(item: object, tree: Tree) -> object:
    """Returns a traced list as a real one, where `tree` expects a tuple or a short list."""
    is_expected = tree is not None and getattr(tree, "kind", None) in (list, tuple)
    return list(item) if is_expected and type(item) is TracedList else item
