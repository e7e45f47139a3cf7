"""The exact checks of `out=` and of updated arguments, for what compiled code could not clear."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InputError
from ...graph.shapes import Evaluator, TensorType, describe
from ...graph.symbolic import is_data_dependent
from ...graph.tracing import tree
from ..plan.plan import Plan
from .instances import Instance


def flat_out(instance: Instance, out: Any) -> tuple[np.ndarray, ...]:
    """The arrays of `out`, in the order of the outputs that they must match."""
    plan, evaluate = instance.plan, instance.evaluator(data_dependent=False)
    outputs = plan.schedule.outputs
    expected = [parameter.type.describe(evaluate) for parameter in outputs]
    leaves = tree.leaves_like(plan.result, out) if outputs else None
    if leaves is None:
        mirror = str(tree.unflatten(plan.result, iter(expected))).replace("'", "")
        raise InputError(f"out=: expected {mirror}, got {_describe(out)}")
    for parameter, wanted, leaf in zip(outputs, expected, leaves, strict=True):
        if not (isinstance(leaf, np.ndarray) and _fits(leaf, parameter.type, evaluate)):
            raise InputError(
                f"out= for {parameter.label}: expected {wanted}, got {_describe(leaf)}"
            )
    return tuple(map(np.asarray, leaves))


def _fits(array: np.ndarray, type_: TensorType, evaluate: Evaluator) -> bool:
    pairs = zip(array.shape, type_.shape, strict=False)
    return (array.dtype, array.ndim) == (type_.dtype, len(type_.shape)) and all(
        is_data_dependent(size) or given == evaluate(size) for given, size in pairs
    )


def filled_parts(instance: Instance, out: Any) -> Any:
    """`out`, with the leading part in place of each array that is longer than its result."""
    plan = instance.plan
    leaves, shapes = tree.leaves_like(plan.result, out) or [], instance.output_shapes
    if all(tuple(leaf.shape) == shape for leaf, shape in zip(leaves, shapes, strict=True)):
        return out
    parts = (
        leaf if tuple(leaf.shape) == shape else leaf[tuple(map(slice, shape))]
        for leaf, shape in zip(leaves, shapes, strict=True)
    )
    return tree.unflatten(plan.result, parts)


def _describe(item: Any) -> str:
    if isinstance(item, np.ndarray):
        return describe(item.dtype, item.shape)
    length = f" of length {len(item)}" if isinstance(item, tuple | list) else ""
    return (
        f"a dict of {list(item)}" if isinstance(item, dict) else f"a {type(item).__name__}{length}"
    )


def validate_writes(plan: Plan, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
    """Raises unless each array to be written is writable and shares bytes only with what it may."""
    arrays = dict(zip(plan.schedule.inputs, inputs, strict=True))
    for parameter, array in zip(plan.schedule.outputs, outputs, strict=False):
        if parameter.alias is None or not _is_same_view(array, inputs[parameter.alias]):
            arrays[parameter] = array
    arrays = {key: array for key, array in arrays.items() if isinstance(array, np.ndarray)}
    for parameter, array in arrays.items():
        if parameter.written and not array.flags.writeable:
            came = "one that is read-only or in a foreign byte order"
            raise InputError(f"{parameter.label} is written: expected a writable array, got {came}")
        if parameter.written and _overlaps_itself(array):
            raise InputError(f"{parameter.label} is written, but its elements overlap each other")
    for (first, a), (second, b) in itertools.combinations(arrays.items(), 2):
        # An output may overlap an input that is only read: it is staged.
        is_unsafe = first.written or (second.written and second in plan.schedule.inputs)
        if is_unsafe and np.shares_memory(a, b):
            written, other = (first, second) if first.written else (second, first)
            raise InputError(f"{written.label} is written, but overlaps {other.label}")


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
