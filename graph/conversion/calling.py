"""A call in converted code: of a function to convert, to trace as a whole, or to run as it is."""

from __future__ import annotations

import abc
import functools
import itertools
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from ...libraries import is_own, package_of
from ...members import Holder, has_attributes
from ..calls import generators
from ..calls.python_tasks import fall_back, name_of
from ..numpy_api.creation import array
from ..numpy_api.dispatch import call_numpy, is_vectorized
from ..tracing.active import Restart
from ..tracing.operands import as_target, as_tensor, current, holds_traced
from ..tracing.recorder import refusal
from . import randomness
from .access import Outer, use
from .context import NUMERICAL, context
from .overloads import OVERLOADS
from .rewriting import HOOKS, OUTER, rewritten
from .source import compiled, definition_of
from .variables import read

_MOST_DOUBTS = 8
_Function = Callable[..., Any]
#: Their functions change nothing but their arguments, so one call can stand for many.
_PURE = NUMERICAL | {
    *("builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "decimal", "enum"),
    *("fractions", "functools", "itertools", "math", "operator", "statistics", "types", "typing"),
    *("_collections", "_functools", "_operator", "bisect", "_bisect", "heapq", "_heapq", "None"),
}
_TAKE_CALLBACKS = (
    map,
    filter,
    sorted,
    min,
    max,
    functools.reduce,
    itertools.accumulate,
    itertools.starmap,
)
_CLOCKS = (
    time.time,
    time.perf_counter,
    time.monotonic,
    time.process_time,
    time.time_ns,
    time.perf_counter_ns,
)
#: Each gives something new on every call, which a graph cannot hold.
_UNREPEATABLE = {"input", "posix.urandom", "uuid.uuid4", "uuid.uuid1", "now", "utcnow", "today"}
#: Methods of an array whose result may be a view, or which write to it.
_SHARING = {
    "reshape",
    "transpose",
    "swapaxes",
    "squeeze",
    "diagonal",
    "fill",
    "put",
    "sort",
    "partition",
}


class Text(Holder):
    """An f-string that is passed to `print` or its kin, and whose fields may be traced."""

    def __init__(self, template: Callable[..., str], fields: tuple[Any, ...]) -> None:
        self.template, self.fields = template, fields

    def held(self) -> Iterable[Any]:
        return self.fields


def call_from_library(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return use(call(function, *map(current, args), **kwargs))


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = context()
    if _prints(function):
        return _print(function, args, kwargs)
    args = tuple(x.template(*x.fields) if type(x) is Text else x for x in args)
    if type(function) is functools.partial:
        given = (read(item) for item in (*function.args, *args))
        return call(function.func, *given, **function.keywords | kwargs)
    if type(function) is MethodType and _is_users(function.__func__):
        return _call_users(function.__func__, (function.__self__, *args), kwargs)
    if _is_users(function):
        return _call_users(function, args, kwargs)
    if _is_users_class(function):
        made = function.__new__(function)
        _call_users(function.__init__, (made, *args), kwargs)
        return made
    if has_attributes(function) and _is_users(method := getattr(type(function), "__call__", None)):  # noqa: B004
        return _call_users(method, (function, *args), kwargs)
    if isinstance(function, functools._lru_cache_wrapper):
        if holds_traced((args, kwargs)):
            return call(function.__wrapped__, *args, **kwargs)
        return trace.mark_outer(function(*args, **kwargs))
    if any(function is item for item in _TAKE_CALLBACKS):
        args = tuple(map(_adapted, args))
        kwargs = {name: _adapted(item) for name, item in kwargs.items()}
    overload = OVERLOADS.get(id(function))
    if overload and (result := overload(*args, **kwargs)) is not NotImplemented:
        return result
    return _call_library(function, args, kwargs)


def _is_users(function: Any) -> bool:
    return type(function) is FunctionType and context().is_users(
        function.__globals__.get("__name__")
    )


def _is_users_class(kind: Any) -> bool:
    """Whether calling it does no more than run the user's `__init__` on a new object."""
    is_plain = type(kind) in (type, abc.ABCMeta)
    return is_plain and kind.__new__ is object.__new__ and _is_users(kind.__init__)


def _adapted(item: Any) -> Any:
    return context().adapt(item) if callable(item) else item


@functools.lru_cache(1024)
def _converted(code: CodeType, filename: str, namespace: _Namespace) -> CodeType | None:
    """Equal code objects may come from different files."""
    definition = definition_of(code, namespace.names)
    node = None if definition is None else rewritten(definition)
    return None if node is None else compiled(node, code, (HOOKS, OUTER))


class _Namespace:
    """A function's globals, which may lead to its source. They are no part of a key."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names: dict[str, Any] = {
            key: names[key] for key in ("__name__", "__loader__", "__spec__") if key in names
        }

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return True


def _call_users(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    from . import hooks

    trace, original = context(), function.__code__
    code = _converted(original, original.co_filename, _Namespace(function.__globals__))
    if id(function) in trace.outer or "<locals>" not in function.__qualname__:
        trace.mark_outer((function.__defaults__, tuple((function.__kwdefaults__ or {}).values())))
    if code is None:
        return _call_unconverted(function, args, kwargs)
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells |= {HOOKS: CellType(hooks), OUTER: CellType(Outer(function))}
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    depth = len(trace.roots)
    try:
        with trace.setting(is_converted=True):
            return twin(*args, **kwargs)
    finally:
        del trace.roots[depth:]


def _call_unconverted(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    trace = context()
    for item in (function, *args, *kwargs.values()):
        use(item)
    watched = [*generators.global_generators(), *trace.subject.generators.values()]
    with trace.setting(is_converted=False), generators.watching(watched, rewinds=False) as moved:
        result = function(*args, **kwargs)
    if moved:
        (doubts := trace.lessons.doubts).append(moved)
        # If it was another thread, its draws must stand, and the next trace may well miss them.
        if threading.active_count() > 1 and len(doubts) < _MOST_DOUBTS:
            raise Restart
        while doubts:
            for generator, state in doubts.pop().items():
                generators.set_state(generator, state)
        raise refusal(
            f"{name_of(function)} draws random numbers, and is not converted: it is a library's, "
            "or has no source. Wrap it in tl.host_task, or pass the generator as an argument"
        )
    return result


def _is_numbas(function: Any) -> bool:
    kind = type(function)
    is_numbas = package_of(kind.__module__) == "numba"
    return is_numbas and (
        kind.__name__ in ("CPUDispatcher", "StencilFunc") or is_vectorized(function)
    )


def _package_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, type(sys)):
        return package_of((owner if isinstance(owner, type) else type(owner)).__module__)
    if is_vectorized(function):
        return "numpy"
    return package_of(getattr(function, "__module__", None) or type(function).__module__)


def _call_library(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    trace, owner = context(), getattr(function, "__self__", None)
    if isinstance(owner, Holder) or is_own(getattr(function, "__module__", None)):
        return function(*map(use, args), **{name: use(item) for name, item in kwargs.items()})
    package, given = _package_of(function), list(map(use, (*args, *kwargs.values())))
    is_traced = holds_traced(given) or any(map(randomness.must_be_traced, given))
    if package == package_of(__name__):
        return function(*args, **kwargs)
    if (drawn := randomness.call(function, args, kwargs, is_traced)) is not NotImplemented:
        return drawn
    if _is_numbas(function):
        # With constants it runs at once, so that its result is a real array, unless it is random.
        if not is_traced and not trace.subject.draws(function):
            return function(*args, **kwargs)
        op = (
            functools.partial(call_numpy, function)
            if is_vectorized(function)
            else trace.subject.as_op(function)
        )
        return op(*args, **kwargs)
    if isinstance(owner, np.ndarray | np.generic) and (is_traced or holds_traced(owner)):
        receiver = as_target(owner) if function.__name__ in _SHARING else as_tensor(owner)
        return getattr(receiver, function.__name__)(*args, **kwargs)
    if package in NUMERICAL and is_traced:
        if isinstance(function, type) and issubclass(function, np.number | np.bool):
            return array(args[0], function)[()]
        return call_numpy(function, *args, **kwargs)
    if any(function is clock for clock in _CLOCKS):
        return fall_back(function, args, kwargs, "gives a new value each time")
    if (name := name_of(function)) in _UNREPEATABLE or package == "secrets":
        raise refusal(f"{name} would be called only once; pass its result as an argument")
    is_pure = (package in _PURE and function not in (open, next)) or isinstance(function, type)
    if (
        trace.is_in_region
        and not trace.is_declared
        and not is_pure
        and not is_traced
        and function is not next
    ):
        raise refusal(
            f"{name} may have effects, and a branch or loop of the graph would call it only once; "
            "wrap it in tl.host_task"
        )
    if package in _PURE - {"scipy"} or isinstance(function, np.ufunc):
        return function(*args, **kwargs)
    return _call_unconverted(function, args, kwargs)


def _prints(function: Any) -> bool:
    is_logger = isinstance(getattr(function, "__self__", None), logging.Logger)
    is_logging = is_logger or getattr(function, "__module__", None) == "logging"
    levels = "debug", "info", "warning", "error"
    return (
        function is print
        or function is warnings.warn
        or (is_logging and getattr(function, "__name__", "") in levels)
    )


def _print(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """With constants alone, outside any branch or loop, it happens just while tracing."""
    templates = [x.template if type(x) is Text else None for x in args]
    fields = [tuple(map(use, x.fields)) if type(x) is Text else use(x) for x in args]

    @functools.wraps(function)
    def show(*given: Any) -> None:
        pairs = zip(templates, given, strict=True)
        function(*(template(*x) if template else x for template, x in pairs), **kwargs)

    trace = context()
    if holds_traced(fields) or (trace.is_in_region and not trace.is_declared):
        fall_back(show, fields, {}, "must happen on each run", is_effect=True)
    else:
        show(*fields)
