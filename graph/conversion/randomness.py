"""Decides whether a call of `random`, `numpy.random` or `scipy.stats` can happen while tracing."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...libraries import package_of
from ..calls.generators import TracedGenerator, as_traced, is_generator, is_local, made_by
from ..calls.python_tasks import draw, fall_back
from ..tracing.operands import as_tensor
from ..tracing.recorder import recorder, refusal

#: The functions of `numpy.random` that are no methods of its global generator, and those methods.
_GLOBAL_METHODS = {"seed": "seed", "sample": "random_sample", "ranf": "random_sample"}


def must_be_traced(item: Any) -> bool:
    """Whether it is a generator that would not give the same numbers each time that this runs."""
    return is_generator(item) and (not is_local(item) or recorder().is_older(item))


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: bool) -> Any:
    """`NotImplemented` for any other function, and for one that may run as it is."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    numpys: Any = sys.modules.get("numpy.random")
    if is_generator(owner):
        # Python's own generator only picks among stand-ins, or computes with them.
        if must_be_traced(owner) or (is_traced and not isinstance(owner, random.Random)):
            return getattr(as_traced(owner), name)(*args, **kwargs)
        return function(*args, **kwargs)
    if name == "rvs" and package_of(type(owner).__module__) == "scipy":
        is_repeatable = not is_traced and kwargs.get("random_state") is not None
        return NotImplemented if is_repeatable else fall_back(function, args, kwargs, "is random")
    if function is random.Random:
        return _new(function, random.Random, [*args, *kwargs.values()], is_traced)
    if not numpys or function is not getattr(numpys, name, None):
        return NotImplemented
    if name in _GLOBAL_METHODS:
        return draw(numpys.random.__self__, _GLOBAL_METHODS[name], *args, **kwargs)
    kind = {"default_rng": numpys.Generator, "RandomState": numpys.RandomState}.get(name)
    has_seed = isinstance(function, type) and name != "Generator"
    if kind or has_seed:
        return _new(function, kind, [*args, *kwargs.values()], is_traced)
    return NotImplemented


def _new(function: Any, kind: type | None, seeds: Sequence[Any], is_traced: bool) -> Any:
    """Without a `kind`, it makes a part of a generator."""
    if seeds and (isinstance(seeds[0], TracedGenerator) or is_generator(seeds[0])):
        return seeds[0]
    seeds = [seed for seed in seeds if seed is not None]
    if seeds and not is_traced:
        return NotImplemented
    if kind is None:
        problem = f"{function.__name__} needs a constant seed here"
        raise refusal(f"{problem}; use default_rng, or pass a generator")
    return made_by(function, kind, *map(as_tensor, seeds))
