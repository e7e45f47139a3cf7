"""`IOBinding`: the inputs and outputs of runs, which stay where they are."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ..base.device_names import CPU
from ..engine.models.executable import ModelExecutable
from ..errors import InputError
from . import memory
from .errors import also_as, as_runtime_errors
from .memory import Tensor
from .metadata import NodeArg
from .options import RunOptions
from .values import OrtValue, OrtValueVector, held_by, named_device

_NO_WAIT = "disable_synchronize_execution_providers"


class BoundSession(Protocol):
    """What a binding needs of its `InferenceSession`."""

    executable: ModelExecutable
    _input_names: dict[str, None]

    @property
    def _delegate(self) -> object: ...

    def get_overridable_initializers(self) -> list[NodeArg]: ...

    def _value(self, name: str, result: Any) -> OrtValue: ...

    def _results(
        self, names: Sequence[str], feeds: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]: ...

    def _selected(self, names: Collection[str], options: RunOptions | None) -> ModelExecutable: ...

    def _execute(
        self, executable: ModelExecutable, feeds: Mapping[str, Any], out: dict[str, Any] | None
    ) -> dict[str, Any]: ...


class IOBinding:
    """The inputs and outputs of a session's runs, bound to memory that stays where it is.

    `InferenceSession.io_binding` makes one. An output is bound to memory, or only to a device. Its
    first run then binds it to new memory there.

    Examples
    --------
    >>> session = tl.ort.InferenceSession("model.onnx")  # doctest: +SKIP
    >>> binding = session.io_binding()  # doctest: +SKIP
    >>> binding.bind_cpu_input("x", np.ones((1, 4), np.float32))  # doctest: +SKIP
    >>> binding.bind_output("y")  # doctest: +SKIP
    >>> session.run_with_iobinding(binding)  # doctest: +SKIP
    >>> [y] = binding.copy_outputs_to_cpu()  # doctest: +SKIP
    """

    def __init__(self, session: BoundSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        #: The outputs in the order of binding. One that is bound only to a device has no value.
        self._outputs: dict[str, OrtValue] = {}
        self._devices: dict[str, str] = {}

    @as_runtime_errors
    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        """Binds an input to a NumPy array. Each run reads the array as it is then."""
        names = [*self._session._input_names]
        if name not in names:
            names += (x.name for x in self._session.get_overridable_initializers())
        if name not in names:
            raise InputError(f"expected an input among {names}, got {name!r}")
        self._inputs[name] = arr_on_cpu

    @as_runtime_errors
    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to a dense tensor at `buffer_ptr`, which the caller keeps alive."""
        device, dtype = named_device(device_type, device_id), memory.element_dtype(element_type)
        self.bind_ortvalue_input(
            name, OrtValue(memory.at_address(buffer_ptr, shape, dtype, device))
        )

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an input to the memory of an `OrtValue`."""
        self.bind_cpu_input(name, held_by(ortvalue, name))

    @as_runtime_errors
    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to a dense tensor at `buffer_ptr`, or without that, to a device."""
        device = named_device(device_type, device_id)
        if buffer_ptr is None:
            tensor = None
        elif element_type is None or shape is None:
            error = InputError(f'output "{name}": expected an element_type and a shape')
            raise also_as(error, ValueError)
        else:
            dtype = memory.element_dtype(element_type)
            tensor = memory.at_address(buffer_ptr, shape, dtype, device)
        self._outputs[name], self._devices[name] = OrtValue(tensor), device

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to the memory of an `OrtValue`."""
        device = memory.device_of(held_by(ortvalue, name))
        self._outputs[name], self._devices[name] = ortvalue, device

    def get_outputs(self) -> OrtValueVector:
        """Returns the outputs on their devices, in the order in which they were bound."""
        return OrtValueVector(self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    @as_runtime_errors
    def copy_outputs_to_cpu(self) -> list[Any]:
        """Returns a NumPy copy of each output, in the order in which they were bound."""
        held = (value._data for value in self._outputs.values())
        return [memory.copied(x, CPU) if isinstance(x, Tensor) else x for x in held]

    def clear_binding_inputs(self) -> None:
        """Unbinds all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbinds all outputs."""
        self._outputs, self._devices = {}, {}

    @as_runtime_errors
    def synchronize_outputs(self) -> None:
        """Waits for the session's runs."""
        if not self._session._delegate:
            self._session.executable.synchronize()

    synchronize_inputs = synchronize_outputs

    # Packages reach for the native object behind ONNX Runtime's.
    _iobinding = property(lambda self: self)

    def _run(self, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("expected an output to be bound, got none; call bind_output first")
        session, made = self._session, {}
        bound = {name: x._data for name, x in self._outputs.items() if _takes_results(x)}
        if session._delegate:
            names = [*self._outputs]
            results = dict(zip(names, session._results(names, self._inputs, options), strict=True))
        else:
            results = self._results(bound, options)
        for name, result in results.items():
            if name not in bound:
                placed = memory.moved(memory.adopted(result), self._devices[name])
                made[name] = session._value(name, placed)
            elif result is not bound[name]:
                memory.require_like(name, result := memory.adopted(result), bound[name])
                memory.copy(bound[name], result)
        self._outputs.update(made)

    def _results(self, bound: dict[str, Tensor], options: RunOptions | None) -> dict[str, Any]:
        session, feeds = self._session, self._inputs
        executable = session._selected(self._outputs, options)._overriding(feeds)
        if memory.is_shared_with(executable):
            targets = self._targets(executable, bound)
        else:
            targets, feeds = None, {name: memory.moved(x, CPU) for name, x in feeds.items()}
        results = session._execute(executable, feeds, targets)
        # Without targets, the results may have to be copied now.
        if not (targets and options and options._entries.get(_NO_WAIT) == "1"):
            executable.synchronize()
        return results

    def _targets(
        self, executable: ModelExecutable, bound: dict[str, Tensor]
    ) -> dict[str, Tensor] | None:
        """Returns memory for all outputs, or None if the run is to allocate them."""
        if len(bound) == len(self._outputs):
            return bound
        if not bound and {*self._devices.values()} == {_results_device(self._inputs.values())}:
            return None
        instance = executable._bind((), self._inputs)
        if instance.loaded.is_data_dependent:
            return None
        outputs = zip(
            executable.outputs, instance.plan.outputs, instance.output_shapes, strict=True
        )
        return bound | {
            port.name: memory.empty(shape, output.dtype, self._devices[port.name])
            for port, output, shape in outputs
            if port.name not in bound
        }


def _takes_results(value: OrtValue) -> bool:
    return value.is_tensor() and not value._data.dtype.hasobject


def _results_device(inputs: Collection[Any]) -> str:
    """Returns the device on which a call with these inputs allocates its results."""
    return next((device for device in map(memory.device_of, inputs) if device != CPU), CPU)
