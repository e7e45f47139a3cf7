"""The elements of small tensors as symbolic numbers, for tensors that decide shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from ..base.abi import MOST_READ_ELEMENTS
from ..base.device_names import CPU
from ..base.dtypes import is_low_bit
from ..base.messages import needs_value
from ..errors import InputError, UnsupportedError
from .ir import Graph, Node, Op, Value
from .shapes import Require, Shapes, TensorType
from .symbolic import DataDependent, Int, is_data_dependent


@dataclass(frozen=True)
class ReadHost(Op):
    """Reads its operand's elements into `symbols`. Later sizes are bound once it has run."""

    symbols: tuple[DataDependent, ...]

    deterministic = False

    @property
    def has_effects(self) -> bool:
        return True

    def host_operands(self, node: Node) -> set[int]:
        return {0}

    def infer(self, require: Require, *inputs: Value) -> list[TensorType]:
        return []


class _Reach(Enum):
    """The sources from which a tensor's elements may be derived."""

    SIZES = auto()
    #: Like `INPUTS`, but only a trial: it records no reads and no guards.
    TRIAL = auto()
    #: Like `TRIAL`, but only scalar inputs may be read.
    NUMBERS = auto()
    INPUTS = auto()


def known_contents(graph: Graph, value: Value) -> np.ndarray | None:
    """Returns `value`'s elements as an object array, if sizes and constants alone give them."""
    return _contents(graph, value, _Reach.SIZES)


def host_contents(graph: Graph, value: Value) -> np.ndarray | None:
    """Returns the elements of `value`, if sizes, constants and small inputs give them.

    The inputs that it reads become part of the bind key.
    """
    known = known_contents(graph, value)
    if known is None and _contents(graph, value, _Reach.TRIAL) is not None:
        return _contents(graph, value, _Reach.INPUTS)
    return known


def contents_at_run(graph: Graph, value: Value, role: str) -> np.ndarray:
    """Returns the elements of `value`, read after their task has run if Bind cannot derive them."""
    known = host_contents(graph, value)
    return read_by_task(graph, value, role) if known is None else known


def number_contents(graph: Graph, value: Value) -> np.ndarray | None:
    """Returns the elements of `value`, if sizes, constants and scalar inputs give them.

    Unlike `host_contents`, it guards no size.
    """
    known = known_contents(graph, value)
    if known is None and _contents(graph, value, _Reach.NUMBERS) is not None:
        return _contents(graph, value, _Reach.INPUTS)
    return known


def read_by_task(graph: Graph, value: Value, role: str) -> np.ndarray:
    """Returns the elements of `value` as symbols that get their values once it is computed."""
    if value not in graph.shapes.task_reads:
        if (shape := _small_shape(graph, value, _Reach.INPUTS)) is None:
            raise UnsupportedError(
                f"{graph.location}: {role} must be at most {MOST_READ_ELEMENTS} numbers of at most "
                "int64 or float64, and their count cannot depend on data"
            )
        graph.shapes.task_reads[value] = _new_symbols(graph, value, shape, role)
    return graph.shapes.task_reads[value]


def numbers(graph: Graph, value: Value, role: str) -> list[Any]:
    """Returns the elements of a tensor that decides a shape. `role` names it in errors."""
    return list(contents_at_run(graph, value, role).flat)


def integers(graph: Graph, value: Value, role: str) -> list[Int]:
    if value.dtype.kind not in "biu" and value.size != 0:
        raise InputError(f"{graph.location}: {role} must be an integer, got {value.dtype}")
    return numbers(graph, value, role)


def reported_sizes(graph: Graph, value: Value) -> tuple[DataDependent, ...]:
    """Returns symbols for an int64 vector that a built-in kernel has filled with valid sizes."""
    symbols = tuple(
        graph.shapes.new_data_dependent() for _ in range(graph.shapes.example(value.size))
    )
    graph.add_node(ReadHost(symbols), value)
    return symbols


def object_array(elements: Iterable[object], shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(math.prod(shape), object)
    array[:] = list(elements)
    return array.reshape(shape)


def _new_symbols(graph: Graph, value: Value, shape: tuple[int, ...], role: str) -> np.ndarray:
    node = value.node
    # Read a concatenation part by part, so that the 4 of a shape such as [n, 4] stays known.
    if node and node.op.joins:
        parts = (contents_at_run(graph, operand, role) for operand in node.inputs)
        if (joined := node.op.fold(node, *parts)) is not None:
            return joined
    symbols = tuple(graph.shapes.new_data_dependent(value.dtype) for _ in range(math.prod(shape)))
    graph.add_node(ReadHost(symbols), value)
    return object_array(symbols, shape)


def _contents(graph: Graph, root: Value, reach: _Reach) -> np.ndarray | None:
    memo = graph.contents.setdefault(reach, {})
    stack = [root]
    while stack:
        value = stack[-1]
        if value in memo:
            stack.pop()
        elif (shape := _small_shape(graph, value, reach)) is None:
            memo[value] = None
        elif value.node is None:
            memo[value] = _leaf_contents(graph, value, shape, reach)
        elif missing := [operand for operand in value.operands if operand not in memo]:
            stack.extend(missing)
        else:
            operands: list[Any] = [memo[operand] for operand in value.operands]
            foldable = all(operand is not None for operand in operands)
            # To sum an input of any length here would take a variant for each length.
            if value.node.op.reduces and not _has_fixed_shape(value.operands[0]):
                foldable = False
            memo[value] = value.node.op.fold(value.node, *operands) if foldable else None
    return memo[root]


def _has_fixed_shape(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.shape)


def _small_shape(graph: Graph, value: Value, reach: _Reach) -> tuple[int, ...] | None:
    """Returns the shape of `value` if the shape program can hold its elements, and else None."""
    # A register is an int64 or a float64.
    if value.dtype.kind not in "biuf" or value.dtype in (np.uint64, np.float16):
        return None
    if is_low_bit(value.dtype) or value.dtype.itemsize > 8:
        return None
    if is_data_dependent(*value.shape) or (reach is _Reach.SIZES and not _has_fixed_shape(value)):
        return None
    if math.prod(max(graph.shapes.example(size), 1) for size in value.shape) > MOST_READ_ELEMENTS:
        return None
    fixed = graph.shapes.guard if reach is _Reach.INPUTS else graph.shapes.example
    shape = tuple(map(fixed, value.shape))
    return shape if min(shape, default=0) >= 0 else None


def _leaf_contents(
    graph: Graph, value: Value, shape: tuple[int, ...], reach: _Reach
) -> np.ndarray | None:
    if value.data is not None:
        plain = float if value.dtype.kind == "f" else int
        return object_array(map(plain, value.data.flat), shape)
    if reach is _Reach.SIZES or (reach is _Reach.NUMBERS and shape):
        return None
    position = next((i for i, source in enumerate(graph.inputs) if source.value is value), None)
    if position is None:  # The value is a loop's state.
        return None
    source = graph.inputs[position]
    if source.device != CPU:
        return None
    if source.example is None and reach is _Reach.INPUTS:
        raise needs_value(source.name)
    example = np.zeros(shape) if source.example is None else source.example
    shapes = graph.shapes if reach is _Reach.INPUTS else Shapes()
    elements = enumerate(np.asarray(example, value.dtype).flat)
    return object_array((shapes.read(position, *element) for element in elements), shape)
