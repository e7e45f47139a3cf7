"""What the blocks of a user's tiled kernel need to accumulate into one array on the CPU."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic


@intrinsic
def atomic_add(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """`array[index] += value` as one step, inside a Numba function. Returns the old element."""
    indices = tuple(index) if isinstance(index, types.BaseTuple) else (index,)
    if not (
        isinstance(array, types.Array)
        and array.mutable
        and isinstance(array.dtype, types.Integer | types.Float)
        and len(indices) == array.ndim
        and all(isinstance(item, types.Integer) for item in indices)
    ):
        return None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        made, given = context.make_array(array)(context, builder, values[0]), values[1]
        given = (
            cgutils.unpack_tuple(builder, given) if isinstance(index, types.BaseTuple) else [given]
        )
        wide = [
            context.cast(builder, *pair, types.intp) for pair in zip(given, indices, strict=True)
        ]
        element = cgutils.get_item_pointer(
            context,
            builder,
            array,
            made,
            wide,
            wraparound=True,
            boundscheck=context.enable_boundscheck,
        )
        operation = "fadd" if isinstance(array.dtype, types.Float) else "add"
        return builder.atomic_rmw(operation, element, values[2], "monotonic")

    return array.dtype(array, index, array.dtype), generate


# `tl.atomic_add` imports this module on first use, which may be while Numba types a kernel. By then
# it has read the declarations that it knows of.
cpu_target.typing_context.refresh()
