"""The executable of a model that takes or gives more than tensors of numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ...errors import UnsupportedError
from ...graph.string_codes import CallStrings
from ...graph.tracing.active import RECORDERS, is_tracing
from ..api.executable import Executable
from ..variants import Options
from .encoding import Codec
from .executable import CutFactory, ModelExecutable
from .frontend import ModelFrontend

if TYPE_CHECKING:
    from ..reports.profile import Profile


class EncodedModel(ModelExecutable):
    """A model with strings or containers, which are encoded as tensors around the native call."""

    def __init__(self, frontend: ModelFrontend, options: Options, new_cut: CutFactory) -> None:
        super().__init__(frontend, options, new_cut)
        self._codec = Codec(frontend.inputs, frontend.outputs)
        self._takes_numbers = all(port.is_numeric for port in frontend.inputs)

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        if named and (other := self._overriding(named)) is not self:
            return other(*inputs, out=out, stream=stream, **named)
        if RECORDERS and is_tracing():
            self._refuse("be called from compiled code")
        if out is not None or stream is not None:
            self._refuse("take out= or stream=")
        if self._takes_numbers and not (named or self._frontend.makes_strings):
            return self._decoded(Executable.__call__(self, *inputs))
        with CallStrings():
            return self._decoded(Executable.__call__(self, *self._encoded(inputs, named)))

    def _profile(
        self, inputs: Sequence[Any], named: Mapping[str, Any], out: Any, stream: Any
    ) -> Profile:
        if out is not None or stream is not None:
            self._refuse("take out= or stream=")
        with CallStrings():
            report = super()._profile(self._encoded(inputs, named), {}, None, None)
            report.result = self._decoded(report.result)
        return report

    def stateful(self, pairs: Mapping[str, str] | None = None) -> NoReturn:
        self._refuse("be stateful")

    def _as_tensors(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        with CallStrings():
            return (self._encoded(args, named) if args or named else ()), {}

    def _encoded(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(self._codec.encode(self._frontend.by_position(args, named)))

    def _decoded(self, result: Any) -> Any:
        first = result[0] if type(result) is tuple else result
        if type(first) is not np.ndarray:
            self._refuse("take arrays on a GPU")
        return self._codec.decode(result)

    def _refuse(self, what: str) -> NoReturn:
        port = next((x for x in (*self.inputs, *self.outputs) if not x.is_numeric), None)
        if port is None:
            raise UnsupportedError(f"{self._frontend.name} cannot {what}, since it makes strings")
        raise UnsupportedError(
            f'{self._frontend.name} cannot {what}, since "{port.name}" is '
            f"{port.type or 'of no declared type'}; expected inputs and outputs that are "
            "declared as tensors of numbers, which tl.load's outputs= can choose"
        )
