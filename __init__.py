"""Thunkline runs NumPy functions, Numba kernels and ONNX models as one native call."""

import importlib
from typing import TYPE_CHECKING, Any

from .descriptors import Tiling, at_most, desc, like
from .engine.api.executable import Executable
from .engine.devices import registry as _registry
from .engine.jit.decorators import constant, jit
from .engine.loading import load
from .errors import ThunklineError

if TYPE_CHECKING:
    from . import ops
    from .engine.api.pack_offsets import pack_offsets
    from .engine.cuda.arrays import pinned_empty
    from .engine.devices.ranges import copy_ranges
    from .engine.jit.eager import cond, repeat, while_loop
    from .engine.jit.gradients import (
        grad,
        hessian,
        jacobian,
        jvp,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from .engine.jit.user_ops import Kernel, host_task, kernel
    from .ops import copy, device_copy, on_device

__version__ = "0.1.0"

_registry.register("cpu", f"{__name__}.engine.cpu")
_registry.register("cuda", f"{__name__}.engine.cuda")

__all__ = [
    "Executable",
    "Kernel",
    "ThunklineError",
    "Tiling",
    "at_most",
    "cond",
    "constant",
    "copy",
    "copy_ranges",
    "desc",
    "device_copy",
    "grad",
    "hessian",
    "host_task",
    "jacobian",
    "jit",
    "jvp",
    "kernel",
    "like",
    "load",
    "on_device",
    "ops",
    "pack_offsets",
    "pinned_empty",
    "repeat",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "while_loop",
]

# The names that are imported on first use, by module. To run a stored plan needs none of them.
_LAZY = {
    "engine.jit.eager": ("cond", "repeat", "while_loop"),
    "engine.jit.gradients": (
        *("grad", "hessian", "jacobian", "jvp", "stop_gradient", "value_and_grad", "vjp"),
    ),
    "engine.api.pack_offsets": ("pack_offsets",),
    "engine.jit.user_ops": ("Kernel", "host_task", "kernel"),
    "engine.cuda.arrays": ("pinned_empty",),
    "engine.devices.ranges": ("copy_ranges",),
    "jit_kernels.compiler.atomics": ("atomic_add",),
    "ops": ("copy", "device_copy", "on_device"),
}


def _publish(name: str, item: Any) -> None:
    """Exports `item` with the package as its module, so that pickles survive its moving."""
    if name in __all__ and item.__module__ != f"{__name__}.ops":
        item.__module__ = __name__
    globals()[name] = item


for _item in Executable, Tiling, at_most, constant, desc, jit, like, load:
    _publish(_item.__name__, _item)


def __getattr__(name: str) -> Any:
    if name in ("onnx_backend", "ops", "ort"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _LAZY.items():
        if name in names:
            imported = importlib.import_module(f".{module}", __name__)
            for each in names:
                _publish(each, getattr(imported, each))
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
