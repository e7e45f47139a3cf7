"""A model that keeps its state between calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ...descriptors import Port, desc
from ...errors import InputError, ThunklineError
from ...graph.state_table import OVERWRITTEN, WHOLE, NoRoomError
from ..api.executable import Executable
from ..api.frontends import Arguments
from ..api.stateful import Stateful
from ..native import forks, loader
from ..runtime.frames import Frame
from .frontend import ModelFrontend, WithState, as_model_input
from .state_buffers import StateBuffers

if TYPE_CHECKING:
    from ..reports.explanation import Explanation

_T = TypeVar("_T")


class StatefulModel(Stateful):
    """The `Stateful` of an ONNX model, whose state lies in `StateBuffers`."""

    def __init__(self, model: Executable, frontend: ModelFrontend, structure: WithState) -> None:
        self._model, self._frontend, self._structure = model, frontend, structure
        self._signature = model._signatures.intern(structure.tree)
        pairs = structure.pairs
        self._feeds = {port.name: port for port in model.inputs if port.name not in pairs}
        self._ports = {port.name: port for port in model.inputs if port.name in pairs}
        self._outputs = [port.name for port in model.outputs if port.name not in pairs.values()]
        self._lock = forks.new_lock()
        #: None until all tensors have a value. Meanwhile `_given` has those that `reset` got.
        self._buffers: StateBuffers | None = None
        self._given: dict[str, np.ndarray] = {}
        #: Whether some plan has been seen to overwrite the state, and not only to append to it.
        self._overwrites = False

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(self._feeds.values())

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(port for port in self._model.outputs if port.name in self._outputs)

    @property
    def state(self) -> dict[str, np.ndarray]:
        with self._lock:
            self._require_whole()
            if (buffers := self._buffers) is None:
                return {name: tensor.copy() for name, tensor in self._given.items()}
            return {name: buffers.view(row).copy() for row, name in enumerate(self._ports)}

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        state = {} if state is None else state
        if not isinstance(state, Mapping) or not state.keys() <= self._ports.keys():
            came = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise InputError(f"reset: expected a dict of some of {list(self._ports)}, got {came}")
        given = {n: _on_host(port, state[n]) for n, port in self._ports.items() if n in state}
        with self._turn():
            buffers = None
            if len(given) == len(self._ports):
                buffers, given = StateBuffers([*given.values()], self._axes_for(given)), {}
            given = {name: tensor.copy() for name, tensor in given.items()}
            self._buffers, self._given = buffers, given

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        arrays, count = self._in_order(feeds), len(self._outputs)
        with self._turn():
            self._require_whole()
            buffers = self._buffers or self._first_buffers(arrays)
            frame = self._model._take_frame()
            try:
                results = self._call(frame, arrays, buffers)
                buffers.advance(results[count:])
            finally:
                self._model._frames.append(frame)
            self._buffers = buffers
            self._given.clear()
        return dict(zip(self._outputs, results, strict=False))

    def explain(self, feeds: Mapping[str, Any]) -> Explanation:
        arrays = self._checked(self._in_order(feeds))
        with self._turn():
            self._require_whole()
            buffers = self._buffers or self._first_buffers(arrays)
            return _with_room(
                buffers,
                lambda: self._model.explain(
                    Arguments(self._structure.tree, arrays + buffers.arguments)
                ),
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it as public calls, which a later release can make again."""
        make = operator.methodcaller("stateful", self._structure.pairs)
        return make, (self._model,), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.reset(state)

    def __repr__(self) -> str:
        return f"<thunkline stateful {self._frontend.name}>"

    def _call(self, frame: Frame, feeds: tuple[Any, ...], buffers: StateBuffers) -> Any:
        """Makes the native call, and returns its outputs.

        From when tasks may start, the state counts as damaged until it is known not to be.
        """
        model, signature = self._model, self._signature
        try:
            buffers.entered = buffers.arguments
            result = frame.enter(leaves := feeds + buffers.arguments, None, signature)
            if type(result) is list and not result:
                buffers.entered, feeds = None, self._checked(feeds)
                _with_room(
                    buffers, lambda: model._prepare(frame, signature, feeds + buffers.arguments)
                )
                buffers.entered, leaves = buffers.arguments, feeds + buffers.arguments
                result = model._enter(frame, signature, leaves, leaves, None, 0)
            return model._complete(frame, leaves, result)
        except BaseException as error:
            frame.abandon()
            self._settle(buffers)
            if isinstance(error, InputError) and buffers is self._buffers:
                port = next(iter(self._ports.values()))
                held = Port(port.name, port.dtype, buffers.view(0).shape)
                error.add_note(f'The state has "{port.name}": {held}. reset() starts another.')
            raise

    def _turn(self) -> AbstractContextManager[object]:
        """Returns the lock for a change of the state."""
        if forks.is_held(self._lock):
            raise ThunklineError(
                f"{self._frontend.name}: a call is in progress on this thread, "
                "so a signal handler or a task may only read the state"
            )
        return self._lock

    def _settle(self, buffers: StateBuffers) -> None:
        """Marks the state as intact after an unfinished call, if no plan overwrites it."""
        plans = [x.plan for x in self._model._plans.loaded if x.signature is self._signature]
        self._overwrites |= any(x.name.endswith(OVERWRITTEN) for p in plans for x in p.inputs)
        if plans and not self._overwrites:
            buffers.entered = None

    def _in_order(self, feeds: Mapping[str, Any]) -> tuple[Any, ...]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InputError(f"run: expected a dict of inputs by name, got {type(feeds).__name__}")
        if feeds.keys() != self._feeds.keys():
            name = self._frontend.name
            raise InputError(f"{name}: expected inputs {list(self._feeds)}, got {list(feeds)}")
        return tuple(map(feeds.__getitem__, self._feeds))

    def _checked(self, feeds: tuple[Any, ...]) -> tuple[np.ndarray, ...]:
        return tuple(map(_on_host, self._feeds.values(), feeds))

    def _require_whole(self) -> None:
        if (buffers := self._buffers) is None or buffers.entered is not buffers.arguments:
            return
        self._settle(buffers)  # The call may be that of a thread which a fork has left behind.
        if buffers.entered:
            raise ThunklineError(
                f"{self._frontend.name}: a call failed, or was cut off by a fork, while it was "
                "overwriting the state; call reset()"
            )

    def _first_buffers(self, feeds: tuple[Any, ...]) -> StateBuffers:
        feeds = self._checked(feeds)
        with loader.COMPILE_LOCK, self._model._blamed_for_memory():
            self._model._require_open()
            shapes = self._frontend.first_shapes(self._structure, feeds, self._given)
            tensors = [
                self._given[name] if name in self._given else desc(shapes[name], port.dtype)
                for name, port in self._ports.items()
            ]
            return StateBuffers(tensors, [WHOLE] * len(tensors))

    def _axes_for(self, state: Mapping[str, np.ndarray]) -> list[int]:
        """Returns the axes along which the old buffers had room. Reusing them spares a copy."""
        if (old := self._buffers) is None:
            return [WHOLE] * len(state)
        rows = zip(old.axes, old.arguments, state.values(), strict=False)
        return [axis if buffer.ndim == tensor.ndim else WHOLE for axis, buffer, tensor in rows]


def _with_room(buffers: StateBuffers, bind: Callable[[], _T]) -> _T:
    """Returns `bind()`, after growing the buffers that it finds too short."""
    while True:
        try:
            return bind()
        except NoRoomError as error:
            needs = error.needs
        for row, axis, end in needs:
            buffers.make_room(row, axis, end)


def _on_host(port: Port, item: object) -> np.ndarray:
    if not isinstance(array := as_model_input(port, item), np.ndarray):
        raise InputError(
            f'input "{port.name}": a stateful model takes arrays in host memory, '
            f"got a {type(item).__name__}"
        )
    return array
