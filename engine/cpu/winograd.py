"""3x3 convolutions by Winograd's method: a transform, 36 products, and a transform back.

The direct product stays in the table. It runs at the sizes where the method does not pay, and on
an image with a NaN, an infinity, an outlier or a hole, which the transforms would smear.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base.abi import record
from ...graph import symbolic as sym
from ...graph.ops.sliding import Convolution
from ...graph.shapes import TensorType
from ...graph.symbolic import Int, Shape
from ...jit_kernels.layouts.arguments import WINOGRAD_IN, WINOGRAD_OUT, WINOGRAD_SIDE
from ...jit_kernels.layouts.host import host
from ..lowering.emitter import Emitter
from ..native.routines import built_in
from ..tasks.axes import StridedAxis
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.steps import Task
from .finishing import Finish
from .packing import is_fixed
from .sliding import with_dense_channels
from .window_products import direct_task, padded, product_task

# Evaluates a filter of three taps at the points of `jit_kernels/cpu/winograd.py`.
_TAPS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_POINTS = len(_TAPS) ** 2
# With fewer squares, reading four times as many weights costs more than the method saves.
_LEAST_SQUARES = 12
# The spectra are over twice the image and the result. Past this they leave the last cache.
_MOST_BYTES = 64 << 20
# Where sizes are not yet known, weights are transformed only if that takes no more than this.
_MOST_SPECULATIVE_BYTES = 10 << 20
_BLOCK_VECTORS = 32
_CYCLES_PER_VECTOR = 250
_FLOAT = np.dtype(np.float32)
_SILENCE = np.zeros(1, np.int64)


def suits(op: Convolution, image: BufferSlice, weights: BufferSlice, out: BufferSlice) -> bool:
    """Whether Winograd's method may pay for this convolution at some size."""
    is_plain = op.groups == 1 and op.motion.steps == op.motion.dilations == (1, 1)
    if not (op.may_transform and is_plain and is_fixed(weights) and image.dtype == _FLOAT):
        return False
    filters, *window, channels = _elements(weights).shape
    is_wide = all(n >= op.LEAST_TRANSFORMED and n % host().lanes == 0 for n in (filters, channels))
    if window != [3, 3] or not is_wide:
        return False
    pays, size = _pays(out.shape, channels), _POINTS * filters * channels * _FLOAT.itemsize
    pays_for_one = _pays((1, *out.shape[1:]), channels)
    is_wanted = pays != 0 and (1 in (pays, pays_for_one) or size <= _MOST_SPECULATIVE_BYTES)
    return is_wanted and bool(np.isfinite(_elements(weights).sum()))


def _squares(shape: Shape) -> Shape:
    return (shape[0], *(sym.ceil_divide(size, WINOGRAD_SIDE) for size in shape[1:3]))


def _pays(shape: Shape, channels: Int) -> Int:
    count = sym.product(_squares(shape))
    # A thin image leaves most of each square unused.
    is_filled = sym.at_most(count * WINOGRAD_SIDE**2, 2 * sym.product(shape[:3]))
    fits = sym.at_most(count * _POINTS * (channels + shape[-1]) * _FLOAT.itemsize, _MOST_BYTES)
    return sym.every(sym.at_most(_LEAST_SQUARES, count), is_filled, fits)


def emit(
    emitter: Emitter, op: Convolution, image: BufferSlice, weights: BufferSlice, finish: Finish
) -> None:
    channels = _elements(weights).shape[-1]
    (batch, down, across), pays = _squares(finish.out.shape), _pays(finish.out.shape, channels)
    sides = zip(op.motion.widths, (down, across), image.shape[1:3], strict=True)
    widths = [(before, n * WINOGRAD_SIDE + 2 - before - size) for (before, _), n, size in sides]
    source = padded(emitter, with_dense_channels(emitter, image), widths)
    source = source if source.layout.is_dense else emitter.copy(source, "into format NHWC")
    alarm = emitter.copy(BufferSlice.of_array(_SILENCE), "clears Winograd's alarm")
    count = pays * batch * down * across
    way_in, way_out = (_Transform(x, count, down, across, alarm) for x in (source, finish.out))

    spectra = way_in.spectra
    rows, depth = (
        StridedAxis(count, spectra.strides[:1]),
        StridedAxis(channels, spectra.strides[1:]),
    )
    products = product_task(
        emitter, spectra, [rows], [depth], _transformed(weights), Finish(way_out.spectra)
    )
    direct = direct_task(emitter, op, source, weights, finish, (pays, alarm))
    direct.work *= 1 - pays
    tasks = {
        "Winograd in": way_in.inwards(finish.out.shape),
        "Winograd products": products,
        f"Winograd out: {op.name}": way_out.outwards(finish),
        f"unless Winograd did: {op.name}": direct,
    }
    for name, task in tasks.items():
        task.name = name
        emitter.emit(task)


class _Transform:
    """The Winograd transform between `pixels` and the spectra of `count` squares.

    One image has `down` by `across` squares.
    """

    def __init__(
        self, pixels: BufferSlice, count: Int, down: Int, across: Int, alarm: BufferSlice
    ) -> None:
        _, height, width, channels = pixels.shape
        self._pixels, self._alarm = pixels, alarm
        self.spectra = BufferSlice.new(TensorType(_FLOAT, (count, _POINTS * channels)))
        vectors = channels // host().lanes
        chunk = sym.maximum(_BLOCK_VECTORS // vectors, 1)
        self._blocks, self._work = (
            sym.ceil_divide(count, chunk),
            count * vectors * _CYCLES_PER_VECTOR,
        )
        self._words: dict[str, Word] = {
            "spectra": self.spectra,
            "alarm": alarm,
            "count": count,
            "down": down,
            "across": across,
            "chunk": chunk,
            "height": height,
            "width": width,
        }

    def inwards(self, out: Shape) -> Task:
        image = self._pixels
        sizes = {"channels": image.shape[-1], "out_height": out[1], "out_width": out[2]}
        return Task(
            routine=built_in("cpu.winograd", "transform_in"),
            arguments=record(WINOGRAD_IN, image=image, **sizes, **self._words),
            reads=[image, self._alarm],
            writes=[self.spectra, self._alarm],
            blocks=self._blocks,
            work=self._work,
        )

    def outwards(self, finish: Finish) -> Task:
        routine = built_in("cpu.winograd", "transform_out")
        return finish.task(routine, WINOGRAD_OUT, self._words, blocks=self._blocks, work=self._work)


def _elements(weights: BufferSlice) -> np.ndarray:
    data: Any = weights.buffer.data
    start: Any = weights.layout.offset
    return data.reshape(-1)[start:][: weights.count].reshape(weights.shape)


def _transformed(weights: BufferSlice) -> BufferSlice:
    """Transforms weights [F, 3, 3, C] into a matrix [C, F] for each point."""
    data = _elements(weights)
    filters, *_, channels = data.shape
    spectra = np.kron(_TAPS, _TAPS).astype(data.dtype) @ data.reshape(filters, -1, channels)
    return BufferSlice.of_array(spectra.transpose(1, 2, 0))
