"""The fields of attention's argument block that all devices share."""

from __future__ import annotations

from .axes import StridedAxis, axes_of, merged
from .blocks import Word
from .buffers import BufferSlice

#: The operands, in the order in which each batch axis lists their strides.
MATRICES = "queries", "keys", "values", "mask", "out"


def attention_fields(*matrices: BufferSlice) -> tuple[dict[str, Word], list[StridedAxis]]:
    """Returns the sizes, addresses and strides of the `MATRICES`, and their batch axes."""
    queries, keys, values, mask, out = matrices
    *batch, query_count, value_depth = out.shape
    depth, key_count = queries.shape[-1], values.shape[-2]
    whole = (
        queries.broadcast_to((*batch, query_count, depth)),
        keys.broadcast_to((*batch, keys.shape[-2], key_count)),
        values.broadcast_to((*batch, key_count, value_depth)),
        mask.broadcast_to((*batch, query_count, key_count)),
        out,
    )
    fields: dict[str, Word] = {"query_count": query_count, "key_count": key_count}
    fields |= {"depth": depth, "value_depth": value_depth}
    for name, matrix in zip(MATRICES, whole, strict=True):
        *_, down, across = matrix.strides
        fields |= {name: matrix, f"{name}_down": down, f"{name}_across": across}
    return fields, merged(axes_of(tuple(batch), [matrix.strides for matrix in whole]))
