"""Reads and writes of variables, items and attributes in converted code."""

from __future__ import annotations

import builtins
import io
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ...members import MISSING, UNKEYED, Member, contents, has_attributes
from .. import symbolic as sym
from ..numpy_api import creation, indexing, joining
from ..numpy_api.methods import set_attribute
from ..numpy_api.operators import as_number
from ..tracing.active import Restart
from ..tracing.integers import integer, pinned
from ..tracing.operands import CAPTURED, as_target, as_tensor, current, holds_traced
from ..tracing.recorder import graph, refusal
from ..tracing.snapshot import owner_of
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from .context import context, is_numeric
from .iterables import Range
from .variables import read

#: Methods of containers that only add to one, and others that change it.
_ADDING = {"append", "appendleft", "extend", "add"}
_CHANGING = (
    _ADDING
    | {"insert", "pop", "popleft", "popitem", "remove", "discard", "clear"}
    | {*("update", "setdefault", "sort", "reverse")}
)
_PLAIN = {Tensor, *NUMBER_DTYPES, str, type(None), ModuleType}


def use(value: Any) -> Any:
    """Like `read`, for a value that goes where no hook sees what is done with it."""
    if type(value) in _PLAIN or type(value := read(value)) in _PLAIN:
        return value
    trace = context()
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        if id(value) in trace.outer:
            raise refusal("an iterator from outside would be read only once; pass what it gives")
        if trace.is_older(value) and not trace.is_declared:
            raise refusal("a branch or loop of the graph cannot take from an older iterator")
    trace.expose(value)
    return value


def enter(variables: FunctionType) -> None:
    trace, cells = context(), variables.__closure__ or ()
    trace.own_cells |= {id(cell): cell for cell in cells}
    trace.roots.append(cells)


def unpack(value: Any, pattern: tuple[Any, ...] | None) -> Any:
    """`a, b = value`. The statement says how long an array must be, so no guard is needed.

    `pattern` has the like for each target, or None for one that takes its value whole.
    """
    if pattern is None:
        return value
    if isinstance(value := use(value), Tensor) and value.ndim:
        with context().call("unpacking", [value.value]):
            size, count = value.value.shape[0], len(pattern)
            graph().require(sym.equal(size, count), "expected {} values, got {}", count, size)
        value = [value[index] for index in range(count)]
    fits = isinstance(value, tuple | list) and len(value) == len(pattern)
    return list(map(unpack, value, pattern)) if fits else value


class _Proxy:
    """Stands for an object in one expression, so that Python's syntax reaches a hook."""

    __slots__ = ("_is_watched", "_target")

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_is_watched", True)


def _parts(proxy: _Proxy) -> tuple[Any, bool]:
    return object.__getattribute__(proxy, "_target"), object.__getattribute__(proxy, "_is_watched")


def updating(proxy: _Proxy) -> _Proxy:
    """For the target of `+=` and its kin."""
    twin = type(proxy)(_parts(proxy)[0])
    object.__setattr__(twin, "_is_watched", False)
    return twin


class Outer(_Proxy):
    """A function's globals and free variables, as attributes."""

    def __getattribute__(self, name: str) -> Any:
        function, is_watched = _parts(self)
        member, trace = _member(function, name), context()
        if id(member.holder) in trace.own_cells:
            value = member.get()
        elif member.key and name not in function.__globals__ and hasattr(builtins, name):
            return getattr(builtins, name)
        else:
            value = trace.read(member, is_watched)
        if value is MISSING:
            raise NameError(f"name {name!r} is not defined")
        return value if is_watched else use(value)

    def __setattr__(self, name: str, value: Any) -> None:
        member, trace = _member(_parts(self)[0], name), context()
        member.set(value) if id(member.holder) in trace.own_cells else trace.write(member, value)

    def __delattr__(self, name: str) -> None:
        setattr(self, name, MISSING)


def _member(function: FunctionType, name: str) -> Member:
    free = function.__code__.co_freevars
    if name in free and function.__closure__:
        return Member(function.__closure__[free.index(name)])
    return Member(function.__globals__, name)


class Attributes(_Proxy):
    def __getattribute__(self, name: str) -> Any:
        value = attribute(_parts(self)[0], name)
        return value if _parts(self)[1] else use(value)

    def __setattr__(self, name: str, value: Any) -> None:
        assign_attribute(_parts(self)[0], name, value)

    def __delattr__(self, name: str) -> None:
        target = _parts(self)[0]
        attribute(target, name)
        assign_attribute(target, name, MISSING) if context().is_outer(target) else delattr(
            target, name
        )


def _users_method(target: Any, name: str) -> Any:
    """What the class of `target` has by that name, if that is the user's code."""
    found = getattr(type(target), name, None)
    function = found.fget if isinstance(found, property) else found
    is_users = isinstance(function, FunctionType) and context().is_users(function.__module__)
    return found if is_users else None


def _call(function: Any, *args: Any) -> Any:
    return context().adapt(function)(*args)


def attribute(target: Any, name: str) -> Any:
    trace = context()
    if isinstance(target, Tensor):
        return getattr(target, name)
    if isinstance(target, ModuleType | type):
        is_users = trace.is_users(
            target.__name__ if type(target) is ModuleType else target.__module__
        )
        value = getattr(target, name, MISSING)
        if is_users and not isinstance(value, MethodType):
            value = trace.read(Member(target, name))
        return getattr(target, name) if value is MISSING else trace.mark_outer(value)
    if name in trace.unread.get(id(target), ()) and name not in (contents(target) or ()):
        trace.subject.attributes.add(name)
        raise Restart
    if name == "__dict__":
        return vars(use(target))
    if isinstance(found := _users_method(target, name), property):
        return _call(found.fget, target)
    if id(target) in trace.outer:
        return _outer_attribute(target, name)
    value = getattr(target, name)
    if has_attributes(target) and value is getattr(type(target), name, MISSING):
        return value if name in (contents(target) or ()) else trace.read(Member(type(target), name))
    return value


def _outer_attribute(target: Any, name: str) -> Any:
    trace = context()
    if isinstance(target, (list, dict, *UNKEYED)):
        if name in _CHANGING and trace.is_in_region and not trace.is_declared:
            raise refusal("a branch or loop of the graph cannot change a container from outside")
        trace.watches.remember(target)
        return getattr(target if name in _ADDING else use(target), name)
    is_stored = has_attributes(target) or name in getattr(target, "__dict__", ())
    value = getattr(target, name, MISSING)
    if is_stored and not isinstance(value, MethodType):
        # What is computed on each access could never be found unchanged.
        is_stable = getattr(target, name, MISSING) is value
        value = trace.read(Member(target, name)) if is_stable else getattr(use(target), name)
    return getattr(target, name) if value is MISSING else trace.mark_outer(value)


def assign_attribute(target: Any, name: str, value: Any) -> None:
    trace, found = context(), _users_method(target, name)
    if isinstance(found, property) and found.fset:
        _call(found.fset, target, value)
    elif isinstance(target, np.ndarray) and not isinstance(target, Tensor):
        is_traced = holds_traced(value) or trace.is_older(target)
        set_attribute(as_target(target), name, value) if is_traced else setattr(target, name, value)
    elif trace.is_outer(target) and type(target).__setattr__ in _PLAIN_SETTERS:
        trace.write(Member(target, name), value)
    else:
        setattr(target, name, value)


_PLAIN_SETTERS = [kind.__setattr__ for kind in (object, type, ModuleType, SimpleNamespace)]


class Items(_Proxy):
    def __getitem__(self, index: Any) -> Any:
        target, is_watched = _parts(self)
        value = _item(target, index, is_watched)
        return value if is_watched else use(value)

    def __setitem__(self, index: Any, value: Any) -> None:
        target, trace = current(_parts(self)[0]), context()
        if isinstance(target, np.flatiter) and holds_traced((index, value, target.base)):
            target = as_target(target.base).flat
        if isinstance(target, np.ndarray):
            if holds_traced((index, value)):
                return indexing.setitem(target, index, value)
            if id(owner_of(target)) in trace.outer:
                raise refusal(CAPTURED)
        elif method := _users_method(target, "__setitem__"):
            return _call(method, target, index, value)
        elif isinstance(target, list | dict):
            index = _key(index)
            if id(target) in trace.outer and not isinstance(index, slice):
                return trace.write(Member(target, index), value)
        target[index] = value
        return None

    def __delitem__(self, index: Any) -> None:
        del use(_parts(self)[0])[_key(index)]


def _item(target: Any, index: Any, is_watched: bool) -> Any:
    trace = context()
    if isinstance(target, Tensor):
        return target[index]
    if method := _users_method(target, "__getitem__"):
        return _call(method, target, index)
    if holds_traced(index):
        if isinstance(target, np.ndarray):
            return indexing.getitem(target, index)
        if isinstance(target, np.flatiter):
            return as_tensor(target.base).flat[index]
        if isinstance(target, range):
            return Range.of(target)[index]
        if target is np.mgrid or target is np.ogrid or target is np.r_ or target is np.c_:
            return _indexed_constructor(target, index)
        if isinstance(target, list | tuple) and (table := _table(use(target), index)) is not None:
            return table
        index = _key(index) if isinstance(target, list | tuple | dict) else index
    if id(target) not in trace.outer:
        return target[index]
    if isinstance(target, list | dict) and not isinstance(index, slice):
        value = trace.read(Member(target, index), is_watched)
        return target[index] if value is MISSING else value
    return (
        trace.mark_outer(use(target)[index])
        if not isinstance(target, np.ndarray)
        else target[index]
    )


def _indexed_constructor(target: Any, index: Any) -> Any:
    with context().call("a grid"):
        if target is np.mgrid or target is np.ogrid:
            return creation.grid(index, sparse=target is np.ogrid)
        return joining.join_items(index, as_columns=target is np.c_)


def _table(items: Any, index: Any) -> Any:
    """A lookup in a list of numbers of one type, which needs no guard."""
    if not isinstance(index, Tensor) or index.ndim or index.dtype.kind not in "iu":
        return None
    tensors = [as_tensor(x) for x in items if isinstance(x, Tensor) or is_numeric(x)]
    kinds = {(tensor.plain_type, tensor.dtype) for tensor in tensors}
    if len(tensors) < len(items) or len(kinds) != 1 or not tensors[0].is_scalar:
        return None
    found = indexing.getitem(items if holds_traced(items) else np.array(items), index)
    return as_number(found) if tensors[0].is_number else found


def _key(index: Any) -> Any:
    """For a list or a dict, which Python must index itself."""
    if isinstance(index, tuple):
        return tuple(map(_key, index)) if holds_traced(index) else index
    if isinstance(index, Tensor) and not index.ndim and index.dtype.kind in "biu":
        return pinned(integer(index), "a lookup in a list or dict", "make the table an array")
    return index
