"""What the calls of users' code share on every device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import KernelError
from ...graph import symbolic as sym
from ...graph.ops.user import Body
from ...graph.symbolic import Int
from ...jit_kernels.layouts.arguments import ArgumentType
from ..native.fingerprint import fingerprint
from ..tasks.buffers import BufferSlice
from .cleaning import clean
from .lowering import Lowering
from .probes import check_guards, guarded


@dataclass(frozen=True)
class CallSlices:
    """The places of one call. Its results are as `UserCall` lists them."""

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
    #: The function's arguments: a position in those, or a string or None.
    passed: list[Any]
    digest: str
    shareable: bool
    #: Whether the tiling key selects this body.
    is_chosen: Int

    @property
    def types(self) -> list[Any]:
        return [self.parameters[item] if isinstance(item, int) else item for item in self.passed]


def body_calls(
    lowering: Lowering, op: Any, call: CallSlices, bodies: Sequence[Body]
) -> Iterator[tuple[Body, BodyCall]]:
    slices, first = call.inputs + call.made, len(call.inputs)
    parameters = [
        ArgumentType(x.dtype.name, len(x.shape), i >= first or i in op.updated)
        for i, x in enumerate(slices)
    ]
    for number, body in enumerate(bodies):
        is_chosen = sym.equal(op.key, number) if len(bodies) > 1 else 1
        if is_chosen == 0:
            continue
        if body.function not in lowering.fingerprints:
            lowering.fingerprints[body.function] = fingerprint(body.function)
        arrays = range(first, first + op.filled + body.takes_sizes)
        passed = [*op.arguments, *arrays, *op.data]
        digest, shareable = lowering.fingerprints[body.function]
        yield body, BodyCall(slices, parameters, passed, digest, shareable, is_chosen)


@contextlib.contextmanager
def calling(lowering: Lowering, node: Any, operands: Sequence[BufferSlice]) -> Iterator[CallSlices]:
    """Emits what goes before and after the tasks of a call."""
    op, target = node.op, lowering.target
    inputs = lowering.writable(operands, op.updated)
    types = [value.type for value in node.outputs[: len(op.outputs) + bool(op.reports)]]
    count = op.filled if target.debug else 0
    guards = [guarded(type_, node.device) for type_ in types[:count]]
    made = guards + [BufferSlice.new(type_, node.device) for type_ in types[count:]]
    always = {i for i in op.zeroed if op.cleans == 1 or i >= op.filled}
    if target.checks_finite:
        always.update(range(op.filled))
    clean(lowering, [made[i] for i in sorted(always)])
    clean(lowering, [made[i] for i in op.zeroed if i not in always], op.cleans)
    made += [lowering.program.new_summary(op.allocated)] if op.allocated else []
    yield CallSlices(inputs, made, [inputs[position] for position in op.updated])
    if guards:
        check_guards(lowering, guards)


def raised(location: str, cause: BaseException) -> KernelError:
    error = KernelError(f"{location} raised {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
