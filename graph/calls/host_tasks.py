"""Calls of Python callables and C functions during a trace."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...descriptors import AtMost, Descriptor
from ...errors import InputError, KernelError
from .. import symbolic as sym
from ..builders import build
from ..ir import Value
from ..ops.user import ForeignCall, PythonCall, Returned
from ..shapes import TensorType
from ..symbolic import Int
from ..tracing.recorder import graph, recorder, refusal
from ..tracing.tensor import Storage, Tensor
from .declarations import (
    Operands,
    Outputs,
    allocated_sizes,
    apply_rule,
    as_operand,
    descriptors_of,
    ruled_size,
    tensors_in,
)


class HostSpec:
    """A Python or C function, with all that `tl.host_task` declares of it."""

    def __init__(
        self,
        function: Any,
        name: str,
        outputs: Callable[..., Any] | None,
        inplace: Iterable[str | int],
        is_foreign: bool,
    ) -> None:
        self.name = f"host task {name}"
        self._function, self._rule, self._is_foreign = function, outputs, is_foreign
        if outputs is not None and not callable(outputs):
            raise InputError(f"{self.name}: expected a function for outputs=, got {outputs!r}")
        try:
            names = list(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            names = []
        self._inplace = set(inplace)
        if unknown := [
            item for item in self._inplace if isinstance(item, str) and item not in names
        ]:
            raise InputError(f"{self.name}: inplace= expected some of {names}, got {unknown}")
        for pair in enumerate(names):
            if not self._inplace.isdisjoint(pair):
                self._inplace.update(pair)

    def record(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a call to the trace, and returns the stand-ins for its outputs."""
        given: dict[Any, Any] = {
            key: as_operand(item, key in self._inplace, is_rich=not self._is_foreign)
            for key, item in (*enumerate(args), *kwargs.items())
        }
        items, named = [given[i] for i in range(len(args))], {name: given[name] for name in kwargs}
        with recorder().call(self.name, [x.value for x in tensors_in(given.values())]):
            declared = apply_rule("outputs", self._rule, items, named) if self._rule else ()
            descriptors = descriptors_of(declared, "outputs")
            operands = Operands()
            arguments = tuple(
                operands.add(item, updated=key in self._inplace) for key, item in given.items()
            )
            fields: dict[str, Any] = {
                "title": self.name,
                "function": self._function,
                "arguments": arguments,
                "updated": operands.updated,
                "is_needed": not descriptors or operands.draws,
            }
            if self._is_foreign:
                results = self._call_c(operands, fields, descriptors)
            else:
                fields["keywords"] = tuple(named)
                results = call_python(operands, fields, descriptors, declared)
        made = tuple(Tensor(Storage(value)) for value in results)
        return made[0] if isinstance(declared, Descriptor) else made or None

    def _call_c(
        self, operands: Operands, fields: dict[str, Any], descriptors: Sequence[Descriptor]
    ) -> list[Value]:
        if any(isinstance(item, str) for item in fields["arguments"]):
            raise refusal(f"{self.name}: expected arrays, numbers and None, got a string")
        outputs = Outputs(descriptors, [None] * len(descriptors))
        zeroed = (len(descriptors),) * bool(outputs.reports)
        op = ForeignCall(outputs=outputs.types, reports=outputs.reports, zeroed=zeroed, **fields)
        return outputs.values(operands.call(op))


def call_python(
    operands: Operands, fields: dict[str, Any], descriptors: Sequence[Descriptor], declared: object
) -> list[Value]:
    """Adds the node that calls a Python function, and checks its results against `descriptors`."""
    returns = tuple(
        Returned(
            item.dtype,
            item.ndim,
            is_allocated=any(size is None or isinstance(size, AtMost) for size in item.shape),
            path=() if isinstance(declared, Descriptor) else (position,),
        )
        for position, item in enumerate(descriptors)
    )
    stored = tuple(
        TensorType(item.dtype, tuple(ruled_size(size, "outputs") for size in item.shape))
        for item, returned in zip(descriptors, returns, strict=True)
        if not returned.is_allocated
    )
    op = PythonCall(outputs=stored, returns=returns, reports=allocated_sizes(returns), **fields)
    shared: dict[AtMost, Int] = {}

    def checked(size: object, real: Int) -> Int:
        if size is None:
            return real
        if isinstance(size, AtMost):
            bound = ruled_size(size.bound, "outputs")
            message = "it returned a size of {}, above its bound of {}"
            graph().require(sym.at_most(real, bound), message, real, bound, error=KernelError)
        expected = (
            shared.setdefault(size, real)
            if isinstance(size, AtMost)
            else ruled_size(size, "outputs")
        )
        message = "expected it to return a size of {}, got {}"
        graph().require(sym.equal(real, expected), message, expected, real, error=KernelError)
        return expected

    return [
        build.reshape(graph(), value, list(map(checked, item.shape, value.shape)))
        for item, value in zip(descriptors, operands.call(op).returned(), strict=True)
    ]
