"""The stand-in for a list that lies in heaps, and the promotion of a real list to one.

A heap holds a copy of each array. So an array in a list cannot be written any more, and a list
whose arrays Python would share with others cannot leave its region.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType
from typing import Any, NoReturn

import numpy as np

from ...base.members import MISSING, Holder
from ...base.tree import unflatten
from ...errors import InputError, also
from .. import symbolic as sym
from ..builders import build
from ..ir import Value
from ..numpy_api.dispatch import Array, as_array
from ..numpy_api.operators import as_number
from ..symbolic import Int
from ..tracing.integers import pinned
from ..tracing.mixed import TYPES, Mixed
from ..tracing.operands import as_size, as_tensor, current
from ..tracing.promotion import converted, require_true, speculate
from ..tracing.recorder import NeedsPythonError, TraceAgain, TraceScope, graph, recorder, refusal
from ..tracing.storage import LISTED, NOWHERE, ListedArrays, Storage
from ..tracing.tensor import Tensor, size_number
from .columns import Contents, HeapColumn, ItemField, repeated, stacked
from .items import Item, ItemForm, form_of, of_one_type

# Python's own code gets a list item by item, and each length is then a variant.
_MOST_UNROLLED = 256
_VALUE_ERROR = also(InputError, ValueError)


class _Moved(Holder):
    """The one item left in a promoted list, so that code without hooks cannot use it unnoticed."""

    def held(self) -> Iterable[object]:
        return ()

    def __eq__(self, other: object) -> NoReturn:
        raise refusal("a list that is filled at run time is compared inside another container")


class TracedList(Holder):
    """The stand-in for a list whose items lie in heaps, and whose length a run may decide."""

    plain_type, is_list = list, True
    methods = "append", "clear", "copy", "count", "extend", "index", "pop", "reverse"
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, count: Int = 0, fill: Any = MISSING) -> None:
        """With a `fill`, the list is `[fill] * count`, and needs no heap until it is changed."""
        self.scope, self.fill = recorder().scopes[-1], fill
        #: The length. It is a variable, which branches and loops carry like any other.
        self.size = CellType(size_number(count))
        self.form: ItemForm | None = None
        self._columns: list[HeapColumn] = []
        #: The objects that the list began with, for as long as they are still its first items.
        self.firsts: list[Any] = []
        #: Whether an item may have been replaced or removed.
        self.is_rearranged = False
        self.arrays = ListedArrays(self.scope)
        #: The storage of the last item if that is a whole array, and the length after it was
        #: appended.
        self.last: tuple[Any, Any] = None, None
        #: For a list from outside: its `OuterList`, and the length that it came with.
        self.outer: tuple[Any, Any] | None = None
        recorder().lists.append(self)

    @staticmethod
    def of_contents(form: ItemForm, contents: Sequence[Contents], count: Int) -> TracedList:
        made = TracedList(count)
        made._set(form, contents)
        return made

    @staticmethod
    def of_array(array: Array, kind: type) -> TracedList:
        """Returns a list of copies of an array's rows, or of its elements as type `kind`."""
        count, *shape = array.value.shape
        dtype = array.dtype if kind is np.ndarray else np.dtype(kind)
        form = ItemForm(None, (ItemField(frozenset([kind]), dtype, len(shape), tuple(shape)),))
        return TracedList.of_contents(form, [Contents(array.astype(dtype))], count)

    @staticmethod
    def of_items(items: Sequence[Any], wanted: ItemForm | None = None) -> TracedList:
        """Returns a list of `items`, with room for later items of the form `wanted`."""
        if (array := of_one_type(items)) is not None:
            made = TracedList.of_array(as_tensor(array), type(items[0]))
            made._reform(wanted)
            return made
        made, form = TracedList(), form_of(items)
        made._reform(form.joined(wanted) if form else wanted)
        for item in recorder().unrolled(items):
            made._put(made._count, Item(item), is_first=True)
            made.grow(1)
        made.firsts = list(items)
        return made

    def held(self) -> Iterable[object]:
        return self.size, self.fill

    @property
    def is_visible(self) -> bool:
        return self.scope in recorder().scopes

    @property
    def length(self) -> Int:
        if type(size := self._size) is int:
            return size
        return sym.clamp(as_size(size, "a length"), 0, sym.SIZE_LIMIT)

    @property
    def _size(self) -> Any:
        if not self.is_visible:
            raise refusal("a branch or loop decides which list this is")
        if self.arrays.is_stale:
            raise refusal(LISTED)
        return self.size.cell_contents

    @property
    def _count(self) -> Value:
        return as_tensor(self._size).value

    def grow(self, more: object) -> None:
        if type(self._size) is type(more) is int:
            self.size.cell_contents += more
        else:
            total = build.apply(graph(), "add", self._count, as_tensor(more).value)
            self.size.cell_contents = Tensor.of(total, is_number=True)

    def contents(self) -> list[Contents]:
        count = self.length
        if self.fill is MISSING:
            return [column.contents(count) for column in self._columns]
        return [repeated(leaf, count) for leaf in Item(self.fill).leaves]

    def item_form(self) -> ItemForm | None:
        return self.form if self.fill is MISSING else Item(self.fill).form

    def _set(self, form: ItemForm, contents: Sequence[Contents]) -> None:
        self.form, self._columns, self.fill = form, list(map(HeapColumn, form.fields)), MISSING
        for column, items in zip(self._columns, contents, strict=False):
            column.fill(items)

    def _reform(self, wanted: ItemForm | None) -> None:
        """Moves the items into columns that can hold those of `wanted` too."""
        old = self.item_form()
        if (new := old.joined(wanted) if old else wanted) and new != self.form:
            if self.fill is not MISSING and old and (old.has_arrays or old.has_containers):
                raise refusal(
                    "a list made as [item] * n shares one item and is changed; use a loop"
                )
            fields = (old.fields if old else (), new.fields)
            self._set(new, list(map(Contents.converted, self.contents(), *fields)))

    def _make_room(self, wanted: ItemForm | None) -> None:
        """Widens the columns for items of the form `wanted`, ahead of any open branch or loop."""
        old = self.item_form()
        if (old.joined(wanted) if old else wanted) != self.form:
            at_home(self.scope, functools.partial(self._reform, wanted))

    def _rearrange(self) -> None:
        """Notes that items are being replaced, removed or reordered."""
        self.arrays.shares |= bool(
            self.form and self.form.has_arrays and (self.firsts or self.last[0])
        )
        self.is_rearranged, self.firsts = True, []

    def _put(self, position: Value, item: Item, *count: Value, is_first: bool = False) -> None:
        containers = [] if is_first else item.containers
        if containers and any(map(recorder().snapshot().__contains__, containers)):
            raise refusal("a list gets a list or dict that may change later; append a copy")
        for column, leaf in zip(self._columns, item.leaves, strict=True):
            if column.field.is_array:
                self._take(leaf.storage, is_first)
            column.store(position, leaf, *count)

    def _take(self, storage: Storage, is_first: bool) -> None:
        """Notes that the list gets a copy of an array, and whether Python would share it."""
        trace, entry = recorder(), storage.entry
        is_next = entry == (self.arrays, NOWHERE) and storage.scope is trace.scopes[-1]
        self.arrays.mark("has_firsts", is_first)
        self.arrays.mark("shares", not (is_first or is_next or storage.is_new()))
        trace.undoing.append(functools.partial(setattr, storage, "entry", entry))
        storage.entry = None
        storage.enlist({self.arrays: not is_first})

    def append(self, item: object) -> None:
        with recorder().call("append"):
            self._make_room((parts := Item(item)).form)
            self._put(self._count, parts)
            self.grow(1)
        is_whole = parts.form.tree is None and parts.form.has_arrays
        is_whole = is_whole and not parts.leaves[0].elements.views
        self.last = (parts.leaves[0].storage, self._size) if is_whole else (None, None)

    def extend(self, items: object) -> None:
        if isinstance(items, Tensor) and items.ndim == 1:
            items = TracedList.of_array(items, items.dtype.type)
        if type(items := current(items)) is not TracedList:
            for item in list(recorder().unrolled(items)):
                self.append(item)
        elif form := items.item_form():
            with recorder().call("extend"):
                self._make_room(form)
                more, contents = items._size, items.contents()
                for column, field, part in zip(self._columns, form.fields, contents, strict=True):
                    column.fill(part.converted(field, column.field), self._count)
                self.grow(more)
            self._share_with(items)

    def _share_with(self, source: TracedList) -> None:
        """Notes that the list has taken items from `source`, which keeps them too."""
        form = source.item_form()
        if form and (form.has_arrays or form.has_containers):
            self.arrays.shares = source.arrays.has_given = True
            source._enlist_fill()

    def _enlist_fill(self) -> None:
        for leaf in Item(self.fill).leaves if self.fill is not MISSING else ():
            if isinstance(leaf, Tensor) and not leaf.is_scalar:
                leaf.storage.enlist({self.arrays: False})

    def __getitem__(self, index: object) -> Any:
        with recorder().call("an item of a list"):
            if isinstance(index, slice):
                return self.taken(index)
            position = as_position(index)
            if self.fill is not MISSING:
                build.checked_index(graph(), as_size(Tensor.of(position), "an index"), self.length)
                return self.fill
            if self.form is None:
                raise also(InputError, IndexError)("list index out of range")
            if self.form.has_containers:
                raise refusal(
                    "an item of a list filled at run time holds a list or dict; use tuples"
                )
            leaves = [column.load(position, self._count) for column in self._columns]
        for leaf in leaves:
            if isinstance(leaf, Tensor) and not leaf.is_scalar:
                self.arrays.mark("has_given")
                leaf.storage.enlist({self.arrays: True})
        return unflatten(self.form.tree, iter(leaves))

    def __setitem__(self, index: object, value: object) -> None:
        if self.fill is None and not self.outer and not sym.is_data_dependent(self.length):
            at_home(self.scope, self._become_real)
            current(self)[index] = value
            return
        with recorder().call("setting an item of a list"):
            position, item = as_position(index), Item(value)
            self._make_room(item.form)
            if self.form and self.form.is_ragged:
                raise refusal("an item is replaced in a list of arrays of several shapes")
            self._rearrange()
            self._put(position, item, self._count)

    def _become_real(self) -> None:
        replace(self, list(self))

    def pop(self, index: object = -1) -> Any:
        item = self[index]
        self._make_room(None)
        self._rearrange()
        if not (type(index) is int and index == -1):
            start = as_number(Tensor.of(as_position(index))) % size_number(self.length)
            rest = self._taken(slice(start + 1, None))
            for column, items in zip(self._columns, rest, strict=True):
                column.fill(items, start.value)
        self.grow(-1)
        return item

    def clear(self) -> None:
        self._rearrange()
        self.grow(-self._size)

    def _taken(self, index: object) -> list[Contents]:
        if (form := self.item_form()) and form.is_ragged:
            raise refusal("a list of arrays of several shapes is sliced or put in another order")
        return [contents.taken(index) for contents in self.contents()]

    def taken(self, index: object) -> TracedList:
        """Returns a new list of the items at a slice, or at an array of positions."""
        if (form := self.item_form()) is None:
            return TracedList()
        contents = self._taken(index)
        made = TracedList.of_contents(form, contents, contents[0].values.value.shape[0])
        made._share_with(self)
        return made

    def rearrange(self, index: object) -> None:
        """Reorders the items by a slice or an array of positions, which must name each once."""
        self._make_room(None)
        self._rearrange()
        for column, contents in zip(self._columns, self._taken(index), strict=True):
            column.fill(contents)

    def reverse(self) -> None:
        self.rearrange(slice(None, None, -1))

    def copy(self) -> TracedList:
        (made := TracedList()).extend(self)
        return made

    def __iadd__(self, other: object) -> TracedList:
        self.extend(other)
        return self

    def __add__(self, other: object) -> Any:
        return self.copy().__iadd__(other) if _is_list(other) else NotImplemented

    def __radd__(self, other: object) -> Any:
        return TracedList().__iadd__(other).__iadd__(self) if _is_list(other) else NotImplemented

    def __mul__(self, times: Any) -> Any:
        return list(self) * times

    __rmul__ = __mul__

    def __eq__(self, other: object) -> Any:
        if type(other) is list and not other:
            return self._size == 0
        return list(self) == (list(other) if type(other) is TracedList else other)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise refusal("a deep copy of a list that is filled at run time has no native form")

    def __len__(self) -> int:
        count = pinned(self.length, "Python's use of a list", "loop over it with a for statement")
        if count > _MOST_UNROLLED:
            raise refusal("a list is too long to unroll; loop over it with a for statement")
        return count

    def __iter__(self) -> Iterator[Any]:
        return recorder().unrolled(map(self.__getitem__, range(len(self))))

    def scalars(self) -> Array:
        """Returns the items, which must be scalars, as an array whose dtype holds each exactly."""
        if (form := self.item_form()) is None:
            return as_array(np.zeros(0))
        if form.tree is not None or form.has_arrays:
            raise refusal("searching a list of tuples or arrays has no native form")
        return self.contents()[0].values

    def matches(self, item: object) -> Array:
        """Returns a mask of the items that Python finds equal to a scalar."""
        items, item = self.scalars(), item.value if type(item) is Mixed else as_array(item)
        if item.ndim:
            raise refusal("searching a list for an array has no native form")
        speculate((item == item).value, "Python finds NaN in a list only if it is the same object")
        return items == item

    def count(self, item: object) -> Any:
        return np.count_nonzero(self.matches(item)).item()

    def index(self, item: object) -> Any:
        found = self.matches(item)
        require_true(found.any().value, "the item is not in the list", _VALUE_ERROR)
        return found.argmax().item()

    def as_array(self) -> Array:
        if (form := self.item_form()) is None:
            return as_array(np.zeros(0))
        contents = self.contents()
        dtype = _common_dtype(form, contents)
        if form.tree is not None or form.has_arrays or dtype != np.float64:
            self.require_items()
        arrays = [x.astype(dtype) for x in map(stacked, form.fields, contents)]
        whole = as_array(unflatten(form.tree, iter(arrays)))
        return np.moveaxis(whole, whole.ndim - arrays[0].ndim, 0).copy()

    def item_rank(self) -> int:
        form = self.item_form()
        return form.fields[0].rank if form and form.tree is None else self.as_array().ndim - 1

    def joined(self) -> Array | None:
        """Returns the arrays joined along their first axis if they are ragged, or else None."""
        form = self.item_form()
        if not (form and form.is_ragged and form.tree is None):
            return None
        self.require_items()
        return stacked(form.fields[0], self.contents()[0], trailing=1)

    def require_items(self) -> None:
        """Adds a check that leaves a run to Python if the list is empty."""
        problem = "the list is empty, and so NumPy gives it another dtype or shape"
        graph().require(sym.less(0, self.length), problem, error=NeedsPythonError)
        recorder().relies_on_python = True

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(
            *(x.as_array() if x is self else x for x in inputs), **options
        )


def as_position(index: object) -> Value:
    index = as_tensor(index.as_index() if type(index) is Mixed else index)
    if index.ndim or not issubclass(index.plain_type, int | np.integer):
        raise TypeError("list indices must be integers or slices")
    return converted(index, np.int64)


def _is_list(item: object) -> bool:
    return getattr(item, "plain_type", type(item)) is list


def _common_dtype(form: ItemForm, contents: Sequence[Contents]) -> np.dtype:
    """Returns the dtype of `np.array` of the list.

    If that needs an item of some type, a run in which there is none is left to Python.
    """
    mixed = [
        (x.types, c.tags) for x, c in zip(form.fields, contents, strict=True) if c.tags is not None
    ]
    certain = [field.dtype for field in form.fields if len(field.types) == 1]
    dtype = np.result_type(*certain, *(kind for types, _ in mixed for kind in types))
    found: Array = as_array(False)
    for types, tags in mixed:
        deciding = [kind for kind in types if np.result_type(*certain, kind) == dtype]
        if len(deciding) == len(types):
            return dtype
        for kind in sorted(deciding, key=TYPES.index):
            found = found | (tags == TYPES.index(kind)).any()
    if mixed:
        speculate(found.value, f"no item of the list is a {dtype}")
    return dtype


def at_home(home: TraceScope, action: Callable[[], None]) -> None:
    """Runs `action` in the scope `home` that made a list.

    If a branch or loop is open inside that, the action runs ahead of it and its body is traced
    again.
    """
    if inner := (scopes := recorder().scopes)[scopes.index(home) + 1 :]:
        assert inner[0].snapshot is not None
        raise TraceAgain(inner[0].snapshot, action)
    action()


def replace(item: object, stand_in: object) -> None:
    """Has the hooks hand out `stand_in` for a list from now on."""
    trace = recorder()
    trace.promoted[id(item)] = item, stand_in
    trace.undoing.append(functools.partial(trace.promoted.pop, id(item)))


def promote(items: list[Any], stand_in: object) -> None:
    """Has the hooks hand out `stand_in` for a real list, and empties that of its items."""
    replace(items, stand_in)
    recorder().undoing.append(functools.partial(items.__setitem__, slice(None), list(items)))
    items[:] = [_Moved()]


def promoted(items: list[Any], home: TraceScope, *coming: object) -> TracedList:
    """Promotes a list that the traced code has made, with room for the items `coming`."""
    trace, wanted = recorder(), form_of(coming)
    inner = trace.scopes[trace.scopes.index(home) + 1 :]
    if inner and all(scope.snapshot and scope.snapshot.is_avoidable for scope in inner):
        raise refusal("a list changes in a branch or loop that can be resolved while compiling")
    if of_one_type(items) is None and (form := form_of(items)):
        form.joined(wanted)
    at_home(home, lambda: promote(items, TracedList.of_items(list(items), wanted)))
    return current(items)


def promoted_with(item: object, home: TraceScope, make: Callable[[], Any]) -> Any:
    """Replaces the stand-in of a list from outside by `make()`, and returns the new one."""
    at_home(home, lambda: replace(item, make()))
    return current(item)
