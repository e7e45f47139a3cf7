"""Traces the calls of the methods of random generators, by way of `libraries/draws.py`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..libraries.draws import GeneratorStream, LegacyStream, PythonStream, permute_array
from ..libraries.streams import address_of, is_generator
from ..lists.traced_list import TracedList
from ..numpy_api.dispatch import Array
from ..tracing.operands import current
from ..tracing.recorder import NotNativeError, graph_break, refusal, require_native
from ..tracing.tensor import Tensor
from .access import item_of
from .comprehensions import as_traced, listed
from .containers import OuterList
from .context import context
from .inputs import new_input
from .iterables import as_steps
from .objects import OuterObject

_STREAMS = {"Generator": GeneratorStream, "RandomState": LegacyStream, "Random": PythonStream}


def draw(generator: OuterObject, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call of the method `name` of a random generator."""
    trace, source, kind = context(), generator.source, generator.plain_type
    if id(generator) not in trace.generators:
        trace.guards.check(f"{trace.guards.constant(is_generator)}({source.code})")
        address = new_input(source, address_of(generator.real), address_of).value
        trace.generators[id(generator)] = source, address
    stream = _STREAMS[kind.__name__](trace.generators[id(generator)][1], kind, _Sequences())
    try:
        with trace.call(name):
            method = None if name.startswith("_") else getattr(stream, name, None)
            require_native(method is not None and _takes(method, args, kwargs), "for this call")
            return method(*args, **kwargs)  # type: ignore[misc]
    except NotNativeError as error:
        raise graph_break(
            str(error).partition(": ")[2].replace("it", name, 1), is_allowed=True
        ) from None


def _takes(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


class _Sequences:
    """The operations on lists and arrays that `choice`, `sample` and `shuffle` need."""

    def item_at(self, items: object, position: object) -> Any:
        return item_of(items, position)

    def length(self, items: object) -> Any:
        return context().adapt(len)(items)

    def gathered(self, items: object, positions: Array) -> Any:
        steps = as_steps(positions)
        assert steps is not None
        return listed(steps.mapped(lambda position: item_of(current(items), position.item())))

    def permute(self, items: object, positions: Array) -> None:
        if isinstance(items, Tensor | np.ndarray):
            permute_array(items, positions)
        elif type(items) in (list, OuterList, TracedList):
            as_traced(items).rearrange(positions)
        else:
            raise refusal("only a flat list or an array can be shuffled natively")
