"""Traces comprehensions, and built-ins such as `sum` that consume an iterable, as loops."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...base.members import Holder
from ...errors import InputError, also
from ..lists.columns import sorted_order
from ..lists.tables import Table, TableRow
from ..lists.traced_list import TracedList
from ..tracing.operands import as_tensor, current, holds_traced
from ..tracing.recorder import graph_break, refusal
from ..tracing.tensor import Tensor
from .access import use
from .conditionals import choose, compare, is_, not_, truth
from .containers import OuterList, call_list_method, traced_list
from .context import Hook, context
from .iterables import Steps
from .iteration import for_statement
from .overloads import always
from .ranges import Range
from .variables import read

_Take = Callable[[Any], Any]


class Producer(Holder):
    """A generator expression that a call consumes at once.

    `function(first, take)` loops over `first`, the outermost iterable, and passes each item to
    `take`.
    """

    def __init__(self, function: Callable[[Any, Hook], None], first: Any) -> None:
        self.function, self.first = function, first

    def held(self) -> Iterable[object]:
        return ()

    def __iter__(self) -> Any:
        raise graph_break("a generator expression goes to a function that may keep it; pass a list")


def fold(items: object, take: _Take) -> None:
    """Traces a loop that passes each item to `take`, until that returns true.

    The loop carries the variables in the closure of `take`, as it does the user's.
    """
    trace, stops = context(), False

    def body(item: object) -> None:
        nonlocal stops
        stops = truth(take(read(item)))

    depth = len(trace.roots)
    trace.roots.append(body)
    try:
        if type(items) is Producer:
            items.function(items.first, Hook(take))
        else:
            for_statement(items, lambda: stops, body, lambda: None)
    finally:
        del trace.roots[depth:]


def listed(items: object) -> Any:
    """Traces a list comprehension, or `list(items)`."""
    made: list[Any] = []
    _extend(made, items)
    return current(made)


def _extend(target: object, items: object) -> None:
    fold(items, lambda item: call_list_method(current(target), "append", item))


def _is_loop(items: object) -> bool:
    """Whether the iterable needs a graph loop, since iterating in Python would fix its length."""
    return isinstance(items, Producer | Steps | TracedList | Range | Table | TableRow) or (
        type(items) is OuterList and items.is_array
    )


def _whole(items: object) -> Any:
    """Returns an iterable as a traced list, or as it is if its items are few or are views."""
    if isinstance(items, Range):
        return TracedList.of_array(items.as_array(), int)
    if isinstance(items, Tensor) and items.ndim == 1 and not isinstance(items.value.size, int):
        return TracedList.of_array(items, items.dtype.type)
    if type(items) is OuterList and items.is_array:
        return items.traced()
    if type(items) is TableRow:
        return items.copy()
    return listed(items) if isinstance(items, Producer | Steps) else items


@always(list)
def _list(*args: Any) -> Any:
    if len(args) != 1:
        return NotImplemented
    items = _whole(args[0])
    if type(items) is not TracedList:
        return list(items)
    return items.copy() if items is current(args[0]) else items


def _taking_a_list(function: Callable[..., Any]) -> None:
    """Registers an overload of `function` that first makes a list of a generator expression."""

    def overload(items: object = (), /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(items, Producer | Steps):
            return NotImplemented
        return context().adapt(function)(listed(items), *args, **kwargs)

    always(function)(overload)


for _function in tuple, set, frozenset, dict:
    _taking_a_list(_function)


@always(np.fromiter)
def _fromiter(iter: Any, dtype: Any, count: Any = -1) -> Any:
    if not _is_loop(iter) or np.dtype(dtype).shape:
        return NotImplemented
    items = _whole(iter)
    array = items.scalars() if type(items) is TracedList else as_tensor(items)
    # NumPy checks each number that might not fit, and with a count takes no more than that.
    is_rounded = array.dtype.kind == np.dtype(dtype).kind == "f"
    if not (is_rounded or np.can_cast(array.dtype, dtype)):
        raise refusal(f"np.fromiter has no native form from {array.dtype} to {np.dtype(dtype)}")
    return array.astype(dtype).reshape(count)


@always(sum)
def _sum(items: Any, start: Any = 0) -> Any:
    if isinstance(items, Range):
        return start + items.as_array().sum().item()
    if isinstance(items, Tensor) and items.ndim:
        first = as_tensor(start)
        dtype = np.result_type(first.plain_type() if first.is_number else first.dtype, items.dtype)
        return choose(items.shape[0], lambda: start + items.sum(0, dtype), lambda: start)
    if not _is_loop(items):
        return sum(list(map(read, context().unrolled(items))), start)
    return _reduced(operator.add, items, sum([], start))


@always(math.prod)
def _prod(items: object, *, start: object = 1) -> Any:
    if isinstance(items, Tensor) and items.ndim:
        dtype = np.result_type(items.dtype, 1)
        return choose(items.shape[0], lambda: start * items.prod(0, dtype), lambda: start)
    return _reduced(operator.mul, items, start)


def _reduced(combine: Callable[[Any, Any], Any], items: object, total: object) -> Any:
    def take(item: object) -> None:
        nonlocal total
        total = combine(read(total), item)

    fold(items, take)
    return read(total)


def _extreme(beats: str, reduce: Any, *args: Any, **options: Any) -> Any:
    """Traces `min` or `max`. `beats` names the comparison, and `reduce` is NumPy's form.

    As in Python, the first of equal items wins, and NaN only if it comes first.
    """
    items, key = args[0] if len(args) == 1 else args, options.get("key")
    if options.keys() - {"key", "default"} or (len(args) > 1 and "default" in options):
        raise TypeError("min() and max() take only key=, and with one iterable default=")
    if isinstance(items, Range) and not options:
        return reduce(items.as_array()).item()
    if isinstance(items, Tensor) and items.ndim == 1 and not options:
        return np.where(np.isnan(items[0]), items[0], reduce(items))[()]
    best: Any = None

    def take(item: object) -> None:
        new = (item,) if key is None else (key(item), item)

        def keep() -> None:
            nonlocal best
            best = new

        def compete() -> None:
            choose(compare(beats, new[0], read(best)[0]), keep, lambda: None)

        choose(is_(best, None), keep, compete)

    def without_items() -> Any:
        if "default" not in options:
            raise also(InputError, ValueError)("min() and max() need at least one item")
        return options["default"]

    fold(use(items), take)
    return choose(is_(best, None), without_items, lambda: read(best)[-1])


always(min)(lambda *args, **options: _extreme("lt", np.nanmin, *args, **options))
always(max)(lambda *args, **options: _extreme("gt", np.nanmax, *args, **options))


def _quantifier(is_all: bool, items: object) -> Any:
    """Traces `all` or `any`."""
    if isinstance(items, Tensor) and items.ndim == 1:
        return (items.all() if is_all else items.any()).item()
    is_decided = False

    def take(item: object) -> Any:
        nonlocal is_decided
        return (is_decided := not_(item) if is_all else truth(item))

    fold(use(items), take)
    return not_(is_decided) if is_all else is_decided


always(all)(lambda items: _quantifier(True, items))
always(any)(lambda items: _quantifier(False, items))


@always(next)
def _next(items: object, *default: object) -> Any:
    if type(items) is not Producer:
        return NotImplemented
    found: Any = None

    def take(item: object) -> bool:
        nonlocal found
        found = (item,)
        return True

    def without_items() -> Any:
        if not default:
            raise also(InputError, StopIteration)("the generator has no item")
        return default[0]

    fold(items, take)
    return choose(is_(found, None), without_items, lambda: read(found)[0])


@always(sorted)
def _sorted(items: object, /, **options: Any) -> Any:
    made = _list(items)
    sort(made, **options)
    return current(made)


def sort(items: Any, *, key: Any = None, reverse: Any = False) -> None:
    """Traces `list.sort`, which is stable."""
    items = items.traced() if type(items) is OuterList else items
    if type(items) in (Table, TableRow):
        raise refusal("a list of lists, or a row of one, is sorted in place; use a 2-D array")
    keys = items if key is None else listed(Steps.of_list(items).mapped(context().adapt(key)))
    if not holds_traced(keys) or (type(keys) is list and len(keys) < 2):
        order = sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)
        items[:] = [items[position] for position in order]
        return
    keys = TracedList.of_items(keys) if type(keys) is list else keys
    if (form := keys.item_form()) is None:
        return
    is_plain = not (form.has_arrays or form.has_containers)
    if not is_plain or any(field.dtype.kind == "c" for field in form.fields):
        raise refusal("the keys of a sort are neither real numbers nor tuples of them")
    order = sorted_order([contents.values for contents in keys.contents()], bool(reverse))
    as_traced(items).rearrange(order)


@always(copy.copy)
def _copy(item: object) -> Any:
    if isinstance(item, Holder) and getattr(item, "plain_type", None) in (list, dict):
        return call_list_method(item, "copy")
    return item.copy("K") if isinstance(item, Tensor) else NotImplemented


def call_method(owner: object, name: str, *args: Any, **kwargs: Any) -> Any:
    """Traces a call of a list's method, whether the list is real, traced or from outside."""
    if name == "sort":
        return sort(current(owner), *args, **kwargs)
    if name == "extend" and len(args) == 1:
        args = (_whole(args[0]),)
    return call_list_method(current(owner), name, *args, **kwargs)


def as_traced(items: object) -> TracedList:
    """Returns the traced list that stands for a list from now on."""
    if type(items) is OuterList:
        return items.traced()
    return items if type(items) is TracedList else traced_list(items)
