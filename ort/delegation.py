"""Sessions of the real ONNX Runtime, for the models that Thunkline refuses."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ..base.device_names import CPU
from ..errors import ThunklineError
from . import errors, memory
from .errors import also_as
from .metadata import ModelMetadata, NodeArg
from .options import RunOptions, SessionOptions
from .providers import CPU_PROVIDER, Choices


def real_session(
    real: ModuleType,
    source: object,
    options: SessionOptions,
    choices: Choices = (),
    disabled: Collection[str] = (),
) -> Any:
    """Returns a session of ONNX Runtime's extension module `real`, with all of the options."""
    settings = real.SessionOptions()
    for name, value in options.__getstate__().items():
        if not name.startswith("_"):
            kind = type(getattr(settings, name))
            setattr(
                settings, name, os.fspath(value) if isinstance(value, os.PathLike) else kind(value)
            )
    for entry in options._entries.items():
        settings.add_session_config_entry(*entry)
    for size in options._sizes.items():
        settings.add_free_dimension_override_by_name(*size)
    for library in options._libraries:
        settings.register_custom_ops_library(library)
    is_whole = not (options._files or options._initializers)
    if not is_whole:
        from .sources import with_initializers

        source = with_initializers(source, options)
    if isinstance(source, str | os.PathLike):
        session = real.InferenceSession(settings, os.fspath(source), True, False)
    else:
        model = getattr(source, "SerializeToString", lambda: source)()
        session = real.InferenceSession(settings, model, False, False)
    found = {name: x for name, x in choices if name in real.get_available_providers()}
    found.setdefault(CPU_PROVIDER, {})
    given = [{key: str(value) for key, value in x.items()} for x in found.values()]
    session.initialize_session([*found], given, set(disabled))
    return session


class Delegate:
    """A model that the real ONNX Runtime runs. Its errors are of Thunkline's classes too."""

    def __init__(
        self, real: ModuleType, source: object, options: SessionOptions, choices: Choices
    ) -> None:
        self._real, self.session = real, real_session(real, source, options, choices)
        self.inputs, self.outputs, self.initializers = (
            [NodeArg(x.name, x.type, x.shape) for x in getattr(self.session, name)]
            for name in ("inputs_meta", "outputs_meta", "overridable_initializers")
        )
        fields = ModelMetadata.__dataclass_fields__
        self.metadata = ModelMetadata(*(getattr(self.session.model_meta, x) for x in fields))
        self.providers: dict[str, Any] = {name: {} for name in self.session.get_providers()}
        self.providers |= self.session.get_provider_options()

    def run(
        self, names: Sequence[str], feeds: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        settings = self._real.RunOptions()
        if options:
            settings.terminate = options.terminate
            for entry in options._entries.items():
                settings.add_run_config_entry(*entry)
        given = {name: _on_host(x) for name, x in feeds.items() if x is not None}
        try:
            return self.session.run(list(names), given, settings)
        except Exception as error:  # ONNX Runtime's classes have no other base.
            own = getattr(errors, type(error).__name__, type(error))
            raise also_as(ThunklineError(str(error)), own) from None


def _on_host(feed: object) -> object:
    return np.asarray(feed) if isinstance(feed, np.generic) else memory.moved(feed, CPU)
