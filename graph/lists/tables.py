"""Stand-ins for a list of lists of numbers, whose rows are equally long and lie in one heap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from ...base.members import Holder
from .. import symbolic as sym
from ..builders import build
from ..numpy_api.dispatch import Array, as_array
from ..symbolic import Int
from ..tracing.operands import as_size, current
from ..tracing.recorder import TraceScope, graph, recorder, refusal
from ..tracing.tensor import Tensor, size_number
from .items import form_of, of_one_type
from .traced_list import TracedList, as_position, at_home, promote, replace

_UNEVEN = "a list of lists that is filled or indexed at run time needs distinct rows of one length"
# A row of at most this many items, such as a point, is stored with a column for each.
_MOST_FIELDS = 8


class _ListView(Holder):
    """The stand-in for a list whose items lie in another, flat traced list."""

    plain_type, is_list = list, True
    methods: tuple[str, ...]
    length: Int
    __hash__ = None  # type: ignore[assignment]

    def held(self) -> Iterable[object]:
        return ()

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def _checked(self, index: object) -> Int:
        with recorder().call("an item of a list"):
            position = as_size(Tensor.of(as_position(index)), "an index")
            return build.checked_index(graph(), position, self.length)

    def __len__(self) -> int:
        return len(TracedList(self.length, None))

    def __iter__(self) -> Iterator[Any]:
        return recorder().unrolled(map(self.__getitem__, range(len(self))))

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise refusal("this use of a list of lists has no native form; use a 2-D array")

    __iadd__ = __imul__ = __delitem__ = __reduce_ex__ = _refuse
    __mul__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Table(_ListView):
    """The stand-in for a list of equally long lists of numbers, which `cells` holds row by row."""

    methods = ("append",)
    __eq__ = __ne__ = __setitem__ = __add__ = __radd__ = _ListView._refuse

    def __init__(self, cells: TracedList, count: Int, width: Int) -> None:
        self.cells, self.width = cells, width
        #: A list with an item for each row, whose length is the table's.
        self.rows = TracedList(count, None)
        #: The `OuterList`, if the table is a list from outside.
        self.outer: Any = None

    @property
    def length(self) -> Int:  # type: ignore[override]
        return self.rows.length

    def __getitem__(self, index: object) -> TableRow:
        if isinstance(index, slice):
            self._refuse()
        return TableRow(self, self._checked(index))

    def append(self, row: object) -> None:
        """Appends a row. From now on, whatever holds `row` holds a view of the table."""
        trace, row = recorder(), current(row)
        fits = sym.equal(width_of(row), self.width)
        home = row.scope if type(row) is TracedList else trace.scopes[trace.home_of(row)]
        if self.outer or home is not trace.scopes[-1] or not graph().shapes.guard(fits):
            raise refusal(_UNEVEN)
        position = self.length
        self.cells.extend(row if type(row) is TracedList else TracedList.of_items(row))
        self.rows.grow(1)
        (replace if type(row) is TracedList else promote)(row, TableRow(self, position))

    def as_array(self) -> Array:
        self.cells.require_items()
        return self.cells.as_array().reshape(as_array(self.length), as_array(self.width))


class TableRow(_ListView):
    """The stand-in for one row of a `Table`. A write to it changes the table."""

    methods = "copy", "count", "index"

    def __init__(self, table: Table, position: Int) -> None:
        self._cells, self.length = table.cells, table.width
        self._start, self._scope = position * table.width, recorder().scopes[-1]

    def _cell(self, position: Int) -> Any:
        if self._scope not in recorder().scopes and sym.is_data_dependent(self._start):
            raise refusal("a branch or loop decides which row of a list of lists this is")
        return size_number(self._start + position)

    def __getitem__(self, index: object) -> Any:
        if isinstance(index, slice):
            return self.copy()[index]
        return self._cells[self._cell(self._checked(index))]

    def __setitem__(self, index: object, value: object) -> None:
        if isinstance(index, slice):
            self._refuse()
        self._cells[self._cell(self._checked(index))] = value

    def copy(self) -> TracedList:
        return self._cells.taken(slice(self._cell(0), self._cell(self.length)))

    def count(self, item: object) -> Any:
        return self.copy().count(item)

    def index(self, item: object) -> Any:
        return self.copy().index(item)

    def as_array(self) -> Array:
        return self.copy().as_array()

    def __add__(self, other: object) -> Any:
        return self.copy() + other

    def __radd__(self, other: object) -> Any:
        return other + self.copy()

    def __eq__(self, other: object) -> Any:
        return self.copy() == (other.copy() if type(other) is TableRow else other)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.copy().__array_ufunc__(
            ufunc, method, *(x.as_array() if x is self else x for x in inputs), **options
        )


def width_of(row: object) -> Int:
    """Returns the length of a list, or refuses if it cannot be a row of a table."""
    if type(row) is TracedList and not row.outer:
        form, width = row.item_form(), row.length
    elif type(row) is list:
        form, width = None if of_one_type(row) is not None else form_of(row), len(row)
    else:
        raise refusal(_UNEVEN)
    if (form and (form.tree is not None or form.has_arrays)) or sym.is_data_dependent(width):
        raise refusal(_UNEVEN)
    return width


def is_table(items: list[Any], coming: Iterable[Any]) -> bool:
    """Whether a list should be promoted to a `Table`, given the items `coming` that it will get."""
    first = current(next(iter([*items[:1], *coming]), None))
    is_listed = type(first) is list and (bool(items and not coming) or len(first) > _MOST_FIELDS)
    return is_listed or type(first) is TracedList


def promoted_table(items: list[Any], home: TraceScope, *coming: object) -> Table:
    """Promotes a list of lists that the traced code has made, and returns its `Table`."""
    width = width_of(current([*items, *coming][0]))

    def make() -> None:
        table = Table(TracedList(), 0, width)
        for row in recorder().unrolled(items):
            table.append(row)
        promote(items, table)

    at_home(home, make)
    return current(items)


def real_rows(cells: list[Any], count: int, width: int) -> list[list[Any]]:
    return [cells[row * width : (row + 1) * width] for row in range(count)]


def refill(rows: list[list[Any]], cells: list[Any]) -> None:
    """Writes a run's flat `cells` back into the real rows, in place."""
    for row, items in zip(rows, real_rows(cells, len(rows), len(rows[0])), strict=True):
        row[:] = items
