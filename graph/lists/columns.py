"""Stores a list's items in heaps: one column for each number or array in an item."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import symbolic as sym
from ..builders import build
from ..ir import Value, constant
from ..numpy_api.creation import arange
from ..numpy_api.dispatch import Array, as_array, new_array
from ..ops.heaps import Load, Store
from ..shapes import TensorType
from ..symbolic import Int, Shape
from ..tracing.mixed import TYPES, Mixed, MixedForm, require_exact, tag_for, types_of
from ..tracing.operands import as_size, as_tensor
from ..tracing.promotion import cast, speculate
from ..tracing.recorder import graph, recorder
from ..tracing.storage import Storage
from ..tracing.tensor import NUMBER_DTYPES, Tensor

_INT64, ZERO = np.dtype(np.int64), constant(0, np.int64)


class ItemField(NamedTuple):
    """The type of one leaf of a list's items: scalars of some types, or arrays."""

    types: frozenset[type]
    dtype: np.dtype
    rank: int
    #: None if the field is ragged: each item has a shape of its own.
    shape: Shape | None

    @staticmethod
    def of(leaf: object) -> ItemField:
        value = (leaf.value if type(leaf) is Mixed else as_tensor(leaf)).value
        shape = None if sym.is_data_dependent(*value.shape) else value.shape
        return ItemField(types_of(leaf), value.dtype, value.rank, shape)

    @property
    def is_array(self) -> bool:
        return np.ndarray in self.types

    def joined(self, other: ItemField) -> ItemField | None:
        """Returns a field that can hold the values of both, or None if there is none."""
        types = self.types | other.types
        if len(types) > 1:
            if not types <= set(TYPES):
                return None
            kinds = {np.dtype(kind).kind for kind in types}
            dtype = complex if "c" in kinds else float if "f" in kinds else np.int64
            return ItemField(types, np.dtype(dtype), 0, ())
        if (self.dtype, self.rank) != (other.dtype, other.rank):
            return None
        if self.shape is None or other.shape is None:
            return self._replace(shape=None)
        is_same = graph().shapes.guard(sym.every(*map(sym.equal, self.shape, other.shape)))
        return self if is_same else self._replace(shape=None)


class Contents(NamedTuple):
    """A column's items, along the first axis of arrays. Ragged `values` are flattened."""

    values: Array
    #: For scalars of several types, their positions in `TYPES`.
    tags: Array = None
    #: For ragged arrays, their shapes.
    shapes: Array = None

    def taken(self, index: object) -> Contents:
        """Returns the items at `index`. The column must not be ragged."""
        return Contents(*(x if x is None else x[index] for x in self))

    def converted(self, old: ItemField, new: ItemField) -> Contents:
        """Returns the items of the field `old` as they are stored for the wider field `new`."""
        values, tags, shapes = self
        if len(new.types) > 1 and tags is None:
            tags = np.broadcast_to(tag_for(*old.types), values.shape)
        if old.dtype.kind in "iu" and new.dtype.kind in "fc":
            require_exact(abs(values.astype(float)).max(initial=0).value)
        if new.shape is None and old.shape is not None:
            shape = new_array(build.scalars(graph(), old.shape, (old.rank,)))
            values, shapes = values.ravel(), np.broadcast_to(shape, (values.shape[0], old.rank))
        return Contents(new_array(cast(values.value, new.dtype)), tags, shapes)


class _Heap:
    """Growing memory for items of one dtype and shape.

    If a method gets a `count`, it checks the position against that as Python checks an index.
    """

    def __init__(self, dtype: np.dtype, shape: Shape = ()) -> None:
        self._handle, self._dtype, self._shape = recorder().new_heap(), dtype, shape
        self._unit = sym.product(shape) * dtype.itemsize

    def store(self, position: Value, data: Value, *count: Value) -> None:
        graph().add_node(Store(self._unit, bool(count)), self._handle, position, *count, data)

    def load(self, position: Value, *count: Value, shape: Shape | None = None) -> Value:
        type_ = TensorType(self._dtype, self._shape if shape is None else shape)
        return graph().add(Load(self._unit, bool(count), type_), self._handle, position, *count)

    def first(self, count: Int) -> Array:
        """Returns the first `count` items as one array."""
        return new_array(self.load(ZERO, shape=(count, *self._shape)))


class HeapColumn:
    """The heaps that hold one field of a list's items."""

    def __init__(self, field: ItemField) -> None:
        self.field, self._values = field, _Heap(field.dtype, field.shape or ())
        self._tags = _Heap(_INT64) if len(field.types) > 1 else None
        if field.shape is None:
            #: Where each item starts in the values, and after them where the next one will.
            self._starts, self._shapes = _Heap(_INT64), _Heap(_INT64, (field.rank,))
            self._starts.store(ZERO, ZERO)

    def store(self, position: Value, leaf: object, *count: Value) -> None:
        """Writes one item. A ragged column can only be written at its end."""
        field = self.field
        if self._tags:
            value, tag = MixedForm(field.types, field.dtype).parts(leaf)
            self._values.store(position, value.value, *count)
            self._tags.store(position, tag.value, *count)
            return
        data = as_tensor(leaf).value
        if field.shape is not None:
            self._values.store(position, build.reshape(graph(), data, field.shape), *count)
            return
        self._values.store(start := self._starts.load(position), data)
        self._shapes.store(position, build.scalars(graph(), data.shape, (field.rank,)))
        end = build.apply(graph(), "add", start, build.scalars(graph(), [data.size]))
        self._starts.store(build.apply(graph(), "add", position, 1), end)

    def load(self, position: Value, count: Value) -> Any:
        field = self.field
        if field.shape is None:
            sizes = new_array(self._shapes.load(position, count))
            shape = tuple(_size(sizes[axis]) for axis in range(field.rank))
            return new_array(self._values.load(self._starts.load(position, count), shape=shape))
        value = self._values.load(position, count)
        if self._tags:
            return Mixed(field.types, Tensor.of(value), Tensor.of(self._tags.load(position, count)))
        [kind] = field.types
        return Tensor(Storage(value), is_scalar=not field.is_array, is_number=kind in NUMBER_DTYPES)

    def contents(self, count: Int) -> Contents:
        if self.field.shape is not None:
            return Contents(self._values.first(count), self._tags and self._tags.first(count))
        total = _size(Tensor.of(self._starts.load(build.scalars(graph(), [count]))))
        return Contents(self._values.first(total), None, self._shapes.first(count))

    def fill(self, contents: Contents, position: Value = ZERO) -> None:
        """Writes items from `position` on."""
        values, tags, shapes = contents
        if self.field.shape is None:
            start = self._starts.load(position)
            self._values.store(start, values.value)
            self._shapes.store(position, shapes.value)
            ends = shapes.prod(1).cumsum() + Tensor.of(start)
            self._starts.store(build.apply(graph(), "add", position, 1), ends.value)
            return
        self._values.store(position, values.value)
        if self._tags:
            self._tags.store(position, tags.value)


def _size(number: Tensor) -> Int:
    return sym.clamp(as_size(number, "a size"), 0, sym.SIZE_LIMIT)


def stacked(field: ItemField, contents: Contents, trailing: int = 0) -> Array:
    """Returns a column as one array.

    Ragged items must agree in shape, except in their first `trailing` axes, along which they are
    joined.
    """
    values, _, shapes = contents
    if field.shape is not None:
        return values
    agree = (shapes[:, trailing:] == shapes[:1, trailing:]).all()
    speculate(agree.value, "the arrays in a list differ in shape")
    sizes = [_size(shapes[0, axis]) for axis in range(trailing, field.rank)]
    rows = _size(shapes[:, 0].sum()) if trailing else shapes.value.shape[0]
    graph().require(sym.equal(rows * sym.product(sizes), values.value.size), "the shapes differ")
    return new_array(build.reshape(graph(), values.value, (rows, *sizes)))


def repeated(leaf: object, count: Int) -> Contents:
    """Returns the contents of a column whose `count` items all are `leaf`."""
    parts: list[Array] = [leaf.value, leaf.tag] if type(leaf) is Mixed else [as_array(leaf)]
    return Contents(*(np.broadcast_to(x, (as_array(count), *x.shape)) for x in parts))


def sorted_order(keys: Sequence[Array], reverse: bool) -> Array:
    """Returns the items' positions in the order of Python's stable sort, the first key foremost."""
    order = arange(keys[0].shape[0])[:: -1 if reverse else 1]
    for key in reversed(keys):
        speculate((key == key).all().value, "Python sorts NaN in a way of its own")
        order = order[np.argsort(key[order], kind="stable")]
    return order[:: -1 if reverse else 1]


def real_items(
    types: frozenset[type], values: np.ndarray, tags: np.ndarray | None, shapes: np.ndarray | None
) -> list[Any]:
    """Returns the Python objects for a column's `Contents`, once a run has computed them."""
    if shapes is not None:
        ends = np.cumsum([math.prod(shape) for shape in shapes.tolist()], dtype=np.int64)
        parts = zip(np.split(values, ends), shapes, strict=False)
        return [part.reshape(shape).copy() for part, shape in parts]
    if tags is not None:
        pairs = zip(map(TYPES.__getitem__, tags.tolist()), values.tolist(), strict=True)
        return [
            kind(x if issubclass(kind, complex | np.complex64) else x.real) for kind, x in pairs
        ]
    if np.ndarray in types:
        return list(map(np.array, values))
    return values.tolist() if types <= NUMBER_DTYPES.keys() else list(values)
