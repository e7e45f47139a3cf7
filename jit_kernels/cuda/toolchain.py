"""Compiles Python functions to PTX and cubins with numba-cuda, without a driver."""

from __future__ import annotations

import collections
import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, types
from numba.cuda import dispatcher

from ..compiler import stub
from ..layouts.gpu import THREADS, Window
from . import primitives
from .cooperative import kernel_of, with_windows

_FORWARDED_OPTIONS = "fastmath", "lineinfo", "opt", "launch_bounds"


class PtxProgram(NamedTuple):
    """A kernel's PTX, with the PTX of the functions that it calls."""

    parts: Sequence[str]
    most_registers: int | None = None

    @property
    def name(self) -> str:
        [name] = re.findall(r"\.entry\s+([\w$]+)", "".join(self.parts))
        return name

    def linker(self, capability: tuple[int, int], **options: Any) -> Linker:
        arch = "sm_{}{}".format(*capability)
        return Linker(
            *(ObjectCode.from_ptx(part.encode()) for part in self.parts),
            options=LinkerOptions(arch=arch, max_register_count=self.most_registers, **options),
        )

    def cubin(self, capability: tuple[int, int]) -> bytes:
        """Links the cubin.

        Unlike the driver, the linker says what is wrong, as a missing symbol.
        """
        return bytes(self.linker(capability).link("cubin").code)


def built_in(
    make_body: Callable[..., Any],
    names: Sequence[str],
    rest: int,
    windows: Sequence[Window],
    capability: tuple[int, int],
) -> PtxProgram:
    """Compiles a built-in kernel whose parameters are the words `names`, and then `rest` more."""
    head = types.NamedUniTuple(types.int64, len(names), collections.namedtuple("Arguments", names))
    parameters = [head, types.UniTuple(types.int64, rest)]
    with _offline(capability):
        device = cuda.jit(device=True, forceinline=True)
        if windows:
            body = device(make_body(primitives.reaching_shared(), device))
            relocators = (primitives.relocator(windows, first) for first in (0, len(names)))
            words = sum(window.words for window in windows)
            kernel = with_windows(body, words, *relocators)
            parameters += [types.UniTuple(types.int64, n) for n in (2 * len(windows), words)]
        else:
            kernel = kernel_of(device(make_body(primitives, device)))
        return PtxProgram(_ptx(kernel, parameters, capability, launch_bounds=THREADS))


def user_kernel(kernel: Any, parameters: Sequence[Any], capability: tuple[int, int]) -> PtxProgram:
    given = kernel.targetoptions
    options = {name: value for name, value in given.items() if name in _FORWARDED_OPTIONS}
    if given.get("link"):
        raise TypeError(
            "cuda.jit(link=...) is not supported; write the linked code as a Numba device function"
        )

    def compile_(arguments: tuple[Any, ...]) -> PtxProgram:
        parts = _ptx(kernel.py_func, arguments, capability, **options)
        return PtxProgram(parts, given.get("max_registers"))

    strict = tuple(map(stub.parameter_type, parameters))
    with _offline(capability):
        # Scalars lie in the argument table at their own width, whatever a signature declares.
        relaxed, _ = stub.declared_types(kernel.py_func, strict)
        return stub.compile_read_only(compile_, strict, relaxed)


def _ptx(
    kernel: Any, parameters: Sequence[Any], capability: tuple[int, int], **options: Any
) -> list[str]:
    signature, form = types.void(*parameters), {"device": False, "abi": "numba", "output": "ptx"}
    parts, _ = cuda.compile_all(kernel, signature, cc=capability, **form, **options)
    return [part if isinstance(part, str) else part.code.decode() for part in parts]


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
