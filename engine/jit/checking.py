"""`exe.check`: runs a function with and without compiling, on copies of all that it can reach."""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...base.arrays import is_constant
from ...base.members import MISSING, Member, contents
from ...base.messages import describe
from ...errors import MismatchError, ThunklineError
from ...graph.conversion import known


def check(
    name: str, function: Any, compiled: Callable[[Any], Any], given: Mapping[str, Any], count: int
) -> None:
    """Runs a function plainly and compiled, and raises `MismatchError` where the two differ.

    The first `count` arguments in `given` go by position. `compiled` makes an executable of a
    function.
    """
    outcomes: list[dict[str, Any]] = []
    for make in (lambda plain: plain), compiled:
        copier = _Copier()
        twin, copies = copier.copy(function), {key: copier.copy(x) for key, x in given.items()}
        args, named = list(copies.values())[:count], dict(list(copies.items())[count:])
        # Both must draw the same numbers, and the caller's generators must stay as they were.
        states = random.getstate(), np.random.get_state()
        try:
            result = make(twin)(*args, **named)
            drawn = pickle.dumps((random.getstate(), np.random.get_state()))
        except Exception as error:
            if outcomes and isinstance(error, ThunklineError):
                raise
            culprit = "only the compiled function" if outcomes else "plain Python"
            raise MismatchError(f"{name}: {culprit} raised {error!r}") from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        outcomes.append(
            {"the result": result, "a random generator": drawn}
            | {f'argument "{key}"': item for key, item in copies.items()}
            | {f'the outer variable "{key}"': member.get() for key, member in copier.variables}
        )
    expected, actual = outcomes
    for where, value in expected.items():
        for difference in _differences(where, actual[where], value, set()):
            raise MismatchError(f"{name}: {difference}")


class _Copier:
    """Copies objects deeply, and functions with the globals that they name and their closures."""

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}
        self.variables: list[tuple[str, Member]] = []

    def copy(self, item: Any) -> Any:
        if id(item) in self._memo:
            return self._memo[id(item)]
        if type(item) is MethodType:
            return MethodType(self.copy(item.__func__), self.copy(item.__self__))
        if known.is_convertible(item):
            return self._function(item)
        if known.is_immutable(item) or isinstance(item, ModuleType):
            return item
        self._arrays(item)
        with contextlib.suppress(TypeError, pickle.PicklingError):  # Such as a file or a lock
            return copy.deepcopy(item, self._memo)
        return item

    def _function(self, function: FunctionType) -> FunctionType:
        code, real = function.__code__, function.__globals__
        is_new = [id(cell) not in self._memo for cell in function.__closure__ or ()]
        cells = tuple(self._memo.setdefault(id(x), CellType()) for x in function.__closure__ or ())
        namespace = self._memo.setdefault(id(real), dict(real))
        twin = self._memo[id(function)] = FunctionType(code, namespace, None, None, cells)
        twin.__defaults__ = self.copy(function.__defaults__)
        twin.__kwdefaults__ = self.copy(function.__kwdefaults__)
        pairs = [
            (n, Member(namespace, n), Member(real, n))
            for n in sorted(_names_in(code) & real.keys())
        ]
        closure = zip(code.co_freevars, cells, function.__closure__ or (), is_new, strict=True)
        pairs += [(n, Member(new), Member(old)) for n, new, old, is_first in closure if is_first]
        for name, member, original in pairs:
            member.set(value if (value := original.get()) is MISSING else self.copy(value))
            self.variables.append((name, member))
        return twin

    def _arrays(self, root: object) -> None:
        """Copies the arrays that `root` reaches with their strides, which decide what is a view."""
        pending, seen = [root], set(self._memo)
        while pending:
            if id(item := pending.pop()) in seen:
                continue
            seen.add(id(item))
            if is_constant(item):
                self._memo[id(item)] = item
            elif type(item) is np.ndarray and item.size and not item.dtype.hasobject:
                low, high = byte_bounds(item)
                memory, offset = np.empty(high - low, np.uint8), item.ctypes.data - low
                made = np.ndarray(item.shape, item.dtype, memory, offset, item.strides)
                made[...], made.flags.writeable = item, item.flags.writeable
                self._memo[id(item)] = made
            pending += item if isinstance(item, tuple) else (contents(item) or {}).values()


def _names_in(code: CodeType) -> set[str]:
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _differences(where: str, actual: object, expected: object, seen: set[int]) -> Iterator[str]:
    """Yields a sentence for each difference between two values."""
    if known.draws(expected) and not callable(expected):
        actual, expected = map(pickle.dumps, (actual, expected))
    members = dict(enumerate(expected)) if isinstance(expected, tuple) else contents(expected)
    if members is not None and not hasattr(expected, "__array__"):
        found = dict(enumerate(actual)) if isinstance(actual, tuple) else contents(actual)
        if found is None or list(found) != list(members):
            yield f"{where} is {actual!r:.60}, but in plain Python {expected!r:.60}"
        elif id(expected) not in seen:
            seen.add(id(expected))
            for key, member in members.items():
                yield from _differences(f"{where}[{key!r}]", found[key], member, seen)
    elif isinstance(expected, int | float | complex) or hasattr(type(expected), "__array__"):
        yield from _numbers(where, _on_host(actual), _on_host(expected))
    elif isinstance(expected, str | bytes | None) and actual != expected:
        yield f"{where} differs from what it is in plain Python"


def _on_host(item: object) -> np.ndarray:
    """Returns a NumPy array of a value, which may be on a GPU in Numba, CuPy or PyTorch."""
    if hasattr(item, "__cuda_array_interface__"):
        item = next(getattr(item, n) for n in ("copy_to_host", "get", "cpu") if hasattr(item, n))()
    return np.asarray(item)


def _numbers(where: str, actual: np.ndarray, expected: np.ndarray) -> Iterator[str]:
    if (actual.dtype, actual.shape) != (expected.dtype.newbyteorder("="), expected.shape):
        ours, theirs = (describe(x.dtype, x.shape) for x in (actual, expected))
        yield f"{where} is {ours}, but in plain Python {theirs}"
        return
    agrees = actual == expected
    if expected.dtype.kind in "fc":
        # Sums may be reordered, so half of the digits of the largest element must agree.
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        tolerance = np.sqrt(np.finfo(expected.dtype).eps) * scale
        agrees = np.isclose(actual, expected, 0, tolerance, equal_nan=True)
    if not np.all(agrees):
        first = tuple(map(int, np.argwhere(~np.asarray(agrees))[0]))
        yield (
            f"{where} differs in {np.size(agrees) - np.count_nonzero(agrees)} of {expected.size} "
            f"elements: at {list(first)} it is {actual[first]}, "
            f"but in plain Python {expected[first]}"
        )
