"""Tasks that hand arrays to a Python function. They are the only ones that take the GIL."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...base.abi import Kind
from ...base.device_names import CPU
from ..devices import registry
from ..native.ffi import array_at
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task


def callback(
    name: str,
    function: Callable[..., None],
    reads: Sequence[BufferSlice],
    writes: Sequence[BufferSlice] = (),
) -> Task:
    """Returns a task that calls `function` with a NumPy array for each slice.

    Each is a view that must not be kept, or a copy from a GPU.
    """
    slices = [*reads, *writes]
    words: list[Word] = []
    for x in slices:
        words += [
            x,
            0 if x.device == CPU else BufferSlice.of_device_state(x.device),
            *x.shape,
            *x.strides,
        ]
    types = [(x.dtype, len(x.shape), x.device) for x in slices]
    return Task(
        name=name,
        category="host",
        kind=Kind.PYTHON,
        routine=functools.partial(_run, function, types),
        arguments=words,
        reads=reads,
        writes=writes,
        blocks=1,
        work=0,
    )


def _run(
    function: Callable[..., None], types: Sequence[tuple[np.dtype, int, str]], block: list[int]
) -> None:
    words = iter(block)
    function(*[_array(*type_, words) for type_ in types])


def _array(dtype: np.dtype, rank: int, device: str, words: Iterator[int]) -> np.ndarray:
    address, state = next(words), next(words)
    shape, strides = (tuple(itertools.islice(words, rank)) for _ in range(2))
    # NumPy's interface has no name for a dtype such as bfloat16.
    bits = np.dtype((np.void, dtype.itemsize))
    array = array_at(address, shape, bits, strides or None)
    if state and array.size:
        low, high = np.lib.array_utils.byte_bounds(array)
        copy = registry.accelerator(device).download(low, high - low, state)
        array = np.ndarray(shape, bits, copy, address - low, strides)
    return array.view(dtype)
