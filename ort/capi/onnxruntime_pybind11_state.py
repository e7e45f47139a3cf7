"""What ONNX Runtime's extension module has: its exception classes, above all."""

from typing import Any

from ... import ort
from ..errors import (  # noqa: F401
    DeviceReset,
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    ModelRequiresCompilation,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from ..values import OrtValueVector  # noqa: F401


def __getattr__(name: str) -> Any:
    """Finds a name in `thunkline.ort`, or else in the real extension, such as its quantisers."""
    if name in ort.__all__:
        return getattr(ort, name)
    from ..installation import real_extension

    if not name.startswith("_") and (real := real_extension()):
        return getattr(real, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
