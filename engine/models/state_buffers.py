"""The memory that holds a model's state between calls."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...base import system
from ...descriptors import Descriptor
from ...errors import OutOfMemoryError
from ...graph.state_table import WHOLE, StateColumn

# Beyond twice what is needed, so that a short state does not move every few calls.
_SPARE_POSITIONS = 64


class StateBuffers:
    """The tensors of a state, by their rows in the table of `graph/state_table.py`.

    Each method changes `arguments` in one step, so an interruption leaves them in agreement.
    """

    def __init__(self, tensors: Sequence[np.ndarray | Descriptor], axes: Sequence[int]) -> None:
        """Copies each array, with room along its entry of `axes`. A descriptor gives zeros."""
        table = np.zeros((len(tensors), StateColumn.SHAPE + max(x.ndim for x in tensors)), np.int64)
        buffers = []
        for row, tensor, axis in zip(table, tensors, axes, strict=True):
            if isinstance(tensor, Descriptor):
                buffer, axis = np.zeros(tensor.shape, tensor.dtype), WHOLE
            else:
                buffer = tensor.copy() if axis == WHOLE else _with_room(tensor, axis, 0)
            row[StateColumn.AXIS], row[StateColumn.SHAPE :][: tensor.ndim] = axis, tensor.shape
            buffers.append(buffer)
        #: What a call takes after its feeds: the buffers, and then the table.
        self.arguments: tuple[np.ndarray, ...] = (*buffers, table)
        #: The `arguments` on which a call's tasks may have started. Advancing outdates it.
        self.entered: tuple[np.ndarray, ...] | None = None

    @property
    def axes(self) -> list[int]:
        """The axis along which each buffer has room, or `WHOLE`."""
        return self.arguments[-1][:, StateColumn.AXIS].tolist()

    def view(self, row: int) -> np.ndarray:
        """Returns a view of one tensor in its buffer. The next call may change it."""
        buffer, numbers = self.arguments[row], self.arguments[-1][row].tolist()
        if (axis := numbers[StateColumn.AXIS]) == WHOLE:
            return buffer
        start, length = numbers[StateColumn.START], numbers[StateColumn.SHAPE + axis]
        return buffer[(*[slice(None)] * axis, slice(start, start + length))]

    def make_room(self, row: int, axis: int, end: int) -> None:
        """Moves a tensor to a new buffer, unless its own reaches `end` along `axis`."""
        *buffers, table = self.arguments
        if end > buffers[row].shape[axis]:
            tensor, table = self.view(row), table.copy()
            added = end - table.item(row, StateColumn.START) - tensor.shape[axis]
            buffers[row] = _with_room(tensor, axis, added)
            table[row, StateColumn.AXIS], table[row, StateColumn.START] = axis, 0
            self.arguments = (*buffers, table)

    def advance(self, results: tuple[np.ndarray, ...]) -> None:
        """Takes the last outputs of a call: the buffers that it replaces, and the table."""
        arguments = list(self.arguments)
        arguments[-1] = table = results[-1]
        if len(results) > 1:
            [rows] = table[:, StateColumn.IS_REPLACED].nonzero()
            for row, buffer in zip(rows.tolist(), results, strict=False):
                arguments[row] = buffer
        self.arguments = tuple(arguments)
        self.entered = None


def _with_room(tensor: np.ndarray, axis: int, added: int) -> np.ndarray:
    """Returns a larger buffer that begins with `tensor`. Unwritten pages take no memory."""
    shape = list(tensor.shape)
    shape[axis] = 2 * (shape[axis] + added) + _SPARE_POSITIONS
    size = math.prod(shape) * tensor.itemsize
    try:
        memory = system.map_zeros(max(size, 1))
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"the state: the system cannot give {size:,} bytes") from error
    buffer = np.ndarray(shape, tensor.dtype, memory)
    buffer[tuple(map(slice, tensor.shape))] = tensor
    return buffer
