"""`exe.check`: the executable beside its plain function, each on copies of the arguments."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...descriptors import describe
from ...errors import MismatchError, ThunklineError
from ...graph.calls.generators import global_generators, is_generator, state_of, watching
from ...members import Member, contents


def check(
    name: str,
    functions: Sequence[Callable[..., Any]],
    given: Mapping[str, Any],
    count: int,
    static: Container[str],
    variables: Sequence[Member],
    generators: Sequence[Any],
) -> None:
    """`functions` are the plain one and the executable. The first `count` go by position."""
    outcomes: list[dict[str, Any]] = []
    watched = [*global_generators(), *generators]
    for function in functions:
        before = [member.get() for member in variables]
        copies = _copied(given, static)
        args, named = list(copies.values())[:count], dict(list(copies.items())[count:])
        with watching(watched, rewinds=True):
            try:
                result = function(*args, **named)
                outer = [member.get() for member in variables]
            except Exception as error:
                if outcomes and isinstance(error, ThunklineError):
                    raise
                raise MismatchError(f"{name}: plain Python raised {error!r}") from error
            finally:
                for member, value in zip(variables, before, strict=True):
                    member.set(value)
            states = pickle.dumps(list(map(state_of, watched)))
        outcomes.append(
            {"the result": result, "an outer variable": outer, "a random generator": states}
            | {f'argument "{key}"': item for key, item in copies.items() if key not in static}
        )
    expected, actual = outcomes
    for where, value in expected.items():
        for difference in _differences(where, actual[where], value, set()):
            raise MismatchError(f"{name}: {difference}")


def _copied(given: Mapping[str, Any], static: Container[str]) -> dict[str, Any]:
    """The copies of arrays have the same strides, since those decide what is a view."""
    memo: dict[int, Any] = {id(item): item for key, item in given.items() if key in static}
    pending, seen = list(given.values()), set(memo)
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if type(item) is np.ndarray and item.size and not item.dtype.hasobject:
            low, high = byte_bounds(item)
            memory = np.empty(high - low, np.uint8)
            made = np.ndarray(item.shape, item.dtype, memory, item.ctypes.data - low, item.strides)
            made[...], made.flags.writeable = item, item.flags.writeable
            memo[id(item)] = made
        pending += item if isinstance(item, tuple) else (contents(item) or {}).values()
    return copy.deepcopy(dict(given), memo)


def _differences(where: str, actual: Any, expected: Any, seen: set[int]) -> Iterator[str]:
    if is_generator(expected):
        actual, expected = (pickle.dumps(state_of(item)) for item in (actual, expected))
    members = dict(enumerate(expected)) if isinstance(expected, tuple) else contents(expected)
    if members is not None and not hasattr(expected, "__array__"):
        found = dict(enumerate(actual)) if isinstance(actual, tuple) else contents(actual)
        if found is None or list(found) != list(members):
            yield f"{where} is {actual!r:.60}, but in plain Python {expected!r:.60}"
        elif id(expected) not in seen:
            seen.add(id(expected))
            for key, member in members.items():
                yield from _differences(f"{where}[{key!r}]", found[key], member, seen)
    elif isinstance(expected, int | float | complex) or hasattr(expected, "__array__"):
        yield from _numbers(where, _on_host(actual), _on_host(expected))
    elif isinstance(expected, str | bytes | None) and actual != expected:
        yield f"{where} differs from what it is in plain Python"


def _on_host(item: Any) -> np.ndarray:
    """Numba, CuPy and PyTorch each have a way of their own."""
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
