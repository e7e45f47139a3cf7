"""Tasks that hand arrays to a Python function. They are the only ones that take the GIL."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...abi import Kind
from ...device_names import CPU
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
    """`function` gets an array for each slice: a view not to be kept, or a copy from a GPU."""
    slices = [*reads, *writes]
    words: list[Word] = []
    for x in slices:
        words += [
            x,
            0 if x.device == CPU else BufferSlice.of_device_state(x.device),
            *x.shape,
            *x.strides,
        ]

    def run(block: list[int]) -> None:
        rest = iter(block)
        function(*[_array(x, rest) for x in slices])

    return Task(
        name=name,
        category="host",
        kind=Kind.PYTHON,
        routine=run,
        arguments=words,
        reads=reads,
        writes=writes,
        blocks=1,
        work=0,
    )


def _array(slice_: BufferSlice, words: Iterator[int]) -> np.ndarray:
    address, state, rank = next(words), next(words), len(slice_.shape)
    shape, strides = (tuple(itertools.islice(words, rank)) for _ in range(2))
    # NumPy's interface has no name for a dtype such as bfloat16.
    bits = np.dtype((np.void, slice_.dtype.itemsize))
    array = array_at(address, shape, bits, strides or None)
    if state and array.size:
        low, high = np.lib.array_utils.byte_bounds(array)
        copy = registry.accelerator(slice_.device).download(low, high - low, state)
        array = np.ndarray(shape, bits, copy, address - low, strides)
    return array.view(slice_.dtype)
