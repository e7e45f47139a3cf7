"""Storage formats: how a tensor lies in memory when that differs from its logical shape.

Storing and loading are ordinary views and copies, so they run on every device, and a value that
is loaded only to be stored again never moves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...errors import InputError
from .. import ops
from .. import symbolic as sym
from ..ir import Graph, Value, constant
from ..symbolic import Shape
from . import build

#: The elements in a block of a blocked axis.
BLOCK = 16


@dataclass(frozen=True)
class StorageFormat:
    """A storage format that moves the logical axis `axis` to the end."""

    name: str
    axis: int
    least_rank: int

    def stored_shape(self, graph: Graph, shape: Shape) -> Shape:
        self._require_rank(graph, shape)
        return self._order(len(shape)).permute(shape)

    def logical_shape(self, stored_shape: Shape, bound_shape: Shape) -> Shape:
        """Translates a shape that a kernel reports for a result of at most `bound_shape`."""
        return self._order(len(stored_shape)).inverse.permute(stored_shape)

    def store(self, graph: Graph, value: Value) -> Value:
        """Returns `value` in its stored shape, perhaps as a view that lowering will make dense."""
        shape = self.stored_shape(graph, value.shape)
        if (stored := self._source_of(value)) is not None:
            return build.reshape(graph, stored, shape)
        return _viewed(graph, value, [self._order(value.rank)])

    def load(self, graph: Graph, stored_value: Value, logical_shape: Shape) -> Value:
        stored = build.reshape(graph, stored_value, self.stored_shape(graph, logical_shape))
        return _viewed(graph, stored, self._loading_views(logical_shape))

    def _order(self, rank: int) -> ops.Transpose:
        axis = self.axis % rank
        return ops.Transpose((*range(axis), *range(axis + 1, rank), axis))

    def _loading_views(self, shape: Shape) -> list[ops.View]:
        return [self._order(len(shape)).inverse]

    def _source_of(self, value: Value) -> Value | None:
        """Returns the stored value that `value` was loaded from, if any."""
        for view in reversed(self._loading_views(value.shape)):
            if value.op != view:
                return None
            [value] = value.operands
        return value

    def _require_rank(self, graph: Graph, shape: Shape) -> None:
        message = f"format {self.name} takes at least {self.least_rank} axes, got {len(shape)}"
        graph.require(int(len(shape) >= self.least_rank), message)


@dataclass(frozen=True)
class BlockedFormat(StorageFormat):
    """A storage format that cuts `axis` into blocks, and pads the last block with zeros.

    The position within a block comes last in storage, and the block's number at `blocks_at`.
    """

    #: The axis of the logical shape at which the block's number goes.
    blocks_at: int

    def stored_shape(self, graph: Graph, shape: Shape) -> Shape:
        self._require_rank(graph, shape)
        return self._order(len(shape)).permute(self._split(shape))

    def logical_shape(self, stored_shape: Shape, bound_shape: Shape) -> Shape:
        rank = len(bound_shape)
        axis, split = self.axis % rank, self._order(rank).inverse.permute(stored_shape)
        size = sym.minimum(split[axis] * BLOCK, bound_shape[axis])
        return (*split[:axis], size, *split[axis + 2 :])

    def store(self, graph: Graph, value: Value) -> Value:
        shape, axis = self.stored_shape(graph, value.shape), self.axis % value.rank
        if (stored := self._source_of(value)) is not None:
            return self._with_zero_padding(graph, build.reshape(graph, stored, shape), value.shape)
        views = [ops.Reshape(self._split(value.shape)), self._order(value.rank)]
        missing = self._padded(value.shape)[axis] - value.shape[axis]
        if missing != 0:
            filling = (*value.shape[:axis], missing, *value.shape[axis + 1 :])
            zeros = _viewed(graph, constant(0, value.dtype), [ops.Expand(filling)])
            if value.data is not None and zeros.data is not None:
                value = constant(np.concatenate([value.data, zeros.data], axis))
            else:
                value = graph.add(ops.Concat(axis), value, zeros)
        return _viewed(graph, value, views)

    def _with_zero_padding(self, graph: Graph, stored: Value, shape: Shape) -> Value:
        """Clears the padding of `stored` in place, since a kernel may leave anything there."""
        rest = shape[self.axis] % BLOCK
        if rest == 0:
            return stored
        blocks_at = self.blocks_at % len(shape)
        ranges = {
            blocks_at: (shape[self.axis] // BLOCK, 1, sym.minimum(rest, 1)),
            len(shape): (rest, 1, BLOCK - rest),
        }
        padding = ops.Update(build.region(stored.shape, ranges))
        return graph.add(padding, stored, constant(0, stored.dtype))

    def _order(self, rank: int) -> ops.Transpose:
        """Returns the transpose from the shape that `_split` gives to the stored one."""
        axis = self.axis % rank
        order = [*range(axis), *range(axis + 2, rank + 1), axis + 1]
        order.insert(self.blocks_at % rank, axis)
        return ops.Transpose(tuple(order))

    def _loading_views(self, shape: Shape) -> list[ops.View]:
        unblocking = self._order(len(shape)).inverse, ops.Reshape(self._padded(shape))
        return [*unblocking, build.region(shape, {})]

    def _split(self, shape: Shape) -> Shape:
        axis = self.axis % len(shape)
        return (*shape[:axis], sym.ceil_divide(shape[axis], BLOCK), BLOCK, *shape[axis + 1 :])

    def _padded(self, shape: Shape) -> Shape:
        axis = self.axis % len(shape)
        return (*shape[:axis], sym.ceil_divide(shape[axis], BLOCK) * BLOCK, *shape[axis + 1 :])


def _viewed(graph: Graph, value: Value, views: list[ops.View]) -> Value:
    """Applies `views`: to a constant at once, so that it is stored once even without the passes."""
    for view in views:
        if value.data is not None and view.is_static:
            value = constant(view.of_array(value.data))
        else:
            value = graph.add(view, value)
    return value


NHWC = StorageFormat("NHWC", axis=1, least_rank=3)
NC1HWC0 = BlockedFormat("NC1HWC0", axis=1, least_rank=3, blocks_at=1)
#: [..., K, N] is stored as [..., ceil(N / 16), K, 16].
PANELS = BlockedFormat("panels", axis=-1, least_rank=2, blocks_at=-2)

_FORMATS = {known.name: known for known in (NHWC, NC1HWC0, PANELS)}


def storage_format(name: str) -> StorageFormat:
    if not isinstance(name, str) or name not in _FORMATS:
        raise InputError(f"expected a storage format among {', '.join(_FORMATS)}, got {name!r}")
    return _FORMATS[name]
