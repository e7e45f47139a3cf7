"""The one place that asks numba-cuda for anything: PTX for a Python function, with no driver."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda, types
from numba.cuda import dispatcher

from ..compiler import stub
from . import primitives
from .cooperative import kernel_of

_FORWARDED_OPTIONS = "fastmath", "lineinfo", "opt", "launch_bounds"


def built_in(
    make_body: Callable[..., Any], names: Sequence[str], rest: int, capability: tuple[int, int]
) -> str:
    """A kernel whose parameters are the words `names`, and then `rest` more."""
    head = types.NamedUniTuple(types.int64, len(names), collections.namedtuple("Arguments", names))
    with _offline(capability):
        device = cuda.jit(device=True, forceinline=True)
        kernel = kernel_of(device(make_body(primitives, device)))
        return cuda.compile_ptx(
            kernel, types.void(head, types.UniTuple(types.int64, rest)), cc=capability
        )[0]


def user_kernel(kernel: Any, parameters: Sequence[Any], capability: tuple[int, int]) -> str:
    options = {
        name: value for name, value in kernel.targetoptions.items() if name in _FORWARDED_OPTIONS
    }
    if kernel.targetoptions.get("link"):
        raise TypeError("link= is not supported")

    def compile_(arguments: tuple[Any, ...]) -> str:
        return cuda.compile_ptx(kernel.py_func, types.void(*arguments), cc=capability, **options)[0]

    strict = tuple(map(stub.parameter_type, parameters))
    with _offline(capability):
        # Scalars lie in the argument table at their own width, whatever a signature declares.
        relaxed, _ = stub.declared_types(kernel.py_func, strict)
        return stub.compile_read_only(compile_, strict, relaxed)


@contextlib.contextmanager
def _offline(capability: tuple[int, int]) -> Iterator[None]:
    """Lets numba-cuda compile with no driver, and with any NumPy.

    It asks for the current device when it compiles a helper. And as it first loads its typing of
    NumPy, it looks up `np.row_stack`, which NumPy 2.5 has dropped.
    """
    device = SimpleNamespace(compute_capability=capability)
    with (
        _replaced(dispatcher, "get_current_device", lambda: device),
        _replaced(np, "row_stack", np.vstack),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        yield


@contextlib.contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    before = vars(module).get(name)
    setattr(module, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(module, name)
        else:
            setattr(module, name, before)
