"""The back ends, by kind. The engine reaches a device only through here."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import numpy as np

from ...base.device_names import CPU
from .interface import Accelerator, AcceleratorBackend, Device, DeviceArgument, DeviceBackend

_folders: dict[str, str] = {}


def register(kind: str, folder: str) -> None:
    """Names the package of a kind of device, without importing it.

    A device's name is its kind, or that with a colon and an ordinal.
    """
    _folders[kind] = folder


def kinds() -> list[str]:
    return list(_folders)


@functools.cache
def module_of(name: str, module: str) -> ModuleType:
    return importlib.import_module(f"{_folders[name.partition(':')[0]]}.{module}")


def backend_of(name: str) -> DeviceBackend:
    return module_of(name, "backend").BACKEND


def device(name: str) -> Device:
    return backend_of(name).open(name)


def accelerator_backend(name: str | None) -> AcceleratorBackend:
    """Returns the back end of the accelerator `name`, or for None the first one registered."""
    backend = backend_of(name or next(kind for kind in _folders if kind != CPU))
    assert isinstance(backend, AcceleratorBackend)
    return backend


def accelerator(name: str) -> Accelerator:
    return accelerator_backend(name).open(name)


def device_argument(item: object) -> DeviceArgument | None:
    """Returns `item` as an array on an accelerator, or None if it is not one."""
    for kind in () if type(item) is np.ndarray else _folders:
        if kind != CPU and (argument := accelerator_backend(kind).argument(item)):
            return argument
    return None
