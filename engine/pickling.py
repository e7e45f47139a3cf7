"""Sends executables and kernels to other processes, which compile them again or use their cache."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ..errors import UnsupportedError
from ..graph.onnx_import.reading.protobuf import is_message, message_from


def reduction(make: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns. Functions travel by value, so any pickler can send a lambda."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if is_message(item):
                return message_from, (type(item).__name__, item.SerializeToString())
            return super().reducer_override(item)

    Pickler(payload := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((make, arguments))
    return _rebuild, (_version(), payload.getvalue())


def _version() -> str:
    package = sys.modules[__name__.partition(".")[0]]
    return f"thunkline {package.__version__} on Python {sys.version_info[0]}.{sys.version_info[1]}"


def _rebuild(version: str, payload: bytes) -> Any:
    if version != _version():
        raise UnsupportedError(f"expected a pickle of {_version()}, got one of {version}")
    make, arguments = pickle.loads(payload)
    return make(*arguments)
