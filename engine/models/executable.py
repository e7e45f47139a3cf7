"""The executable of a loaded ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ...base.device_names import CPU
from ...base.selection import Selection
from ...errors import UnsupportedError
from ...pickles import PublicCall
from ..api.executable import Executable, RoutedCall
from ..native import loader
from ..variants import Options
from .frontend import ModelFrontend

if TYPE_CHECKING:
    from ..api.stateful import Stateful
    from ..reports.profile import Profile

#: Makes the executable for a cut of a model, whose class depends on the types of its outputs.
CutFactory: TypeAlias = Callable[[ModelFrontend, Options], "ModelExecutable"]


class ModelExecutable(Executable):
    """The executable of an ONNX model, which `tl.load` returns.

    A call that overrides initializers, or asks for other outputs, goes to a cut of the model. Each
    cut is an executable of its own, which `new_cut` makes on first use.
    """

    _frontend: ModelFrontend

    def __init__(self, frontend: ModelFrontend, options: Options, new_cut: CutFactory) -> None:
        super().__init__(frontend, options)
        self._new_cut = new_cut
        self._cuts: dict[Selection, ModelExecutable] = {}

    def stateful(self, pairs: Mapping[str, str] | None = None) -> Stateful:
        from .stateful import StatefulModel

        self._require_open()
        structure = self._frontend.with_state(pairs, on_host=self._options.device in (None, CPU))
        return StatefulModel(self, self._frontend, structure)

    def profile(
        self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any
    ) -> Profile:
        return self._overriding(named)._profile(inputs, named, out, stream)

    def close(self) -> None:
        with loader.COMPILE_LOCK:
            self._closed = True
            self._cuts.clear()
        super().close()

    def _call_in_python(
        self, inputs: tuple[Any, ...], named: Mapping[str, Any], out: Any, stream: object
    ) -> Any:
        if named and (other := self._overriding(named)) is not self:
            return other(*inputs, out=out, stream=stream, **named)
        return super()._call_in_python(inputs, named, out, stream)

    def _run_by_name(self, feeds: Mapping[str, Any], out: Any, stream: Any) -> dict[str, Any]:
        frontend = self._frontend
        if len(feeds) != len(frontend.inputs) and (other := self._overriding(feeds)) is not self:
            return other.run(feeds, out=out, stream=stream)
        return frontend.run(self, feeds, out, stream)

    def _public_call(self) -> PublicCall:
        return self._frontend.public_call()

    def _inline(self, args: Sequence[Any], named: Mapping[str, Any], out: Any) -> Any:
        if out is not None:
            raise UnsupportedError("out=: a traced call cannot take it; assign the result")
        self._require_open()
        return self._frontend.inline(args, named)

    def _routed(self, args: Sequence[Any], named: Mapping[str, Any]) -> RoutedCall:
        executable = self._overriding(named)
        return executable, *executable._as_tensors(args, named)

    def _as_tensors(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Returns a call's inputs as the tensors that the graph takes."""
        return args, named

    def _overriding(self, given: Container[str]) -> ModelExecutable:
        """Returns the cut that takes the initializers named in `given` as inputs, or else self."""
        names = tuple([port.name for port in self._frontend.initializers if port.name in given])
        return self._cut(Selection(None, names)) if names else self

    def _with_outputs(self, names: Sequence[str]) -> ModelExecutable:
        return self._cut(Selection.of(names))

    def _cut(self, selection: Selection) -> ModelExecutable:
        if (cut := self._cuts.get(selection)) is None:
            with loader.COMPILE_LOCK:
                self._require_open()
                if (cut := self._cuts.get(selection)) is None:
                    cut = self._new_cut(self._frontend.selected(selection), self._options)
                    self._siblings[selection] = self._cuts[selection] = cut
        return cut
