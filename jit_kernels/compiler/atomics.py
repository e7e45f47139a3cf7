"""`tl.atomic_add`, with which the blocks of a user's CPU kernel accumulate into one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing import Context, Signature
from numba.extending import intrinsic


@intrinsic
def atomic_add(
    typing_context: Context, array: types.Type, index: types.Type, value: types.Type
) -> Any:
    """Adds `value` to `array[index]` atomically, inside a Numba-compiled CPU kernel.

    It lets the blocks of a kernel, which run on several threads, accumulate into one array. As
    with `numba.cuda.atomic.add`, it orders no other reads or writes. Python cannot call it.

    Parameters
    ----------
    array : numpy.ndarray
        A writable array of integers or floats.
    index : int or tuple of int
        One index for each axis. A negative index counts from the end.
    value : int or float
        The number to add, which is converted to the array's dtype.

    Returns
    -------
    int or float
        The element as it was before the addition.

    Examples
    --------
    >>> import numba
    >>> @numba.njit
    ... def count(values, counts):
    ...     for value in values:
    ...         tl.atomic_add(counts, value, 1)
    >>> counts = np.zeros(3, np.int64)
    >>> count(np.array([0, 2, 2]), counts)
    >>> counts
    array([1, 0, 2])
    """
    indices = tuple(index) if isinstance(index, types.BaseTuple) else (index,)
    if not (
        isinstance(array, types.Array)
        and array.mutable
        and isinstance(array.dtype, types.Integer | types.Float)
        and len(indices) == array.ndim
        and all(isinstance(item, types.Integer) for item in indices)
    ):
        return None

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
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


# `tl.atomic_add` imports this module on first use, which may be while Numba types a kernel. Numba
# has read its registries by then, so it must read them again.
cpu_target.typing_context.refresh()
