"""Runs a graph of tensor kernels as one native call."""

import importlib
import sys
from typing import Any

if sys.platform == "win32":
    raise ImportError("Thunkline does not support Windows; it runs under WSL")

from . import ops
from .engine.api.constructors import Kernel, host_task, jit, kernel, load
from .engine.api.eager import cond, repeat, while_loop
from .engine.api.executable import Executable
from .engine.api.pack_offsets import pack_offsets
from .engine.cpu.backend import CpuBackend as _CpuBackend
from .engine.cuda.arrays import pinned_empty
from .engine.cuda.backend import CudaBackend as _CudaBackend
from .engine.devices import registry as _registry
from .engine.devices.ranges import copy_ranges
from .errors import ThunklineError
from .graph.calls.descriptors import Tiling, at_most, desc, like
from .ops import copy, device_copy, on_device

__version__ = "0.1.0"

_registry.register(_CpuBackend())
_registry.register(_CudaBackend())

__all__ = [
    "Executable",
    "Kernel",
    "ThunklineError",
    "Tiling",
    "at_most",
    "cond",
    "copy",
    "copy_ranges",
    "desc",
    "device_copy",
    "host_task",
    "jit",
    "kernel",
    "like",
    "load",
    "on_device",
    "ops",
    "pack_offsets",
    "pinned_empty",
    "repeat",
    "while_loop",
]

# Pickles name a function or class by its module. This one stays, wherever the definitions move.
for _item in map(globals().get, __all__):
    if getattr(_item, "__module__", "").startswith((f"{__name__}.engine", f"{__name__}.graph")):
        _item.__module__ = __name__


def __getattr__(name: str) -> Any:
    """The names that need Numba or the onnx extra, which importing the package does not."""
    if name in ("onnx_backend", "ort"):
        return importlib.import_module(f".{name}", __name__)
    if name == "atomic_add":
        return importlib.import_module(".jit_kernels.compiler.atomics", __name__).atomic_add
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
