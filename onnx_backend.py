"""The `onnx.backend` interface. As with other back ends, the module itself serves as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from .engine.api.executable import Executable
from .engine.loading import load
from .engine.variants import Options
from .errors import InputError, ThunklineError

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A loaded model, as `prepare` returns it. `executable` is Thunkline's own object."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self._outputs = base.namedtupledict("Outputs", [port.name for port in executable.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Runs the model on a list of inputs, a dict of them by name, or a lone array.

        Returns a tuple of the outputs, which can also be indexed by name.
        """
        if isinstance(inputs, Mapping):
            named = self.executable.run(inputs)
            return self._outputs(*(named[port.name] for port in self.executable.outputs))
        result = self.executable(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(result if isinstance(result, tuple) else [result]))


class Backend(base.Backend):
    """Thunkline as an `onnx.backend`.

    A device is "CPU", "CUDA" or "CUDA:N". `ops=` and the options of `tl.load` are passed on to it.
    """

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Loads a model. Its first run compiles."""
        # ONNX's test runner passes its tolerances here too.
        known = {"ops", *Options.__annotations__}
        options = {name: value for name, value in kwargs.items() if name in known}
        return BackendRep(load(model, device=device.lower(), **options))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Returns True, so that ONNX's runner skips nothing. `prepare` names what is lacking."""
        return True

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepares a model and runs it once."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any] | Mapping[str, Any],
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in `opset_version` or else the newest opset."""
        names = [name for name in node.input if name]
        if isinstance(inputs, Mapping):
            inputs = [inputs[name] for name in names if name in inputs]
        if len(inputs) != len(names):
            raise InputError(f"{node.op_type}: expected inputs {names}, got {len(inputs)} of them")
        feeds = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True)}
        helper = onnx.helper
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, ports, results),
            opset_imports=[helper.make_opsetid(domain, opset) for domain in {"", node.domain}],
        )
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the device exists here."""
        try:
            Options.parse({"device": device.lower()})
        except ThunklineError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
