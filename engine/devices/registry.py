"""The back ends, by kind. The engine reaches a device only through here."""

from __future__ import annotations

from ...errors import UnsupportedError
from ...graph.ir import Node
from .interface import Accelerator, AcceleratorBackend, Backend, Device, DeviceArgument
from .kernels import KernelEntry, dtypes_of

_backends: dict[str, Backend] = {}
_accelerated: list[AcceleratorBackend] = []


def register(backend: Backend) -> None:
    _backends[backend.kind] = backend
    if isinstance(backend, AcceleratorBackend):
        _accelerated.append(backend)


def backend_of(name: str) -> Backend:
    return _backends[name.partition(":")[0]]


def device(name: str) -> Device:
    return backend_of(name).open(name)


def accelerator_backend(name: str | None) -> AcceleratorBackend:
    """That of the device `name`, or without one, the first that was registered."""
    backend = _accelerated[0] if name is None else backend_of(name)
    assert isinstance(backend, AcceleratorBackend)
    return backend


def accelerator(name: str) -> Accelerator:
    return accelerator_backend(name).open(name)


def device_argument(item: object) -> DeviceArgument | None:
    """`item` as an array on an accelerator, or None if it is not one."""
    for backend in _accelerated:
        if argument := backend.argument(item):
            return argument
    return None


def find_kernel(node: Node, name: str) -> KernelEntry | None:
    return backend_of(name).kernels.find(node)


def select_kernel(node: Node, name: str) -> KernelEntry:
    if entry := find_kernel(node, name):
        return entry
    others = (f"{b.kind} ({entry})" for b in _backends.values() for entry in b.kernels.of(node.op))
    raise UnsupportedError(
        f"{node.location}: no {name} kernel of {node.op.name} takes {', '.join(dtypes_of(node))}; "
        f"there are kernels for {'; '.join(others) or 'no device'}"
    )
