"""The iterables that a graph loop can run over by index, with a count that stays symbolic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError, also
from .. import symbolic as sym
from ..layout import Layout
from ..lists.items import of_one_type
from ..lists.tables import Table, TableRow
from ..lists.traced_list import TracedList
from ..numpy_api.indexing import getitem
from ..numpy_api.methods import Flat
from ..symbolic import Int
from ..tracing.integers import pinned
from ..tracing.operands import as_tensor, current
from ..tracing.recorder import graph, recorder
from ..tracing.tensor import Tensor, size_number
from .access import item_of
from .containers import OuterList
from .context import context
from .ranges import Range

_VALUE_ERROR = also(InputError, ValueError)
_MOST_UNROLLED = 32
_COUNTED = TracedList, Table, TableRow


class Steps(NamedTuple):
    """An iterable as a count and a function from an index to its item.

    A `count` of None means that it has no end.
    """

    count: Int | None  # type: ignore[assignment]
    item: Callable[[Int], Any]

    @staticmethod
    def of_list(items: Any) -> Steps:
        def item(index: Int) -> Any:
            now = current(items)
            if type(counter := now.rows if type(now) is Table else now) is TracedList:
                for lists in context().iterated[-1:]:
                    lists.append((counter, counter.size.cell_contents))
            return item_of(now, size_number(index))

        return Steps(items.length if type(items) in _COUNTED else len(items), item)

    def mapped(self, function: Callable[[Any], Any]) -> Steps:
        return Steps(self.count, lambda index: function(self.item(index)))


def as_steps(iterable: object) -> Steps | None:
    """Returns an iterable as `Steps`, or None if only Python can iterate over it."""
    if type(iterable) is Steps:
        return iterable
    if isinstance(iterable, range | Range):
        return Steps((counted := Range.of(iterable)).count, counted.item)
    if type(iterable := current(iterable)) is OuterList and (
        iterable.is_array or iterable.is_table
    ):
        iterable = iterable.traced()
    is_long = type(iterable) is list and len(iterable) > _MOST_UNROLLED
    if type(iterable) in _COUNTED or (is_long and of_one_type(iterable) is not None):
        return Steps.of_list(iterable)
    if isinstance(iterable, Flat):
        iterable = iterable.as_array()
    if isinstance(iterable, Tensor) and iterable.ndim:
        return Steps(iterable.value.shape[0], functools.partial(_row, iterable))
    if type(iterable) is np.ndarray and iterable.ndim and iterable.dtype.kind in "biufc":
        recorder().roots.append(iterable)  # No variable may hold it, but it is older than the loop.
        return Steps(len(iterable), functools.partial(_row, iterable))
    return None


def _row(array: object, index: Int) -> Any:
    array = current(array)
    is_real = isinstance(index, int) and not isinstance(array, Tensor)
    return array[index] if is_real else getitem(array, size_number(index))


def _or_listed(iterable: object) -> Steps | None:
    """Returns `Steps` for an argument of `zip`, even for a short list or a tuple.

    If a traced index cannot select from that, the loop is unrolled.
    """
    if (steps := as_steps(iterable)) is not None:
        return steps
    return Steps.of_list(iterable) if isinstance(iterable, list | tuple | OuterList) else None


def _enumerate(iterable: object, start: object = 0) -> Steps | None:
    inner = as_steps(iterable)
    return inner and Steps(inner.count, lambda i: (start + size_number(i), inner.item(i)))


def _zip(*iterables: object, strict: bool = False) -> Steps | None:
    parts = [part for part in map(_or_listed, iterables) if part]
    if len(parts) < len(iterables) or not any(map(as_steps, iterables)):
        return None
    counts = [part.count for part in parts if part.count is not None]
    with recorder().call("zip"):
        for a, b in itertools.pairwise(counts if strict else ()):
            graph().require(sym.equal(a, b), "lengths {} and {} differ", a, b, error=_VALUE_ERROR)
    count = functools.reduce(sym.minimum, counts) if counts else None
    return Steps(count, lambda index: tuple(part.item(index) for part in parts))


def _map(function: Any, *iterables: object) -> Steps | None:
    steps = _zip(*iterables)
    return steps and steps.mapped(lambda items: context().adapt(function)(*items))


def _reversed(iterable: object) -> Steps | None:
    if (inner := as_steps(iterable)) is None or (count := inner.count) is None:
        return None
    return Steps(count, lambda index: inner.item(count - 1 - index))


def _count(start: object = 0, step: object = 1) -> Steps | None:
    are_integers = all(as_tensor(number).plain_type is int for number in (start, step))
    return Steps(None, lambda index: start + size_number(index) * step) if are_integers else None


def _product(*iterables: object, repeat: int = 1) -> Steps | None:
    parts = [Range.of(x) for x in iterables * repeat if isinstance(x, range | Range)]
    if len(parts) < len(iterables) * repeat:
        return None
    strides = Layout.dense(tuple(part.count for part in parts)).strides
    pairs = list(zip(parts, strides, strict=True))
    return Steps(
        sym.product(part.count for part in parts),
        lambda index: tuple(part.item(index // stride % part.count) for part, stride in pairs),
    )


def _ndindex(*shape: object) -> Steps | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(*map(Range.make, sizes))


#: The forms of `zip` and the like that give `Steps`, by the id of the function. Each returns None
#: where Python's own iterator will do.
COMBINATORS: dict[int, Callable[..., Steps | None]] = {
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(map): _map,
    id(reversed): _reversed,
    id(itertools.count): _count,
    id(itertools.product): _product,
    id(np.ndindex): _ndindex,
}


def as_iterable(item: object) -> Any:
    """Returns `Steps` as a real iterator, which fixes their count, and all else as it is."""
    if type(item) is not Steps:
        return item
    count = None if item.count is None else pinned(item.count, "iterating in Python")
    return map(item.item, itertools.count() if count is None else range(count))
