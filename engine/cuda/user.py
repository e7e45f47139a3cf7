"""Launches of users' own CUDA kernels."""

from __future__ import annotations

from ...base.abi import WORD, Allocation
from ...errors import KernelError
from ...graph import symbolic as sym
from ...graph.ops.user import CudaKernelCall, NumbaCall, PortableKernelCall
from ...jit_kernels.layouts import nvidia
from ..lowering.emitter import Emitter, lowers
from ..lowering.user_calls import BodyCall, body_calls, calling
from ..targets.kernels import COMPLEX, REAL, Format
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.commands import ByValue, Launch
from . import images
from .driver import driver

_LIMITED = "threads in a block, for this kernel's registers and bounds", "bytes of shared memory"


@lowers(CudaKernelCall, PortableKernelCall, dtypes=[*REAL, *COMPLEX], formats=[Format.DENSE])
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
    # A scalar is read when its segment is submitted, so a download of it must be in an earlier one.
    ready = [
        emitter.copy(x, "a scalar argument") if x.buffer.allocation == Allocation.PINNED else x
        for x in operands
    ]
    with calling(emitter, op, ready) as call:
        for body, body_call in body_calls(emitter, op, call, op.cuda):
            content, types = f"{body_call.digest} {body_call.types}", body_call.types
            arguments, location = _parameters(body_call, emitter.location), emitter.location
            image = images.UserImage(
                op.name, content, body_call.shareable, body.function, types, location
            )
            function = images.GpuKernel(image, driver().gpu(emitter.device))
            for asked, most, what in zip(
                (threads, shared), function.limits(), _LIMITED, strict=True
            ):
                fits = sym.at_most(body_call.is_chosen * asked, most)
                emitter.require(fits, f"expected at most {most} {what}, got {{}}", asked)
            launch = Launch(
                name=op.name,
                device=emitter.device,
                reads=call.inputs,
                writes=call.results,
                function=function,
                arguments=arguments,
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
            raise KernelError(
                f"{location}: a CUDA kernel takes only arrays, real numbers and None; pass a "
                "complex number as an array, and the items of a tuple as separate arguments"
            )
        if is_scalar:
            words.append(ByValue(x))
        else:
            words += [0, 0, x.count, x.dtype.itemsize, x, *x.shape, *x.strides]
    if len(words) > (most := nvidia.MOST_PARAMETER_BYTES // WORD):
        raise KernelError(
            f"{location}: the kernel's parameters take {len(words) * WORD:,} bytes, and CUDA "
            f"allows {most * WORD:,}; pass fewer arrays, or arrays with fewer axes"
        )
    return words
