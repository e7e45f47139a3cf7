"""The exact checks of `out=` and of updated arguments, for what compiled code could not clear."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base import tree
from ...base.messages import describe
from ...errors import InputError
from ..plan.plan import Plan, PlanParameter
from .instances import PlanInstance


def flat_out(instance: PlanInstance, out: object) -> tuple[np.ndarray, ...]:
    """Returns the arrays of `out` in the order of the outputs, which they must match."""
    outputs, result = instance.plan.outputs, instance.loaded.result
    registers = instance.evaluate_formulas()
    leaves = tree.leaves_like(result, out) if outputs else None
    if leaves is None:
        expected = (output.describe(registers) for output in outputs)
        mirror = str(tree.unflatten(result, expected)).replace("'", "")
        raise InputError(f"out=: expected {mirror}, got {_describe(out)}")
    for parameter, leaf in zip(outputs, leaves, strict=True):
        if not (isinstance(leaf, np.ndarray) and _fits(leaf, parameter, registers)):
            wanted = parameter.describe(registers)
            raise InputError(
                f"out= for {parameter.label}: expected {wanted}, got {_describe(leaf)}"
            )
    return tuple(map(np.asarray, leaves))


def _fits(array: np.ndarray, parameter: PlanParameter, registers: np.ndarray) -> bool:
    pairs = zip(array.shape, parameter.shape_at(registers), strict=False)
    return (array.dtype, array.ndim) == (parameter.dtype, len(parameter.shape)) and all(
        size in (None, given) for given, size in pairs
    )


def filled_parts(instance: PlanInstance, out: Any) -> Any:
    """Returns `out`, with each array that is longer than its result cut to the part filled."""
    result = instance.loaded.result
    leaves, shapes = tree.leaves_like(result, out) or [], instance.output_shapes
    if all(tuple(leaf.shape) == shape for leaf, shape in zip(leaves, shapes, strict=True)):
        return out
    parts = (
        leaf if tuple(leaf.shape) == shape else leaf[tuple(map(slice, shape))]
        for leaf, shape in zip(leaves, shapes, strict=True)
    )
    return tree.unflatten(result, parts)


def _describe(item: object) -> str:
    if isinstance(item, np.ndarray):
        return describe(item.dtype, item.shape)
    length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
    return (
        f"a dict of {list(item)}" if isinstance(item, dict) else f"a {type(item).__name__}{length}"
    )


def validate_writes(plan: Plan, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
    """Raises unless each array to be written is writable and shares bytes only with what it may."""
    pairs = list(zip(plan.inputs, inputs, strict=True))
    for parameter, array in zip(plan.outputs, outputs, strict=False):
        if parameter.alias is None or not _is_same_view(array, inputs[parameter.alias]):
            pairs.append((parameter, array))
    arrays = [(i, *pair) for i, pair in enumerate(pairs) if isinstance(pair[1], np.ndarray)]
    for _, parameter, array in arrays:
        if parameter.written and not array.flags.writeable:
            came = "one that is read-only or in a foreign byte order"
            raise InputError(f"{parameter.label} is written: expected a writable array, got {came}")
        if parameter.written and _overlaps_itself(array):
            raise InputError(
                f"{parameter.label} is written, but its elements overlap each other; pass a copy"
            )
    for (_, first, a), (position, second, b) in itertools.combinations(arrays, 2):
        # An output may overlap an input that is only read: it is staged.
        is_unsafe = first.written or (second.written and position < len(inputs))
        if is_unsafe and np.shares_memory(a, b):
            written, other = (first, second) if first.written else (second, first)
            raise InputError(
                f"{written.label} is written, but overlaps {other.label}; pass a copy of one"
            )


def _is_same_view(a: np.ndarray, b: np.ndarray) -> bool:
    return a.ctypes.data == b.ctypes.data and a.strides == b.strides


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for stride, size in sorted(
        (abs(s), n) for s, n in zip(array.strides, array.shape, strict=True)
    ):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False
