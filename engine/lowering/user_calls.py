"""The parts of lowering a call of a user's code that all devices share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import KernelError, also
from ...graph import symbolic as sym
from ...graph.ops.user import Argument, Body, NumbaCall, UserCall
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import ArgumentType
from ..tasks.buffers import BufferSlice
from .emitter import Emitter
from .probes import check_guards, guarded
from .return_types import argument_type, digest_of, parameters_of


@dataclass(frozen=True)
class CallSlices:
    """The slices of one call of a user's code. `results` are in the order of `UserCall`."""

    inputs: list[BufferSlice]
    made: list[BufferSlice]
    updated: list[BufferSlice]

    @property
    def results(self) -> list[BufferSlice]:
        return self.made + self.updated


@dataclass(frozen=True)
class BodyCall:
    """How one body of a Numba kernel takes a call's slices: its inputs, then what it makes."""

    slices: list[BufferSlice]
    parameters: list[ArgumentType]
    #: The function's arguments, whose positions index `slices`.
    passed: list[Argument]
    digest: str
    shareable: bool
    #: Whether the tiling key selects this body.
    is_chosen: Int

    @property
    def types(self) -> list[Any]:
        return list(parameters_of(self.passed, self.parameters))


def body_calls(
    emitter: Emitter, op: NumbaCall, call: CallSlices, bodies: Sequence[Body]
) -> Iterator[tuple[Body, BodyCall]]:
    slices, first = call.inputs + call.made, len(call.inputs)
    parameters = [
        argument_type(x.dtype, len(x.shape), i >= first or i in op.updated)
        for i, x in enumerate(slices)
    ]
    for number, body in enumerate(bodies):
        is_chosen = sym.equal(op.key, number) if len(bodies) > 1 else 1
        if is_chosen == 0:
            continue
        arrays = range(first, first + op.filled + body.takes_sizes)
        passed = [*op.arguments, *arrays, *op.data]
        fingerprints, key = (
            emitter.context.fingerprints,
            (body.function, parameters_of(passed, parameters)),
        )
        if key not in fingerprints:
            fingerprints[key] = digest_of(*key)
        digest, shareable = fingerprints[key]
        yield body, BodyCall(slices, parameters, passed, digest, shareable, is_chosen)


@contextlib.contextmanager
def calling(
    emitter: Emitter, op: UserCall, operands: Sequence[BufferSlice]
) -> Iterator[CallSlices]:
    """Emits what goes before and after the tasks of a call."""
    context = emitter.context
    inputs = emitter.writable(operands, op.updated)
    types = emitter.types[: len(op.outputs) + bool(op.reports)]
    count = op.filled if context.debug else 0
    guards = [guarded(type_, emitter.device) for type_ in types[:count]]
    made = guards + [BufferSlice.new(type_, emitter.device) for type_ in types[count:]]
    always = {i for i in op.zeroed if op.cleans == 1 or i >= op.filled}
    if context.checks_finite:
        always.update(range(op.filled))
    emitter.clean([made[i] for i in sorted(always)])
    emitter.clean([made[i] for i in op.zeroed if i not in always], op.cleans)
    made += [emitter.new_summary(op.allocated)] if op.allocated else []
    yield CallSlices(inputs, made, [inputs[position] for position in op.updated])
    if guards:
        check_guards(emitter, guards)


def raised(location: str, cause: BaseException) -> KernelError:
    error = also(KernelError, type(cause))(f"{location} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
