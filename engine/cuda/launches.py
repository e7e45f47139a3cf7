"""What the lowering functions of the built-in CUDA kernels share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...graph import symbolic as sym
from ...graph.shapes import TensorType
from ...graph.symbolic import Int
from ..codegen.teams import LaunchGrid
from ..lowering.emitter import Emitter
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.commands import Launch
from . import images
from .driver import driver


def grid_of(device: str) -> LaunchGrid:
    gpu = driver().gpu(device)
    return LaunchGrid(gpu.threads, gpu.most_blocks)


def launch_of(
    image: images.BuiltIn,
    device: str,
    arguments: Sequence[Word],
    blocks: Int,
    kind: type[Launch] = Launch,
    **fields: Any,
) -> Launch:
    """Returns a launch of a built-in kernel, with at most the blocks that fill the GPU.

    Built-in kernels use grid-stride loops, so any grid is correct.
    """
    gpu = driver().gpu(device)
    return kind(
        function=images.GpuKernel(image, gpu),
        device=device,
        arguments=arguments,
        grid=(sym.minimum(blocks, gpu.most_blocks), 1, 1),
        block=(gpu.threads, 1, 1),
        is_built_in=True,
        **fields,
    )


def emit(
    emitter: Emitter,
    name: str,
    image: images.BuiltIn,
    arguments: Sequence[Word],
    blocks: Int,
    reads: Sequence[BufferSlice],
    writes: Sequence[BufferSlice],
) -> None:
    emitter.emit(
        launch_of(image, emitter.device, arguments, blocks, name=name, reads=reads, writes=writes)
    )


def words_of(axes: Iterable[StridedAxis]) -> list[Int]:
    """Returns each axis's size and strides, as a flat list of kernel parameters."""
    return [number for axis in axes for number in (axis.size, *axis.strides)]


def scratch(device: str, size: Int) -> BufferSlice:
    return BufferSlice.new(TensorType(np.dtype(np.uint8), (size,)), device)
