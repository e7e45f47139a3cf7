"""Gathers a plan's constants into runs of bytes, each of which it holds once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..store import weights
from ..tasks.buffers import Buffer

#: For each buffer: the bytes that it lies in, and the offset there of its first element.
Spans: TypeAlias = dict[Buffer, tuple[np.ndarray, int]]


def settle(constants: Iterable[Buffer]) -> Spans:
    """Returns the span of bytes that holds each constant.

    Large spans move to the cache, and their buffers with them, which frees their memory.
    """
    spans: Spans = {}
    for group in _overlapping(dict.fromkeys(constants)):
        arrays: list[Any] = [buffer.data for buffer in group]
        given = weights.span_of(arrays)
        span = weights.keep(given)
        for buffer, data in zip(group, arrays, strict=True):
            offset = buffer.address - given.ctypes.data if data.size else 0
            spans[buffer] = span, offset
            if span is not given:
                buffer.data = np.ndarray(data.shape, data.dtype, span, offset, data.strides)
                buffer.address = buffer.data.ctypes.data
    return spans


def _overlapping(buffers: Iterable[Buffer]) -> Iterator[Sequence[Buffer]]:
    """Yields `buffers` in groups that share no byte with one another. Empty ones are alone."""
    bounds = {}
    for buffer in buffers:
        assert buffer.data is not None
        if buffer.data.size:
            bounds[buffer] = np.lib.array_utils.byte_bounds(buffer.data)
        else:
            yield [buffer]
    group: list[Buffer] = []
    end = 0
    for buffer in sorted(bounds, key=bounds.__getitem__):
        low, high = bounds[buffer]
        if group and low >= end:
            yield group
            group = []
        group.append(buffer)
        end = max(end, high)
    if group:
        yield group
