"""The closed set: the types and functions that a trace may use as they are."""

from __future__ import annotations

import abc
import builtins
import cmath
import copy
import enum
import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    UnionType,
)
from typing import Any

import numpy as np

from ...base.dtypes import is_storable
from ...base.libraries import is_own, is_standard, package_of
from ...base.members import Holder
from ..numpy_api.dispatch import TRACED, is_vectorized
from ..tracing.tensor import NUMBER_DTYPES

#: The packages whose functions are traced as a whole or not at all, and never converted.
NUMERICAL = {"numpy", "scipy", "numba"}
METACLASSES = type, abc.ABCMeta, enum.EnumType, type(np.dtype)
GRIDS = np.mgrid, np.ogrid, np.r_, np.c_

_ATOMS = {*NUMBER_DTYPES, str, bytes, type(None), type(...), type(NotImplemented), range}
_INERT = {
    *(ModuleType, UnionType, property, classmethod, staticmethod, MemberDescriptorType),
    *(np.ufunc, type(np.sum), np.finfo, np.iinfo, type(np.s_), *map(type, GRIDS)),
}
#: The types whose methods do nothing but compute, and change the object itself.
_WITH_PURE_METHODS = {
    *(*_ATOMS, tuple, frozenset, slice, list, dict, set, np.flatiter),
    *map(type, ({}.keys(), {}.values(), {}.items())),
}


def _named(module: ModuleType, names: str) -> Iterator[object]:
    return (getattr(module, name) for name in names.split())


def _identities(*groups: Iterable[object]) -> frozenset[int]:
    return frozenset(map(id, itertools.chain(*groups)))


#: The standard functions that call a function which they are given.
_TAKE_CALLBACKS = _identities(
    _named(builtins, "filter iter map max min sorted"),
    _named(itertools, "accumulate dropwhile filterfalse groupby starmap takewhile"),
    [functools.reduce],
)
#: The standard functions that use only their arguments' special methods, and so can take stand-ins.
_GENERIC = _TAKE_CALLBACKS | _identities(
    _named(builtins, "abs all any bin bool chr complex dict divmod enumerate float format"),
    _named(builtins, "frozenset hex int issubclass len list next oct ord pow range repr reversed"),
    _named(builtins, "round set slice str sum tuple zip"),
    _named(itertools, "chain combinations combinations_with_replacement compress count cycle"),
    _named(itertools, "islice pairwise permutations product repeat zip_longest"),
    _named(operator, "abs add and_ eq floordiv ge gt index invert itemgetter le lshift lt matmul"),
    _named(operator, "mod mul ne neg not_ or_ pos pow rshift sub truediv truth xor"),
    _named(math, "ceil floor trunc"),
    (copy.copy, copy.deepcopy, functools.partial),
)
#: The functions that only compute with numbers and arrays.
_COMPUTING = _identities(
    filter(callable, (*vars(math).values(), *vars(cmath).values())),
    (np.dtype, np.ndindex, np.ndenumerate, np.empty, np.empty_like, np.fromiter),
)
#: The modules whose public functions only compute.
_COMPUTING_MODULES = tuple(
    f"{package}.{name}"
    for package, names in {
        "numpy": "fft linalg",
        "numpy._core": "einsumfunc fromnumeric function_base numeric shape_base",
        "numpy.lib": "_arraypad_impl _arraysetops_impl _function_base_impl _histograms_impl "
        "_index_tricks_impl _nanfunctions_impl _polynomial_impl _scimath_impl _shape_base_impl "
        "_twodim_base_impl _type_check_impl",
        "scipy": "fft._basic fft._helper fft._realtransforms linalg signal special._basic",
    }.items()
    for name in names.split()
)


def is_numpy_scalar(item: Any) -> bool:
    """Whether an object is an immutable NumPy scalar, of no subclass.

    A record is a view, so is not.
    """
    kind = type(item)
    if not issubclass(kind, np.generic) or kind is not item.dtype.type or kind is np.void:
        return False
    return is_storable(item.dtype) or item.dtype.kind in "SU"


def is_numbas(function: Any) -> bool:
    """Whether an object is a function of Numba's `@njit`, `@stencil` or `@vectorize`."""
    kind = type(function)
    is_compiled = kind.__name__ in ("CPUDispatcher", "StencilFunc") or is_vectorized(function)
    return is_compiled and package_of(kind.__module__) == "numba"


def has_no_special_methods(kind: type) -> bool:
    """Whether a subclass of `tuple` or an enum adds no method that Python calls implicitly."""
    bases = (base for base in kind.__mro__ if not is_standard(base.__module__))
    members = (pair for base in bases for pair in vars(base).items())
    functions = (x for name, x in members if name.startswith("__") and type(x) is FunctionType)
    return all(
        is_standard(name := function.__globals__.get("__name__", ""))
        or name.startswith("namedtuple_")
        for function in functions
    )


def is_plain_tuple(kind: type) -> bool:
    """Whether a class is `tuple`, or a named tuple with no special methods or `__dict__` added."""
    is_named = issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    return kind is tuple or (is_named and has_no_special_methods(kind))


def is_immutable(item: Any) -> bool:
    """Whether a trace can hold an object itself: it cannot change, and runs no unseen code."""
    kind = type(item)
    if kind in _ATOMS or kind in _INERT or kind in METACLASSES or is_numpy_scalar(item):
        return True
    if kind is frozenset or is_plain_tuple(kind):
        return all(map(is_immutable, item))
    if kind is BuiltinFunctionType:
        return is_immutable(item.__self__)
    if issubclass(kind, enum.Enum):
        return has_no_special_methods(kind) and is_immutable(item.value)
    is_ours = is_own(kind.__module__) and callable(item) and not isinstance(item, Holder)
    is_multimethod = (kind.__module__, kind.__name__) == ("uarray", "_Function")  # Of `scipy.fft`.
    return is_ours or is_multimethod or issubclass(kind, np.dtype) or is_numbas(item)


def is_closed(item: Any) -> bool:
    """Whether the result of a library's function is a value that a trace can hold."""
    kind = type(item)
    if kind is np.ndarray:
        return not item.dtype.hasobject
    if kind in (list, dict, set) or is_plain_tuple(kind):
        return all(map(is_closed, item.values() if kind is dict else item))
    is_iterator = kind in (np.ndindex, np.ndenumerate, np.flatiter, slice)
    return is_iterator or isinstance(item, Holder) or is_immutable(item)


def is_convertible(function: Any) -> bool:
    """Whether a function is the user's Python code, which a trace follows line by line."""
    if type(function) is not FunctionType:
        return False
    module = function.__globals__.get("__name__")
    return not (is_own(module) or is_standard(module) or package_of(module) in NUMERICAL)


def takes_callbacks(function: Any) -> bool:
    return id(function) in _TAKE_CALLBACKS or getattr(function, "__qualname__", "") == "list.sort"


def is_generic(function: Any) -> bool:
    """Whether a function of the standard library works on stand-ins as on any other object."""
    if type(function) is BuiltinFunctionType and id(function) not in _GENERIC:
        owner = function.__self__
        kind = owner if isinstance(owner, type) else type(owner)
        is_pure = kind in _WITH_PURE_METHODS or is_plain_tuple(kind) or kind is itertools.chain
        return is_pure and owner is not None and not function.__name__.startswith("_")
    return id(function) in _GENERIC or type(function) is operator.itemgetter


def only_computes(function: Any) -> bool:
    """Whether a function of numbers and arrays has no side effect, except on its arguments."""
    kind = type(function)
    if kind is BuiltinFunctionType and type(function.__self__) is np.ufunc:
        return only_computes(function.__self__)
    if kind is np.ufunc:  # One of `frompyfunc` has only a loop that calls Python.
        return not all("O" in letters for letters in function.types)
    if id(function) in _COMPUTING or (is_immutable(function) and function in TRACED):
        return True
    if isinstance(function, type):
        return issubclass(function, np.generic) and package_of(function.__module__) != "__main__"
    source = getattr(function, "_implementation", function)
    if type(source) is not FunctionType:
        return kind is type(np.sum)
    module = source.__globals__.get("__name__", "")
    if function in TRACED:
        return True
    # SciPy wraps many of its functions, and names the module of the one inside.
    module = source.__module__ if package_of(module) == "scipy" else module
    is_public = getattr(sys.modules.get(module), source.__name__, None) is function
    return is_public and module.startswith(_COMPUTING_MODULES)


def draws(function: Any) -> bool:
    """Whether an object is a random generator, one of its methods, or a function that makes one."""
    owner = function.__self__ if type(function) is BuiltinFunctionType else function
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    modules = [base.__module__ for base in bases]
    if callable(function) and package_of(type(function).__module__).startswith(("builtins", "_cy")):
        modules.append(getattr(function, "__module__", None) or "")
    return any(module in ("random", "_random") or "numpy.random" in module for module in modules)


def canonical(function: Any) -> Any:
    """Returns `range` for Numba's `prange`, and any other function as it is.

    A loop whose trips are independent uses the threads either way.
    """
    return range if function is getattr(sys.modules.get("numba"), "prange", range) else function
