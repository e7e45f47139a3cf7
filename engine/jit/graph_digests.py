"""The digest of a traced graph, which is the same in each process that traces the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.ir import Graph, Input
from ...graph.shapes import Shapes
from ...graph.symbolic import Sym
from ..native.cache import digest
from ..store import objects


def content_of(graph: Graph, output_names: Sequence[str]) -> str | None:
    """Returns the digest of a graph, or None if it holds a user's object, such as a kernel."""
    # Each node follows those that it reads, so with them first the pickler never goes deep.
    pickled = objects.dumps((graph.nodes, graph, output_names), _Pickler)
    return digest(pickled) if pickled else None


class _Pickler(objects.Pickler):
    """Writes all that a graph holds, except what belongs to the call that was traced.

    Whatever the compiler takes from that call becomes a guard of the plan.
    """

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, Sym):
            return _with(item, serial=None)
        if isinstance(item, Shapes):
            return _with(item, _examples=None, _all_hold=None)
        if isinstance(item, Input):
            is_number = isinstance(item.example, int | float | complex | np.generic)
            return _with(item, example=is_number and type(item.example))
        return super().reducer_override(item)


def _with(item: object, **attributes: object) -> tuple[Any, ...]:
    return type(item), (), vars(item) | attributes
