"""Puts one command of a segment on a stream. Each function returns a status."""

from __future__ import annotations

from ...base.abi import WORD
from ..compiler.aliases import Record
from ..compiler.compiling import njit
from ..compiler.intrinsics import call_in, row, stack_bytes, words
from ..layouts.nvidia import MOST_PARAMETER_BYTES
from ..layouts.nvidia import DriverFunction as Driver
from ..layouts.submission import CHOICE, COMMAND, LAUNCH, MARK, PRODUCT, TRANSFER, Command
from .blas import multiply

HEAD = COMMAND.itemsize
_LAUNCH, _PRODUCT = LAUNCH.itemsize, PRODUCT.itemsize


@njit
def following(at: int) -> int:
    return at + row(COMMAND, at, 0).length * WORD


@njit
def is_work(command: Record) -> bool:
    return command.active != 0 and command.kind < Command.RECORD


@njit
def mark_of(at: int) -> Record:
    return row(MARK, words(at + HEAD)[0], 0)


@njit
def point_at_parameters(pointers: int, launch_at: int, end: int) -> None:
    for index in range((end - launch_at - _LAUNCH) // WORD):
        words(pointers)[index] = launch_at + _LAUNCH + index * WORD


@njit
def issue(driver: int, at: int, stream: int) -> int:
    kind, body = row(COMMAND, at, 0).kind, at + HEAD
    if kind == Command.RECORD:
        return call_in(driver, Driver.cuEventRecord, mark_of(at).event, stream)
    if kind == Command.WAIT:
        return call_in(driver, Driver.cuStreamWaitEvent, stream, mark_of(at).event, 0)
    if kind == Command.TRANSFER:
        copy = row(TRANSFER, body, 0)
        return call_in(driver, Driver.cuMemcpyAsync, copy.target, copy.source, copy.size, stream)
    if kind == Command.PRODUCT:
        product = row(PRODUCT, body, 0)
        if row(CHOICE, product.choice, 0).is_found:
            return multiply(product, stream)
        body += _PRODUCT
    launch, pointers = row(LAUNCH, body, 0), stack_bytes(MOST_PARAMETER_BYTES)
    point_at_parameters(pointers, body, following(at))
    return call_in(
        *(driver, Driver.cuLaunchKernel, launch.function),
        *(launch.grid_x, launch.grid_y, launch.grid_z),
        *(launch.block_x, launch.block_y, launch.block_z),
        *(launch.shared, stream, pointers, 0),
    )
