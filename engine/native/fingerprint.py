"""Describes a user's kernel by all that Numba would compile into it."""

from __future__ import annotations

import builtins
import enum
import functools
import hashlib
import importlib.metadata
import inspect
import sys
import uuid
from collections.abc import Iterator
from types import CodeType, EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np

from ...base.libraries import is_standard, package_of

# The packages whose versions, or whose source, are part of every key.
_LIBRARIES = {"numba", "numpy", package_of(__name__)}
_PLAIN = (bool, int, float, complex, str, bytes, NoneType, EllipsisType, slice, np.dtype)


def fingerprint(function: Any) -> tuple[str, bool]:
    """Returns a digest of a kernel's code, options, callees and frozen values, and a flag.

    The flag says that the digest means the same code in another process. It is false when the
    function uses something that cannot be described, such as a jitclass or a foreign overload.
    """
    walk = _Walk()
    digest = hashlib.sha256(repr((walk.function(function), _versions())).encode()).hexdigest()
    if walk.is_opaque or walk.meets_foreign_overload():
        return uuid.uuid4().hex, False
    return digest, not walk.may_be_stale


def draws_random_numbers(function: Any) -> bool:
    """Whether a kernel may draw random numbers, so that the order of its calls matters."""
    walk = _Walk()
    described = walk.function(function)
    return walk.is_opaque or "random" in repr(described)


@functools.cache
def _versions() -> tuple[str, str]:
    """Returns the versions of Python and Numba, which `keys.code_key` leaves out."""
    return sys.version, importlib.metadata.version("numba")


def _is_library(name: object) -> bool:
    return package_of(name) in _LIBRARIES or is_standard(name)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


class _Walk:
    """A walk over a kernel and all that it refers to, which describes each as plain data."""

    def __init__(self) -> None:
        self.is_opaque = False
        #: A callee is already compiled, perhaps with values that have changed since.
        self.may_be_stale = False
        self._functions: dict[int, int] = {}
        self._frozen = 0
        self._names: set[str] = set()
        self._library_objects: set[int] = set()

    def function(self, function: Any) -> Any:
        if id(function) in self._functions:
            return "function", self._functions[id(function)]
        self._functions[id(function)] = len(self._functions)
        source = getattr(function, "py_func", function)
        names = sorted({name for code in _code_objects(source.__code__) for name in code.co_names})
        self._names.update(names)
        scope = {**vars(builtins), **source.__globals__}
        values = {name: scope[name] for name in names if name in scope}
        values |= inspect.getclosurevars(source).nonlocals
        options = sorted(
            (name, sorted(value) if isinstance(value, set) else value)
            for name, value in getattr(function, "targetoptions", {}).items()
        )
        declared = [] if getattr(function, "_can_compile", True) else function.nopython_signatures
        return (
            self._value(source.__code__, names),
            self._value(source.__defaults__, names),
            [(name, self._value(value, names)) for name, value in values.items()],
            repr((options, getattr(function, "locals", {}), declared)),
        )

    def _value(self, value: Any, names: list[str]) -> Any:
        if isinstance(value, CodeType):
            shape = value.co_argcount, value.co_names, value.co_varnames, value.co_freevars
            constants = [self._literal(constant, names) for constant in value.co_consts]
            return value.co_code, value.co_exceptiontable, shape, constants
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            self._library_objects.update(id(vars(value).get(name)) for name in names)
            return value.__name__
        if self._is_from_library(value):
            self._library_objects.add(id(value))
            return value.__module__, value.__name__
        self._frozen += value is not None
        if isinstance(value, ModuleType):
            present = [name for name in names if hasattr(value, name)]
            rest = {name: [other for other in names if other != name] for name in present}
            return [(name, self._value(getattr(value, name), rest[name])) for name in present]
        if type(value).__name__ in ("CPUDispatcher", "CUDADispatcher"):
            frozen_before = self._frozen
            described = self.function(value)
            is_compiled = value.overloads or type(value._cache).__name__ != "NullCache"
            self.may_be_stale |= bool(is_compiled) and self._frozen > frozen_before
            return described
        return self._literal(value, names)

    def _literal(self, value: Any, names: list[str]) -> Any:
        if isinstance(value, CodeType):
            return self._value(value, names)
        if isinstance(value, enum.Enum):
            return self._literal(type(value), names), value.name
        if isinstance(value, enum.EnumMeta):
            return repr(dict(value.__members__))
        if isinstance(value, np.ndarray | np.generic):
            digest = hashlib.sha256(value.tobytes()).hexdigest()
            return type(value).__name__, value.dtype, value.shape, value.strides, digest
        if isinstance(value, _PLAIN) or str(type(value).__module__).startswith("numba.core.types"):
            return repr(value)
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        if isinstance(value, tuple):
            items = [
                (self._literal if isinstance(v, _PLAIN) else self._value)(v, names) for v in value
            ]
            return getattr(value, "_fields", None), items
        if isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            return value._fields, repr(getattr(value, "_field_defaults", None))
        self.is_opaque = True
        return None

    @staticmethod
    def _is_from_library(value: object) -> bool:
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        found = getattr(sys.modules.get(str(module)), str(name), None)
        return value is not None and _is_library(module) and found is value

    def meets_foreign_overload(self) -> bool:
        """Whether code outside Numba has redefined a library function or method in use."""
        templates = sys.modules.get("numba.core.typing.templates")
        if templates is None:
            return False
        registry = templates.builtin_registry
        for template in (*registry.functions, *registry.attributes):
            overload = getattr(template, "_overload_func", None)
            # Overloads without a module are the ones that Numba generates for jitclasses.
            if overload is None or _is_library(overload.__module__ or "numba"):
                continue
            if (
                id(template.key) in self._library_objects
                or getattr(template, "_attr", "") in self._names
            ):
                return True
        return False
