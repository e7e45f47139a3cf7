"""Calls an ONNX model inside a trace, and users' kernels inside a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...base.arrays import Keep
from ...descriptors import Port
from ...errors import InputError
from .. import symbolic as sym
from ..builders import build
from ..ir import Value
from ..onnx_import import Model
from ..onnx_import.operators.conversion import Converter, OperatorCall
from ..tracing.active import is_tracing
from ..tracing.operands import as_tensor
from ..tracing.recorder import Recorder, graph, recorder
from ..tracing.tensor import Storage, Tensor


def call_model(model: Model, arguments: Sequence[Any]) -> Any:
    """Adds the model to the trace in progress."""
    tensors = list(map(as_tensor, arguments))
    with recorder().call(model.name, []):
        results = model.convert(graph(), list(map(_model_input, model.inputs, tensors)))
    outputs = tuple(Tensor(Storage(value)) for value in results)
    return outputs[0] if len(outputs) == 1 else outputs


def _model_input(port: Port, tensor: Tensor) -> Value:
    value, dtype = tensor.value, np.dtype(port.dtype)
    if tensor.is_number and np.can_cast(value.dtype, dtype, "same_kind"):
        value = build.cast(graph(), value, dtype)
    declared = (None,) * value.rank if port.shape is None else port.shape
    pairs = list(zip(declared, value.shape, strict=False))
    fits = sym.every(
        int(value.dtype == dtype and value.rank == len(declared)),
        *(sym.equal(fixed, size) for fixed, size in pairs if isinstance(fixed, int)),
    )
    with graph().at(graph().location, [value]):
        graph().require(fits, f'input "{port.name}": expected {port}')
    return build.reshape(graph(), value, [a if isinstance(a, int) else b for a, b in pairs])


def custom_operators(kernels: object, keep: Keep) -> dict[str, Converter]:
    """Returns a converter for each kernel in the `ops=` of `tl.load`, by operator name."""
    if not isinstance(kernels, Mapping) or not all(
        isinstance(name, str) and callable(kernel) for name, kernel in kernels.items()
    ):
        raise InputError(f'ops=: expected a dict of "domain::OpType" to kernels, got {kernels!r}')
    return {
        name.removeprefix("ai.onnx::").removeprefix("::"): _converter(kernel, keep)
        for name, kernel in kernels.items()
    }


def _converter(kernel: Callable[..., Any], keep: Keep) -> Converter:
    def convert(call: OperatorCall) -> list[Value]:
        """Traces the kernel with the node's inputs by position and its attributes by name.

        An absent input is None.
        """
        with (recorder() if is_tracing() else Recorder(keep, call.graph)).within_node():
            values = map(call.optional, range(len(call.node.inputs)))
            operands: list[Any] = [value and Tensor(Storage(value)) for value in values]
            result = kernel(*operands, **call.node.attributes)
            # A kernel that only updates its inputs has those as its outputs.
            if result is None:
                pairs = zip(operands, map(call.optional, range(len(operands))), strict=True)
                result = [tensor for tensor, old in pairs if old and tensor.value is not old]
            results = result if isinstance(result, tuple | list) else [result]
            return [as_tensor(item).value for item in results]

    return convert
