"""Reads and writes of variables, items and attributes in converted code."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType, TracebackType
from typing import Any, NoReturn

import numpy as np

from ...base.libraries import is_library, is_own, package_of
from ...base.members import MISSING, Holder, Member
from ...errors import TraceError
from .. import symbolic as sym
from ..libraries.matrices import Matrix
from ..libraries.sparse import Sparse
from ..libraries.streams import is_generator
from ..lists.items import of_one_type
from ..lists.tables import Table, TableRow
from ..lists.traced_list import TracedList
from ..numpy_api import creation, indexing, joining, methods
from ..numpy_api.operators import as_number
from ..tracing.mixed import Mixed
from ..tracing.operands import as_target, as_tensor, current, holds_traced
from ..tracing.recorder import graph, graph_break, refusal
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from . import known, objects
from .containers import OuterDict, OuterList, as_key, is_computed, opened, traced_list
from .context import FIXED, Hook, context, is_numeric
from .objects import ObjectStandIn, OuterObject, Super
from .ranges import Range
from .variables import PythonResult, read, settled

_PLAIN = {Tensor, *NUMBER_DTYPES, type(None), ModuleType}
#: The attributes of an array that mean the same in PyTorch as in NumPy.
_COMMON = {
    *("T", "all", "any", "argmax", "argmin", "conj", "cumsum", "imag", "item", "mT", "mean"),
    *("dtype", "ndim", "prod", "ravel", "real", "reshape", "shape", "sum", "swapaxes"),
}
_LIST_METHODS = {name for name in vars(list) if not name.startswith("_")}
_LIKE_NUMPY = {"cupy", "jax", "jaxlib", "numba", package_of(__name__)}


def use(value: object) -> Any:
    """Returns what a variable stands for, as `read` does, for use by code that has no hooks.

    It refuses an iterator from before the innermost branch or loop, whose progress no snapshot
    could undo.
    """
    if type(value) in _PLAIN or type(value := read(value)) in _PLAIN:
        return value
    if isinstance(value, Iterator) and context().is_older(value):
        raise refusal(
            "a native branch or loop cannot advance an iterator made before it; use a list"
        )
    return value


def enter(variables: FunctionType) -> None:
    """Adds a function's variables, the closure of `variables`, to those that snapshots record."""
    context().roots.append(variables.__closure__ or ())


def defined(function: FunctionType) -> FunctionType:
    """Notes that the traced code itself has defined `function`, which so needs no guards."""
    context().defined[id(function)] = function
    return function


def unrolled(items: Any) -> Iterator[Any]:
    """Iterates over the items of a comprehension, within the budget for unrolling."""
    return context().unrolled(items)


def unsupported(what: str, is_allowed: bool = False) -> NoReturn:
    """Raises the graph break for a construct that only Python can run."""
    raise graph_break(f"{what} runs only in Python", is_allowed=is_allowed)


def trying() -> None:
    """Notes the start of a `try`. A run reaches its handlers by leaving the region to Python."""
    context().has_try = True


class StatementContext:
    """Wraps one statement of a region, and tags what is raised in it with its number.

    In a survey for `explain` it records the error instead, and tracing goes on.
    """

    def __init__(self, number: int, variables: FunctionType) -> None:
        self._number, self._cells = number, variables.__closure__ or ()

    def __enter__(self) -> None:
        trace = context()
        self._outer, trace.statement = trace.statement, self._number
        trace.reached.add(self._number)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        trace = context()
        trace.statement = self._outer
        if not isinstance(error, Exception | None):
            return False
        if error and not hasattr(error, "statement"):
            vars(error)["statement"] = self._number
        if trace.survey is None:
            return False
        trace.survey[self._number] = error or trace.survey.get(self._number)
        for cell in self._cells if error else ():
            cell.cell_contents = PythonResult()
        return True


def imported(name: str, is_whole: bool) -> Any:
    """Traces `import name` for a module that is already loaded.

    Returns the module if `is_whole`, and otherwise its top-level package, which a plain `import
    a.b` binds.
    """
    for each in name, package_of(name):
        if not isinstance(_outer(Member(sys.modules, each), each), ModuleType):
            unsupported("the first import of a module")
    return sys.modules[name if is_whole else package_of(name)]


def unpack(value: object, pattern: tuple[Any, ...] | None) -> Any:
    """Traces `a, b = value`, and returns the items to assign.

    `pattern` has an entry for each target: a nested pattern, or None for a plain name. It fixes an
    array's length, so that needs a check and no guard.
    """
    if pattern is None:
        return value
    if type(value := use(value)) is TracedList or (isinstance(value, Tensor) and value.ndim):
        arrays, count = [value.value] if isinstance(value, Tensor) else [], len(pattern)
        with context().call("unpacking", arrays):
            size = value.value.shape[0] if isinstance(value, Tensor) else value.length
            graph().require(sym.equal(size, count), "expected {} values, got {}", count, size)
        value = [value[index] for index in range(count)]
    fits = isinstance(value, tuple | list) and len(value) == len(pattern)
    return list(map(unpack, value, pattern)) if fits else value


def _outer(member: Member, label: str) -> Any:
    """Returns the stand-in for a member of a module, a namespace or another fixed object."""
    return settled(Member(context().cell(member, FIXED, label)).get())


def global_variable(namespace: dict[str, Any], name: str) -> Any:
    """Returns the stand-in for a global, or else for the built-in of that name."""
    builtins = namespace.get("__builtins__", __builtins__)
    for holder in namespace, builtins if type(builtins) is dict else vars(builtins):
        if (value := _outer(Member(holder, name), name)) is not MISSING:
            return value
    raise NameError(f"name {name!r} is not defined")


class _HookProxy:
    """Wraps an object for one expression, so that Python's own syntax reaches a hook."""

    __slots__ = ("_is_updated", "_target")

    def __init__(self, target: Any, is_updated: bool = False) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_is_updated", is_updated)


def _target(proxy: _HookProxy) -> Any:
    return object.__getattribute__(proxy, "_target")


def _result(proxy: _HookProxy, value: object) -> Any:
    return updated(value) if object.__getattribute__(proxy, "_is_updated") else value


def updated(value: object) -> Any:
    """Returns the left operand of an augmented assignment such as `+=`.

    A list from before the innermost branch or loop is promoted, since the operator changes it in
    place.
    """
    is_changed = type(value := use(value)) is list and context().is_older(value)
    return traced_list(value) if is_changed else value


def updating(proxy: _HookProxy) -> _HookProxy:
    """Marks an item or attribute as the target of `+=`, so its value goes through `updated`."""
    return type(proxy)(_target(proxy), is_updated=True)


class Globals(_HookProxy):
    """A function's globals, as attributes."""

    def __getattribute__(self, name: str) -> Any:
        return _result(self, global_variable(_target(self), name))

    def __setattr__(self, name: str, value: object) -> None:
        context().write(Member(_target(self), name), FIXED, name, value)

    def __delattr__(self, name: str) -> None:
        unsupported("deleting a global")


class Attributes(_HookProxy):
    """Turns reads, writes and deletions of an object's attributes into calls of hooks."""

    def __getattribute__(self, name: str) -> Any:
        return _result(self, attribute(_target(self), name))

    def __setattr__(self, name: str, value: object) -> None:
        assign_attribute(_target(self), name, value)

    def __delattr__(self, name: str) -> None:
        if not isinstance(_target(self), ObjectStandIn):
            unsupported("deleting this attribute")
        objects.set_attribute(_target(self), name, MISSING)


def require_numpys_method(name: str) -> None:
    """Breaks the graph if an input from another library may give `.name` another meaning.

    Such an array is traced as NumPy's, but `.max` of a PyTorch tensor, for one, differs.
    """
    if name not in _COMMON:
        context().uses_numpys_methods = True
        for kind in context().foreign_types:
            if hasattr(kind, name) and package_of(kind.__module__) not in _LIKE_NUMPY:
                problem = f".{name} of a {kind.__name__} may differ from NumPy's"
                raise graph_break(problem, is_quiet=False)


def attribute(target: Any, name: str) -> Any:
    """Traces `target.name`."""
    target = target.assumed() if type(target) is Mixed else target
    kind = type(target)
    if (
        kind is OuterObject
        and is_generator(target.real)
        and callable(getattr(target.plain_type, name, None))
    ):
        return Hook(functools.partial(context().hooks.draw, target, name))
    if isinstance(target, ObjectStandIn | Super):
        return objects.get_attribute(target, name)
    if kind is FunctionType and not hasattr(FunctionType, name) and known.is_convertible(target):
        return _of_function(target, name)
    if kind is ModuleType:
        return _of_module(target, name)
    if isinstance(target, type) and not isinstance(target, Holder):
        return _of_class(target, name)
    plain = getattr(target, "plain_type", kind) if isinstance(target, Holder) else kind
    if name == "__class__":
        return plain
    if plain is list and name in _LIST_METHODS:
        return Hook(functools.partial(context().hooks.call_method, target, name))
    if (kind is OuterDict and name in target.methods) or (
        kind is Sparse and name in target.attributes
    ):
        return getattr(target, name)
    if isinstance(target, Tensor | Range | methods.Flat | Matrix):
        if not hasattr(plain, name):
            raise AttributeError(f"{plain.__name__!r} object has no attribute {name!r}")
        require_numpys_method(name)
    elif isinstance(target, Holder) or not _is_open(target, name):
        if isinstance(target, tuple | enum.Enum):
            if (found := objects.class_attribute(kind, name)) is not MISSING:
                return objects.bound(found, target, kind)
            if name not in getattr(target, "__dict__", ()):
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        raise graph_break(f".{name} of a {plain.__name__} has no native form")
    return getattr(target, name)


def _is_open(target: object, name: str) -> bool:
    """Whether reading an attribute of a real object runs none of the user's code."""
    kind = type(target)
    if isinstance(target, np.ndarray | np.generic):
        return hasattr(Tensor, name) and not name.startswith("_")
    if isinstance(target, enum.Enum):
        return name in ("name", "value")
    if isinstance(target, tuple):
        return name in (*getattr(kind, "_fields", ()), "_asdict", "_fields", "_replace", "index")
    if callable(target) and not is_own(kind.__module__) and kind is not np.ufunc:
        return name == "__name__"
    return not name.startswith("_")


def _of_module(module: ModuleType, name: str) -> Any:
    """Returns the stand-in for an attribute of a module."""
    # A library may import a part of itself on first use.
    if name not in vars(module) and is_library(module.__name__):
        getattr(module, name, None)
    if (value := _outer(Member(vars(module), name), f"{module.__name__}.{name}")) is not MISSING:
        return value
    if "__getattr__" in vars(module):
        unsupported(f"the __getattr__ of {module.__name__}")
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def _of_function(function: FunctionType, name: str) -> Any:
    """Returns the stand-in for an attribute that the program has set on a function."""
    _, source = context().sources.get(id(function), (None, FIXED))
    holder = source.part(".__dict__", "") if source.code else FIXED
    cell = context().cell(Member(vars(function), name), holder, f"{function.__name__}.{name}")
    if (value := settled(Member(cell).get())) is MISSING:
        raise AttributeError(f"'function' object has no attribute {name!r}")
    return value


def _of_class(kind: type, name: str) -> Any:
    """Returns the stand-in for an attribute of a class."""
    if name == "__name__" or (isinstance(kind, enum.EnumType) and name in kind.__members__):
        value = getattr(kind, name)
    elif kind is object and name == "__setattr__":
        return objects.store_attribute
    elif is_library(kind.__module__) and known.is_immutable(value := getattr(kind, name)):
        return value
    elif type(kind) in known.METACLASSES and not hasattr(type(kind), name):
        if (found := objects.class_attribute(kind, name)) is MISSING:
            raise AttributeError(f"type object {kind.__name__!r} has no attribute {name!r}")
        return objects.bound(found, None, kind)
    else:
        value = MISSING
    if value is MISSING or not known.is_immutable(value):
        raise graph_break(f"{kind.__name__}.{name} has no native form")
    return value


def _is_array(item: object) -> bool:
    return not item.is_scalar if isinstance(item, Tensor) else isinstance(item, np.ndarray)


def assign_attribute(target: object, name: str, value: object) -> None:
    """Traces `target.name = value`."""
    trace = context()
    if isinstance(target, ObjectStandIn):
        objects.set_attribute(target, name, value)
    elif _is_array(target) and hasattr(np.ndarray, name):
        methods.set_attribute(as_target(target), name, opened(value))
    elif type(target) is ModuleType and not hasattr(ModuleType, name):
        trace.write(Member(vars(target), name), FIXED, name, value)
    elif type(target) is type and not is_library(target.__module__) and not hasattr(type, name):
        trace.write(Member(target, name), FIXED, f"{target.__name__}.{name}", value)
    else:
        raise graph_break(f"setting .{name} has no native form")


class Items(_HookProxy):
    """Turns reads, writes and deletions of an object's items into calls of hooks."""

    def __getitem__(self, index: object) -> Any:
        return _result(self, item_of(_target(self), index))

    def __setitem__(self, index: object, value: object) -> None:
        assign_item(_target(self), index, value)

    def __delitem__(self, index: object) -> None:
        target = _target(self)
        del target[index if isinstance(target, ObjectStandIn) else as_key(index)]


def _array_index(index: object) -> Any:
    """Returns an index with its lists and mixed scalars in the forms that NumPy takes."""
    if type(index) is tuple:
        return tuple(map(_array_index, index))
    if type(index) is slice:
        return slice(*map(_array_index, (index.start, index.stop, index.step)))
    index = index.as_index() if type(index) is Mixed else opened(index)
    return index.as_array() if type(index) is TracedList else index


def assign_item(target: object, index: object, value: Any) -> None:
    """Traces `target[index] = value`."""
    target = current(target)
    if type(target) in (list, OuterList) and is_computed(index):
        target = traced_list(target, value)
    if isinstance(target, list | dict):
        target[as_key(index)] = value
        return
    if isinstance(target, np.ndarray | np.flatiter | Tensor | methods.Flat | Matrix):
        index, value = _array_index(index), opened(value)
        # An array stores the same number for each of the scalar's types, unless a float goes into
        # integers.
        if type(value) is Mixed and (value.is_integer or _dtype_of(target).kind in "bfc"):
            value = as_number(value.value) if int in value.types else value.value
    if isinstance(target, np.flatiter) and holds_traced((index, value, target.base)):
        target = as_target(target.base).flat
    if isinstance(target, np.ndarray) and holds_traced((index, value)):
        indexing.setitem(target, index, value)
    else:
        target[index] = value


def _dtype_of(array: Any) -> np.dtype:
    return array.base.dtype if isinstance(array, np.flatiter | methods.Flat) else array.dtype


def item_of(target: Any, index: Any) -> Any:
    """Traces `target[index]`."""
    if isinstance(target, ObjectStandIn):
        return target[index]  # type: ignore[index]
    if isinstance(target, type) and not isinstance(target, enum.EnumType):
        raise graph_break(f"an item of the class {target.__name__} has no native form")
    if isinstance(target, list | tuple | dict | OuterList | OuterDict):
        is_list = type(target) in (list, OuterList) and is_computed(index)
        is_whole = is_list and type(target) is OuterList and (target.is_array or target.is_table)
        is_table = not (is_whole or isinstance(target, dict | OuterDict))
        if is_table and (found := _table(target, index)) is not None:
            return found
        return traced_list(target)[index] if is_list else target[as_key(index)]
    if type(target) in (TracedList, Table, TableRow):
        return target[index]
    index = _array_index(index)
    if isinstance(target, np.flatiter) and holds_traced((index, target.base)):
        return as_tensor(target.base).flat[index]
    if holds_traced(index):
        if isinstance(target, np.ndarray):
            return indexing.getitem(target, index)
        if isinstance(target, range):
            return Range.of(target)[index]
        if any(target is grid for grid in known.GRIDS):
            return _indexed_constructor(target, index)
    if not known.is_closed(value := target[index]) and not is_own(type(target).__module__):
        raise graph_break(f"this item is a {type(value).__name__}, which has no native form")
    return value


def _indexed_constructor(target: object, index: Any) -> Any:
    """Traces an index into `np.mgrid`, `np.ogrid`, `np.r_` or `np.c_`."""
    with context().call("a grid"):
        if target is np.mgrid or target is np.ogrid:
            return creation.grid(index, sparse=target is np.ogrid)
        return joining.join_items(index, as_columns=target is np.c_)


def _table(target: Any, index: Any) -> Any:
    """Traces an index into a list of scalars of one type as a gather, which needs no guard.

    Returns None for any other list or index.
    """
    index = _array_index(index) if type(index) is Mixed else index
    if not isinstance(index, Tensor) or index.ndim or index.dtype.kind not in "iu":
        return None
    try:
        items = list(map(current, target))
    except TraceError:
        return None
    if (array := of_one_type(items)) is not None:
        found = indexing.getitem(array, index)
        return as_number(found) if type(items[0]) in NUMBER_DTYPES else found
    tensors = [as_tensor(x) for x in items if isinstance(x, Tensor) or is_numeric(x)]
    kinds = {(tensor.plain_type, tensor.dtype) for tensor in tensors}
    if len(tensors) < len(items) or len(kinds) != 1 or not tensors[0].is_scalar:
        return None
    found = indexing.getitem(items, index)
    return as_number(found) if tensors[0].is_number else found
