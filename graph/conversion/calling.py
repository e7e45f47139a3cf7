"""Traces a call: converts the callee, records it as one op, or runs it as it is."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...base.libraries import is_own, package_of
from ...base.members import Holder, Member
from ..calls.generators import TracedGenerator, handle_of
from ..libraries import scipy_functions
from ..lists.traced_list import TracedList
from ..numpy_api.creation import array
from ..numpy_api.dispatch import call_numpy, is_vectorized
from ..syntax.rewriting import GLOBALS, HOOKS, converted
from ..tracing.mixed import Mixed
from ..tracing.operands import as_target, as_tensor, current, holds_traced
from ..tracing.recorder import graph_break
from ..tracing.tensor import Tensor
from . import known, objects, sourceless
from .access import Globals, use
from .containers import Outer, OuterDict, opened
from .context import FIXED, Hook, Unread, context
from .guards import Source
from .inputs import new_input
from .iterables import as_iterable
from .objects import ObjectStandIn, OuterObject
from .overloads import OVERLOADS

# Each branch looks at the variables of all open calls, so the cost is quadratic.
_DEEPEST_RECURSION = 32
#: Methods of an array whose result may be a view, or which write to it.
_SHARING = {
    *("astype", "diagonal", "fill", "partition", "put", "ravel", "reshape", "sort", "squeeze"),
    *("swapaxes", "transpose", "view"),
}


def call_from_library(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call that unconverted code makes, such as that of `map` to its function."""
    return use(call(function, *map(current, args), **kwargs))


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces `function(*args, **kwargs)`. A callee outside the closed set is a graph break."""
    trace, kind = context(), type(function := known.canonical(function))
    if kind is Hook:
        return function(*map(use, args), **{name: use(item) for name, item in kwargs.items()})
    if kind is functools.partial:
        given = map(use, (*function.args, *args))
        return call(function.func, *given, **function.keywords | kwargs)
    if issubclass(kind, ObjectStandIn):
        return function(*args, **kwargs)
    if kind is MethodType:
        return _call_method(function, args, kwargs)
    plain: Any = trace.subject.engine.plain_function(function) or function
    if known.is_convertible(plain):
        return _call_python(plain, args, kwargs)
    if plain is not function:
        return call(plain, *args, **kwargs)
    args, kwargs = tuple(map(use, args)), {name: use(item) for name, item in kwargs.items()}
    if known.takes_callbacks(function):
        args, kwargs = tuple(map(_adapted, args)), {k: _adapted(x) for k, x in kwargs.items()}
    overload = OVERLOADS.get(id(function))
    if overload and (result := overload(*args, **kwargs)) is not NotImplemented:
        return result
    if known.is_generic(function):
        args = tuple(map(as_iterable, args))
        if function == itertools.chain.from_iterable:  # A list among the parts may be promoted.
            args = tuple(map(use, parts) for parts in args)
        if isinstance(owner := getattr(function, "__self__", None), np.flatiter):
            return getattr(as_tensor(owner.base).flat, function.__name__)(*args, **kwargs)
        return function(*args, **kwargs)
    if function is objects.store_attribute and isinstance(args[0], ObjectStandIn):
        return function(*args, **kwargs)
    is_class = issubclass(kind, type) and not known.only_computes(function)
    if is_class and not is_own(function.__module__):
        if (made := objects.construct(function, args, kwargs)) is NotImplemented:
            raise objects.unknown(function)
        return made
    return _call_library(function, opened(args), opened(kwargs))


def _adapted(item: object) -> Any:
    """Returns a callback wrapped so that its calls are traced, and any other argument as it is.

    A callable stand-in needs no wrapper, since it already goes through the hooks.
    """
    return context().adapt(item) if callable(item) and not isinstance(item, Holder) else item


def _call_method(method: MethodType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function, owner = method.__func__, method.__self__
    is_ours = type(function) is FunctionType and is_own(function.__module__)
    if is_ours and isinstance(owner, OuterDict | ObjectStandIn | objects.Super):
        return method(*map(use, args), **kwargs)
    if is_ours and isinstance(owner, Holder):
        return method(*opened(args), **opened(kwargs))
    if isinstance(owner, tuple) and function.__name__ in ("_asdict", "_replace"):
        return method(*map(use, args), **kwargs)
    return call(function, owner, *args, **kwargs)


def twin_of(
    code: CodeType, namespace: dict[str, Any], cells: Mapping[str, CellType]
) -> FunctionType:
    """Returns a function that runs converted `code`, with the free variables in `cells`."""
    cells = {**cells, HOOKS: CellType(context().hooks), GLOBALS: CellType(Globals(namespace))}
    return FunctionType(
        code, namespace, None, None, tuple(cells[name] for name in code.co_freevars)
    )


def _call_python(function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces a call of a user's Python function by running its converted code."""
    trace, original = context(), function.__code__
    if sourceless.is_inner(function):
        return sourceless.run(function, args, kwargs)
    cells, defaults, keyword_defaults = environment_of(function)
    if (code := converted(original, function.__globals__)) is None:
        twin = sourceless.twin_of(function, cells, defaults, keyword_defaults)
    else:
        twin = twin_of(code, function.__globals__, cells)
        twin.__defaults__, twin.__kwdefaults__ = defaults, keyword_defaults
    trace.spend(1)
    if original in trace.open_calls:
        next(trace.recursion)
        if len(trace.open_calls) > _DEEPEST_RECURSION:
            trace.give_up()
    depth = len(trace.roots)
    trace.open_calls.append(original)
    try:
        return sourceless.run(twin, args, kwargs) if code is None else twin(*args, **kwargs)
    finally:
        trace.open_calls.pop()
        del trace.roots[depth:]


def environment_of(function: FunctionType) -> tuple[dict[str, CellType], Any, Any]:
    """Returns the cells by name, the defaults and the keyword defaults for a converted function."""
    trace, name = context(), function.__name__
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if id(function) in trace.defined:
        return cells, function.__defaults__, function.__kwdefaults__
    trace.outer[id(function)] = function
    _, source = trace.sources.get(id(function), (None, FIXED))
    if source is FIXED:
        trace.guards.watches[Member(function, "__code__")] = function.__code__
    for position, (variable, cell) in enumerate(cells.items()):
        holder = source.part(f".__closure__[{position}]", "") if source.code else FIXED
        cells[variable] = trace.cell(Member(cell), holder, variable)
        trace.require_same(cell, holder)
    defaults = _defaults(function, "__defaults__", source)
    by_keyword = _defaults(function, "__kwdefaults__", source)
    return (
        cells,
        defaults and tuple(Unread(*place, f"a default of {name}") for place in defaults.values()),
        {key: Unread(*place, key) for key, place in by_keyword.items()} if by_keyword else None,
    )


def _defaults(
    function: FunctionType, field: str, source: Source
) -> dict[Any, tuple[Member, Source]] | None:
    """Guards a function's defaults, and returns the member and the holder's source of each."""
    guards = context().guards
    if not (values := getattr(function, field)):
        return None
    holder = source.part(f".{field}", "") if source.code else FIXED
    if source.code:
        guards.check(f"len({holder.code}) == {len(values)}")
    else:
        guards.watches[Member(function, field)] = values
    keys = values if isinstance(values, dict) else range(len(values))
    return {key: (Member(values, key), holder) for key in keys}


def _call_library(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces a call of Thunkline, Numba, NumPy or SciPy."""
    engine = context().subject.engine
    scipy_functions.register()
    if engine.is_traceable(function):
        args, kwargs = _for_engine(tuple(args)), {k: _for_engine(x) for k, x in kwargs.items()}
        if engine.keeps_functions(function):
            _require_lasting([*args, *kwargs.values()])
        return function(*args, **kwargs)
    if known.is_numbas(function):
        is_ufunc = is_vectorized(function)
        op = functools.partial(call_numpy, function) if is_ufunc else engine.as_op(function)
        return op(*map(_for_engine, args), **{k: _for_engine(x) for k, x in kwargs.items()})
    owner = function.__self__ if type(function) is BuiltinFunctionType else None
    is_method = isinstance(owner, np.ndarray | np.generic)
    if not (is_method or known.only_computes(function)):
        raise objects.unknown(function)
    for item in (*args, *kwargs.values()):
        if isinstance(item, Outer):
            raise objects.unknown(item.real, "NumPy's use")
    if not holds_traced((owner, args, kwargs)):
        return _computed(function, args, kwargs)
    if is_method:
        receiver = as_target(owner) if function.__name__ in _SHARING else as_tensor(owner)
        return getattr(receiver, function.__name__)(*args, **kwargs)
    if isinstance(function, type) and issubclass(function, np.number | np.bool):
        [item] = (x.value if type(x) is Mixed else x for x in args)
        made = array(item, function, copy=None)
        return made if made.ndim else made[()]
    return call_numpy(function, *args, **kwargs)


def _computed(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs a pure library function on constants now, and returns its result."""

    def given(item: object) -> Any:
        return item if isinstance(item, type | np.ufunc) else _adapted(item)

    result = function(*map(given, args), **{name: given(item) for name, item in kwargs.items()})
    if not known.is_closed(result):
        is_quiet = package_of(type(result).__module__) not in known.NUMERICAL
        raise graph_break(f"a {type(result).__name__} has no native form", is_quiet=is_quiet)
    return result


def _require_lasting(items: Sequence[Any]) -> None:
    """Guards or refuses the functions among the arguments of `tl.kernel` or `tl.host_task`.

    A plan keeps such a function, so it must be the same in every call and hold no stand-in.
    """
    trace = context()
    for item in items:
        if isinstance(item, list | tuple):
            _require_lasting(item)
        elif type(item) is FunctionType and id(item) in trace.sources:
            trace.guards.pin(trace.sources[id(item)][1], item)
        elif id(item) in trace.defined and (item.__closure__ or holds_traced(item.__defaults__)):
            raise graph_break(
                "a kernel or a host task uses the function's own variables; pass them as arguments"
            )
        elif isinstance(item, ObjectStandIn | MethodType | functools.partial):
            raise graph_break(
                "a kernel or a host task is given an object; pass its arrays and numbers"
            )


def _for_engine(item: object) -> Any:
    """Returns an argument in the form that kernels and Thunkline's own functions take."""
    trace = context()
    if type(item) is tuple:
        return tuple(map(_for_engine, item))
    if type(item) is TracedList:
        return list(item)
    if not isinstance(item, OuterObject):
        return item
    numpys: Any = sys.modules.get("numpy.random")
    if not (numpys and item.plain_type in (numpys.Generator, numpys.RandomState)):
        return item
    storage = new_input(item.source, handle_of(item.real), handle_of)
    with trace.at_root():
        return TracedGenerator(Tensor(storage).reshape(2), item.plain_type)
