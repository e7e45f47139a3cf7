"""The interface of `onnxruntime`, on Thunkline.

`import thunkline.ort as ort` stands for `import onnxruntime as ort`. For packages that import
that themselves, call `install()` first.

May import: anything else in the package.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import DelegationWarning
from .ignored import ignore
from .metadata import ModelMetadata, NodeArg
from .options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from .providers import get_all_providers, get_available_providers, get_device
from .session import InferenceSession
from .values import OrtDevice, OrtValue, copy_tensors

if TYPE_CHECKING:
    from .allocators import OrtAllocatorType, OrtArenaCfg, OrtMemoryInfo, OrtMemType
    from .binding import IOBinding

#: The release whose interface this follows. Packages test it to know what they may call.
__version__ = "1.32.0"

__all__ = [
    "DelegationWarning",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
]

set_default_logger_callback = set_default_logger_severity = set_default_logger_verbosity = ignore
enable_telemetry_events = disable_telemetry_events = preload_dlls = ignore
create_and_register_allocator = create_and_register_allocator_v2 = ignore
set_global_thread_pool_sizes = ignore

# The names that are imported on first use, by module. A session's `run` needs none of them.
_LAZY = {
    "allocators": ("OrtAllocatorType", "OrtArenaCfg", "OrtMemType", "OrtMemoryInfo"),
    "binding": ("IOBinding",),
}
# The subpackages of ONNX Runtime that `install` keeps within reach.
_TOOLS = "backend", "datasets", "quantization", "tools", "transformers"

# Pickles name a class by its module. This one stays, wherever definitions move.
for _item in list(globals().values()):
    if isinstance(_item, type) and _item.__name__ in __all__:
        _item.__module__ = __name__


def install() -> None:
    """Makes `import onnxruntime` give this module, for packages that import it themselves.

    Call it before importing those packages: earlier imports keep what they got. The tools of a
    real ONNX Runtime, such as `onnxruntime.quantization`, stay importable if it is installed.

    Examples
    --------
    >>> tl.ort.install()  # doctest: +SKIP
    >>> import onnxruntime  # doctest: +SKIP
    >>> onnxruntime is tl.ort  # doctest: +SKIP
    True
    """
    from .installation import install_as_onnxruntime

    install_as_onnxruntime(sys.modules[__name__])


def get_version_string() -> str:
    """Returns the release of ONNX Runtime whose interface this module follows."""
    return __version__


def get_build_info() -> str:
    """Returns a line that names Thunkline's release and the interface's."""
    from .. import __version__ as own_version

    return f"Thunkline {own_version}, with the interface of ONNX Runtime {__version__}"


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    if name == "capi":
        return importlib.import_module(".capi", __name__)
    if name in _TOOLS and sys.modules.get("onnxruntime") is sys.modules[__name__]:
        # Otherwise `from onnxruntime import tools` would import them again, under our name.
        from .installation import real_folders

        if real_folders():
            return importlib.import_module(f"onnxruntime.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
