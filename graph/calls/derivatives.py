"""Calls of kernels and host tasks that declare their derivative with `vjp=`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...base.tree import flatten, unflatten
from .. import symbolic as sym
from ..builders import build
from ..ir import Value
from ..tracing.operands import as_target, as_tensor, current
from ..tracing.promotion import cast
from ..tracing.recorder import graph, recorder, refusal
from ..tracing.storage import Storage
from ..tracing.tensor import Tensor


def call_with_rule(
    record: Callable[..., Any],
    name: str,
    rule: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Records a call with `record`, and marks `rule` as its derivative.

    `rule(cotangent, result, *args, **kwargs)` returns a cotangent for each of `args`. The arrays
    that the call updates count as its last results, and `args` have them as they were.
    """
    given = tuple(as_target(x) if type(current(x)) is np.ndarray else current(x) for x in args)
    given = tuple(as_tensor(x) if type(x) is list else x for x in given)
    arguments = flatten((given, dict(kwargs)), leaves := list[Any]())
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    before = [x.value for x in tensors]
    versions = [x.storage.value for x in tensors]
    returned = record(*given, **kwargs)
    updated = [x for x, old in zip(tensors, versions, strict=True) if x.storage.value is not old]
    whole = (*([] if returned is None else [returned]), *updated)
    structure = flatten(whole[0] if len(whole) == 1 else whole, results := list[Any]())

    def pull_back(*groups: Sequence[Value]) -> list[Value | None]:
        cotangent, result = (unflatten(structure, _like(results, x)) for x in groups[:2])
        operands = _like(tensors, groups[2])
        items, named = unflatten(
            arguments, (next(operands) if isinstance(x, Tensor) else x for x in leaves)
        )
        found = recorder().adapt(rule)(cotangent, result, *items, **named)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) != len(items):
            raise refusal(
                f"{name}: expected vjp= to give {len(items)} cotangents, got {len(found)}"
            )
        cotangents = list(_fitted(items, found))
        return cotangents + [None] * (len(tensors) - len(cotangents))

    with recorder().call(name):
        marked = recorder().differentiated_as(before, [x.value for x in results], pull_back)
    count = len(results) - len(updated)
    for tensor, value in zip(updated, marked[count:], strict=True):
        tensor.write(value)
    return unflatten(flatten(returned, []), _like(results, marked))


def _like(tensors: Sequence[Tensor], values: Sequence[Value]) -> Iterator[Tensor]:
    for old, value in zip(tensors, values, strict=True):
        yield Tensor(Storage(value), is_scalar=old.is_scalar, is_number=old.is_number)


def _fitted(item: Any, cotangent: Any) -> Iterator[Value | None]:
    """Yields the cotangent of each array and number in an argument, checked against its shape."""
    if isinstance(item, tuple):
        parts = [None] * len(item) if cotangent is None else cotangent
        for pair in zip(item, parts, strict=True):
            yield from _fitted(*pair)
    elif isinstance(item, Tensor) and cotangent is None:
        yield None
    elif isinstance(item, Tensor):
        like, value = item.value, as_tensor(cotangent).value
        fits = sym.every(int(value.rank == like.rank), *map(sym.equal, value.shape, like.shape))
        with graph().at(graph().location, [like, value]):
            graph().require(fits, "expected vjp= to give a cotangent of its argument's shape")
        yield build.reshape(graph(), cast(value, like.dtype), like.shape)
