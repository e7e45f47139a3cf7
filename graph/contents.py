"""The elements of small tensors as symbolic numbers, for tensors that decide shapes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import InputError, UnsupportedError
from .ir import Graph, Value
from .symbolic import Int

#: Larger tensors are data. NumPy allows 64 axes, and padding takes two numbers for each.
MOST_ELEMENTS = 128


def known_contents(graph: Graph, value: Value) -> np.ndarray | None:
    """An object array of the elements of `value`, if sizes and constants alone give them."""
    return _contents(graph, value, read_inputs=False)


def host_contents(graph: Graph, value: Value) -> np.ndarray | None:
    """Like `known_contents`, but reads small inputs too, which makes them part of the bind key."""
    known = known_contents(graph, value)
    return _contents(graph, value, read_inputs=True) if known is None else known


def numbers(graph: Graph, value: Value, role: str) -> list[Any]:
    """The elements of a tensor that Bind cannot do without."""
    contents = host_contents(graph, value)
    if contents is None:
        raise UnsupportedError(
            f"{graph.place}: {role} must follow from sizes, constants and small inputs, "
            "but it is computed from data"
        )
    return list(contents.flat)


def integers(graph: Graph, value: Value, role: str) -> list[Int]:
    if value.dtype.kind not in "biu" and value.size != 0:
        raise InputError(f"{graph.place}: {role} must be an integer, got {value.dtype}")
    return numbers(graph, value, role)


def object_array(elements: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(math.prod(shape), object)
    array[:] = list(elements)
    return array.reshape(shape)


def _contents(graph: Graph, root: Value, read_inputs: bool) -> np.ndarray | None:
    memo = graph.contents.setdefault(read_inputs, {})
    stack = [root]
    while stack:
        value = stack[-1]
        if value in memo:
            stack.pop()
        elif (shape := _small_shape(graph, value, read_inputs)) is None:
            memo[value] = None
        elif value.node is None:
            memo[value] = _leaf_contents(graph, value, shape, read_inputs)
        elif missing := [operand for operand in value.operands if operand not in memo]:
            stack.extend(missing)
        else:
            operands: list[Any] = [memo[operand] for operand in value.operands]
            foldable = all(operand is not None for operand in operands)
            memo[value] = value.node.op.fold(value.node, *operands) if foldable else None
    return memo[root]


def _small_shape(graph: Graph, value: Value, may_guard: bool) -> tuple[int, ...] | None:
    """The shape of `value`, if the shape program can hold its elements."""
    # A register is an int64 or a float64.
    if value.dtype.kind not in "biuf" or value.dtype in (np.uint64, np.float16, np.longdouble):
        return None
    if not may_guard and not all(isinstance(size, int) for size in value.shape):
        return None
    if math.prod(max(graph.shapes.example(size), 1) for size in value.shape) > MOST_ELEMENTS:
        return None
    return tuple(map(graph.shapes.guard, value.shape))


def _leaf_contents(
    graph: Graph, value: Value, shape: tuple[int, ...], read_inputs: bool
) -> np.ndarray | None:
    if value.data is not None:
        plain = float if value.dtype.kind == "f" else int
        return object_array(map(plain, value.data.flat), shape)
    if not read_inputs:
        return None
    position, source = next((i, s) for i, s in enumerate(graph.inputs) if s.value is value)
    if source.example is None:
        raise needs_value(source.name)
    elements = enumerate(np.asarray(source.example, value.dtype).flat)
    return object_array((graph.shapes.read(position, *element) for element in elements), shape)


def needs_value(name: str) -> InputError:
    return InputError(f'input "{name}" decides a size or a branch: expected its value on the host')
