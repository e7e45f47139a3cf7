"""ONNX Runtime's exception classes, and errors of Thunkline's that are those too."""

# ruff: noqa: N818

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

from ..errors import DeviceError, InputError, ModelError, ThunklineError, UnsupportedError

_E = TypeVar("_E", bound=ThunklineError)
_F = TypeVar("_F", bound=Callable[..., Any])
_Kinds: TypeAlias = tuple[type[Exception], ...]

#: The name of ONNX Runtime's extension module, which defines its exception classes.
EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
#: The modules that `install` has replaced, by name. Earlier imports still hold their classes.
replaced: dict[str, ModuleType] = {}


class DelegationWarning(UserWarning):
    """Thunkline refuses a model, so the real ONNX Runtime runs it."""


class Fail(Exception): ...


class InvalidArgument(Exception): ...


class NoSuchFile(Exception): ...


class NoModel(Exception): ...


class EngineError(Exception): ...


class RuntimeException(Exception): ...


class InvalidProtobuf(Exception): ...


class ModelLoaded(Exception): ...


class NotImplemented(Exception): ...


class InvalidGraph(Exception): ...


class EPFail(Exception): ...


class ModelLoadCanceled(Exception): ...


class ModelRequiresCompilation(Exception): ...


class NotFound(Exception): ...


class DeviceReset(Exception): ...


# What ONNX Runtime raises depends on the operator or the rule at fault, so ours is each of them.
_COUNTERPARTS: dict[type[ThunklineError], _Kinds] = {
    InputError: (Fail, InvalidArgument, RuntimeException),
    ModelError: (InvalidGraph, Fail, InvalidArgument),
    UnsupportedError: (NotImplemented, InvalidGraph, Fail),
    DeviceError: (Fail, RuntimeError),
    ThunklineError: (Fail, RuntimeException),
}


def library_refusal(path: str) -> UnsupportedError:
    advice = "give its operators to `tl.load(ops=)` as kernels"
    return UnsupportedError(f"{path} calls ONNX Runtime's C interface; {advice}")


def in_loading(error: ThunklineError, source: object) -> _Kinds:
    """Returns the classes that ONNX Runtime raises where loading `source` has raised `error`."""
    if isinstance(source, str | os.PathLike):
        if not os.path.exists(source):
            return (NoSuchFile,)
    elif not (isinstance(source, bytes) or hasattr(source, "SerializeToString")):
        return (TypeError,)
    if isinstance(error, ModelError) and not _is_protobuf(source):
        return (InvalidProtobuf,)
    return _counterparts(error)


def in_running(error: ThunklineError) -> _Kinds:
    """Returns the classes that ONNX Runtime raises for the `error` of a run with all feeds."""
    is_about_feed = re.match(r'input "|.*: expected inputs \[', str(error))
    return (InvalidArgument,) if is_about_feed else _counterparts(error)


def _counterparts(error: ThunklineError) -> _Kinds:
    return next(kinds for own, kinds in _COUNTERPARTS.items() if isinstance(error, own))


def _is_protobuf(source: object) -> bool:
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        contents = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source
        if isinstance(contents, bytes):
            ModelProto.FromString(contents)
    except (DecodeError, OSError):
        return False
    return True


def also_as(error: _E, *kinds: type[Exception]) -> _E:
    """Makes `error` an instance of `kinds`, and of their namesakes in a real ONNX Runtime."""
    real = replaced.get(EXTENSION) or sys.modules.get(EXTENSION)
    namesakes = [
        getattr(real, kind.__name__, kind) for kind in kinds if kind.__module__ == __name__
    ]
    if added := [kind for kind in (*kinds, *namesakes) if not isinstance(error, kind)]:
        key: Any = type(error), kinds, *dict.fromkeys(added)
        error.__class__ = _combined(*key)
    return error


@functools.cache
def _combined(own: Any, kinds: _Kinds, *added: Any) -> Any:
    members = {
        "__module__": own.__module__,
        # A worker process sends its errors back as pickles, which cannot name this class.
        "__reduce__": lambda self: (also_as, (own(*self.args), *kinds)),
    }
    return type(own.__name__, (own, *added), members)


def as_runtime_errors(function: _F) -> _F:
    """Decorates a function so that its errors are `RuntimeError`s too, as in ONNX Runtime."""

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except ThunklineError as error:
            also_as(error, RuntimeError)
            raise

    return cast(_F, translated)
