"""The lowering function of each CUDA kernel, which turns a node into launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ...abi import WORD, Allocation
from ...errors import KernelError
from ...graph import ops
from ...graph import symbolic as sym
from ...graph.ir import Op
from ...graph.ops.user import CudaKernelCall, NumbaCall, PortableKernelCall
from ...graph.symbolic import Int
from ...jit_kernels.layouts import arguments as blocks
from ...jit_kernels.layouts import nvidia
from ..codegen.nests import LOOP_OPS, nest_of
from ..codegen.source import Source
from ..codegen.thread_loops import ThreadLoops
from ..devices.kernels import COMPLEX, REAL, Format
from ..lowering.emitter import Emitter, lowers
from ..lowering.user_calls import BodyCall, body_calls, calling
from ..native.routines import define_from
from ..tasks.axes import Axis, axes_of, merged
from ..tasks.blocks import Word, record
from ..tasks.buffers import BufferSlice
from ..tasks.steps import ByValue, Launch
from . import images
from .driver import driver
from .state import fault_words

# Numba has no float16 scalars.
_DTYPES = [dtype for dtype in REAL if dtype != np.float16]


def _launch(
    image: images.Image, device: str, arguments: Sequence[Word], count: Int, threads: Int = 0
) -> Launch:
    """A built-in kernel over `count` threads' work, or with `threads`, over `count` blocks'."""
    gpu = driver().gpu(device)
    needed = sym.ceil_divide(count, gpu.threads) if threads == 0 else count
    grid, block = sym.minimum(needed, gpu.most_blocks), gpu.threads if threads == 0 else threads
    return Launch(
        function=images.Function(image, gpu),
        device=device,
        arguments=arguments,
        grid=(grid, 1, 1),
        block=(block, 1, 1),
        is_built_in=True,
    )


def _emit(
    emitter: Emitter, op: Op, launch: Launch, reads: Sequence[BufferSlice], out: BufferSlice
) -> BufferSlice:
    launch.name, launch.reads, launch.writes = op.name, reads, [out]
    emitter.emit(launch)
    return out


def _flat(axes: Sequence[Axis]) -> list[Int]:
    return [number for axis in axes for number in (axis.size, *axis.strides)]


def copy(source: BufferSlice, target: BufferSlice, axes: Sequence[Axis], only_if: Int) -> Launch:
    head = record(
        blocks.GPU_COPY,
        source=source,
        target=target,
        width=target.dtype.itemsize,
        count=target.count,
    )
    image = images.built_in("memcpy", "copy", blocks.GPU_COPY, 3 * len(axes))
    return _launch(image, target.device, head + _flat(axes), only_if * target.count)


def clean(device: str, ranges: Sequence[Word], size: Int) -> Launch:
    image = images.built_in("memcpy", "clean", blocks.GPU_CLEAN, len(ranges))
    return _launch(image, device, [len(ranges) // 2, *ranges], sym.ceil_divide(size, 16))


@lowers(ops.Iota, dtypes=[np.int64])
def lower_iota(emitter: Emitter, op: ops.Iota) -> BufferSlice:
    out = emitter.new_result()
    arguments = [*record(blocks.IOTA, out=out, count=out.count), 0]
    image = images.built_in("memcpy", "iota", blocks.IOTA)
    return _emit(emitter, op, _launch(image, emitter.device, arguments, out.count), [], out)


@lowers(ops.Gather, formats=[Format.DENSE])
def lower_gather(
    emitter: Emitter, op: ops.Gather, table: BufferSlice, indices: BufferSlice
) -> BufferSlice:
    rows, axis = emitter.new_result(), op.axis
    fault, location = fault_words(emitter.device, emitter.location)
    arguments = record(
        blocks.GPU_GATHER,
        table=table,
        indices=indices,
        rows=rows,
        outer=sym.product(table.shape[:axis]),
        count=indices.count,
        limit=table.shape[axis],
        units=sym.product(table.shape[axis + 1 :]),
        fault=fault,
        location=location,
    )
    image = images.built_in("memcpy", "gather", blocks.GPU_GATHER, 1, table.dtype.itemsize)
    launch = _launch(image, emitter.device, [*arguments, 0], sym.maximum(rows.count, indices.count))
    return _emit(emitter, op, launch, [table, indices], rows)


@lowers(ops.MatMul, dtypes=["float32", "float64", "int32", "int64"])
def lower_matmul(emitter: Emitter, op: ops.MatMul, a: BufferSlice, b: BufferSlice) -> BufferSlice:
    out = emitter.new_result()
    *batch, rows, columns = out.shape
    a, b = a.broadcast_to((*batch, *a.shape[-2:])), b.broadcast_to((*batch, *b.shape[-2:]))
    axes = merged(axes_of(tuple(batch), [a.strides, b.strides])) or [Axis(1, (0, 0))]
    matrices, side = sym.product(batch), int(driver().gpu(emitter.device).threads ** 0.5)
    arguments = record(
        blocks.GPU_MATMUL,
        a=a,
        b=b,
        out=out,
        matrices=matrices,
        rows=rows,
        columns=columns,
        depth=a.shape[-1],
        **dict(
            zip(
                ("a_down", "a_across", "b_down", "b_across"),
                a.strides[-2:] + b.strides[-2:],
                strict=True,
            )
        ),
    )
    image = images.built_in(
        "cooperative", "matmul", blocks.GPU_MATMUL, 3 * len(axes), out.dtype.name, side
    )
    tile = side * blocks.GPU_MICRO_TILE
    tiles = matrices * sym.ceil_divide(rows, tile) * sym.ceil_divide(columns, tile)
    launch = _launch(image, emitter.device, arguments + _flat(axes), tiles, side * side)
    return _emit(emitter, op, launch, [a, b], out)


@lowers(*LOOP_OPS, dtypes=_DTYPES)
def lower_loop(emitter: Emitter, op: Op, *operands: BufferSlice) -> list[BufferSlice]:
    return emitter.fuse(operands, functools.partial(_emit_loop, emitter))


def _emit_loop(
    emitter: Emitter, op: ops.Fused, inputs: Sequence[BufferSlice], results: Sequence[BufferSlice]
) -> None:
    [out] = results
    nest = nest_of(op.body, [*inputs, out])
    writer, rows = ThreadLoops(Source(indent=2), op.body, nest), nest.row_count
    source = writer.kernel()
    names, numbers = [*writer.operands, *writer.source.numbers], writer.source.numbers.values()
    image = images.BuiltIn(
        op.name, source, True, lambda *given: define_from(source)(*given), tuple(names), 1
    )
    arguments: list[Word] = [*inputs, out, *numbers, 0]
    if not nest.along:
        launch = _launch(image, emitter.device, arguments, rows * nest.columns.size)
        _emit(emitter, op, launch, inputs, out)
        return
    # A few elements for each thread: more threads would mostly wait at the barriers.
    usual, length = driver().gpu(emitter.device).threads, nest.reduced[-1].size
    threads: Int = max(usual // 8, 2)
    for wider in usual // 2, usual:
        threads = sym.select(sym.at_most(4 * wider, length), wider, threads)
    _emit(emitter, op, _launch(image, emitter.device, arguments, rows, threads), inputs, out)


@lowers(CudaKernelCall, PortableKernelCall, dtypes=[*_DTYPES, *COMPLEX], formats=[Format.DENSE])
def lower_call(emitter: Emitter, op: NumbaCall, *operands: BufferSlice) -> list[BufferSlice]:
    assert op.launch is not None
    grid, block, shared = op.launch
    threads = sym.product(block)
    fits = sym.every(sym.less(0, threads), sym.at_most(threads, nvidia.MOST_THREADS))
    emitter.require(fits, "expected a block of 1 to 1024 threads, got {}", threads)
    for what, sizes, limits in (
        ("grid", grid, nvidia.MOST_GRID),
        ("block", block, nvidia.MOST_BLOCK),
    ):
        for axis, size, most in zip("xyz", sizes, limits, strict=True):
            problem = f"expected a {what} of at most {most} along {axis}, got {{}}"
            emitter.require(sym.at_most(size, most), problem, size)
    most = driver().gpu(emitter.device).most_shared_bytes
    problem = f"expected at most {most} bytes of shared memory, got {{}}"
    emitter.require(sym.at_most(shared, most), problem, shared)
    # A scalar is read when its segment is submitted, so a download of it must be in an earlier one.
    ready = [
        emitter.copy(x, "a scalar argument") if x.buffer.allocation == Allocation.PINNED else x
        for x in operands
    ]
    with calling(emitter, op, ready) as call:
        for body, body_call in body_calls(emitter, op, call, op.cuda):
            content, types = f"{body_call.digest} {body_call.types}", body_call.types
            launch = Launch(
                name=op.name,
                device=emitter.device,
                reads=call.inputs,
                writes=call.results,
                function=images.Function(
                    images.UserImage(
                        op.name,
                        content,
                        body_call.shareable,
                        body.function,
                        types,
                        emitter.location,
                    ),
                    driver().gpu(emitter.device),
                ),
                arguments=_parameters(body_call, emitter.location),
                grid=(body_call.is_chosen * grid[0], *grid[1:]),
                block=block,
                shared_bytes=shared,
            )
            emitter.emit(launch)
    return call.results


def _parameters(body_call: BodyCall, location: str) -> list[Word | ByValue]:
    words: list[Word | ByValue] = []
    for position in body_call.passed:
        if position is None:
            words.append(0)
            continue
        is_scalar = isinstance(position, int) and body_call.parameters[position].is_scalar
        x = body_call.slices[position] if isinstance(position, int) else None
        if x is None or (is_scalar and x.dtype.kind == "c"):
            raise KernelError(f"{location}: expected arrays, real numbers and None as arguments")
        if is_scalar:
            words.append(ByValue(x))
        else:
            words += [0, 0, x.count, x.dtype.itemsize, x, *x.shape, *x.strides]
    if len(words) > (most := nvidia.MOST_PARAMETER_BYTES // WORD):
        raise KernelError(f"{location}: expected at most {most} words of arguments")
    return words
