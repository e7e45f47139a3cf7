"""Traces a function that has no source, such as one typed at a prompt.

Its bytecode has no hooks, so each object through which it could reach other code is behind a proxy
that calls them. A branch on data is a graph break, since Python must have the answer.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from ...base.members import MISSING, Holder, Member
from ..tracing.mixed import Mixed
from ..tracing.operands import as_target, current
from ..tracing.recorder import graph_break
from ..tracing.tensor import NUMBER_DTYPES, Tensor
from . import access, known
from .context import context
from .variables import settled

_FORBIDDEN = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS"}
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OPEN = {Tensor, Mixed, *NUMBER_DTYPES, str, bytes, range, slice, type(None), type(...)}


class _ObjectProxy(Holder):
    """Wraps an object, so that its attributes, items and calls go through the hooks."""

    __slots__ = ("_target",)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "_target", target)

    def held(self) -> Iterable[object]:
        return [self._target]

    def __getattr__(self, name: str) -> Any:
        return _wrapped(access.attribute(self._target, name))

    def __setattr__(self, name: str, value: object) -> None:
        access.assign_attribute(self._target, name, _unwrapped(value))

    def __getitem__(self, index: object) -> Any:
        return _wrapped(access.item_of(self._target, _unwrapped(index)))

    def __setitem__(self, index: object, value: object) -> None:
        access.assign_item(self._target, _unwrapped(index), _unwrapped(value))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = context().adapt(self._target)
        return _wrapped(function(*_unwrapped(args), **_unwrapped(kwargs)))

    def __iter__(self) -> Iterator[Any]:
        return map(_wrapped, context().unrolled(access.use(self._target)))

    def __eq__(self, other: object) -> NoReturn:
        raise graph_break("a function without source compares objects; define it in a file")


class _Globals(dict[str, Any]):
    """A function's globals, each of which is guarded and wrapped when it is read."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__()
        self.real = real
        # Frames are told apart by this name, and without it an import would find no builtins.
        self.update(__name__=real.get("__name__"), __builtins__={})

    def __missing__(self, name: str) -> Any:
        return _wrapped(access.global_variable(self.real, name))


def _wrapped(item: object) -> Any:
    """Returns a value for a function without source: behind a proxy, unless it is inert."""
    item = access.use(item)
    if type(item) is np.ndarray:
        return as_target(item)
    if type(item) is tuple:
        return tuple(map(_wrapped, item))
    is_open = type(item) in _OPEN or known.is_numpy_scalar(item) or isinstance(item, np.dtype)
    return item if is_open or isinstance(item, Tensor) else _ObjectProxy(item)


def _unwrapped(item: Any) -> Any:
    """Returns a value without its proxies.

    Containers that the function has made are copied, so that no other code can put a bare object in
    them.
    """
    if type(item) is _ObjectProxy:
        return current(item._target)
    if type(item) is dict:
        return {key: _unwrapped(part) for key, part in item.items()}
    if type(item) in (tuple, list):
        return type(item)(map(_unwrapped, item))
    return map(_unwrapped, item) if inspect.isgenerator(item) else item


def _is_confined(code: CodeType, free: Sequence[str]) -> bool:
    """Whether code reaches the outside only by reading names, and cannot detect proxies."""
    steps = list(dis.get_instructions(code))
    for before, step in itertools.pairwise(steps):
        is_outer = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in free
        if step.opname in _FORBIDDEN or is_outer or (step.opname == "IS_OP" and before.argval):
            return False
    has_handlers = any(step.opname == "PUSH_EXC_INFO" for step in steps)
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return not has_handlers and all(_is_confined(item, free) for item in inner)


def is_inner(function: FunctionType) -> bool:
    """Whether a function was defined by one without source, and so expects proxies."""
    return type(function.__globals__) is _Globals


def twin_of(
    function: FunctionType, cells: Mapping[str, CellType], defaults: Any, by_keyword: Any
) -> FunctionType:
    """Returns a copy of a function whose globals, cells and defaults are behind proxies."""
    code = function.__code__
    if code.co_flags & _LAZY or not _is_confined(code, code.co_freevars):
        raise graph_break(f"{function.__name__} is a generator, or has no source file")
    for name in code.co_names if context().foreign_types else ():
        access.require_numpys_method(name)
    values = (settled(Member(cells[name]).get()) for name in code.co_freevars)
    closure = tuple(CellType() if x is MISSING else CellType(_wrapped(x)) for x in values)
    twin = FunctionType(code, _Globals(function.__globals__), None, _wrapped(defaults), closure)
    twin.__kwdefaults__ = by_keyword and {name: _wrapped(x) for name, x in by_keyword.items()}
    context().uses_numpys_methods |= bool(code.co_names)
    return twin


def run(twin: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = {name: _wrapped(item) for name, item in kwargs.items()}
    return _unwrapped(twin(*map(_wrapped, args), **given))
