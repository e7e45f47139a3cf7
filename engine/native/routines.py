"""Functions for the CPU, which Numba compiles and LLVM's ORC links."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import linecache
import pickle
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm

from ... import jit_kernels
from ...base import system
from ...errors import KernelError, UnsupportedError
from ...jit_kernels.layouts.host import ObjectCode, host
from . import prebuilt
from .cache import digest
from .keys import code_key
from .loader import Code, Loaded, load

# A linker keeps 9 KB of each routine that has been unloaded, until all of its routines are.
_LINKS_PER_LINKER = 128
_links = itertools.count()


@dataclass(frozen=True, eq=False)
class Routine(Code):
    """A C function for the CPU. Routines of equal `content` are the same code."""

    name: str
    content: str
    #: Gives the function for Numba, and only this may import it. None if `content` is its source.
    define: Callable[[], Callable[..., int]] | None = field(repr=False)
    shareable: bool = True
    #: The function of this module that has made it, if one has, and that function's arguments.
    recipe: tuple[Callable[..., Routine], tuple[Any, ...]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is None:
            raise pickle.PicklingError(f"only this process can compile {self.name}")
        return self.recipe

    @property
    def is_portable(self) -> bool:  # type: ignore[override]
        return self.recipe is not None

    @property
    def can_unload(self) -> bool:  # type: ignore[override]
        """Only plans hold the addresses of generated code."""
        return self.define is None

    @functools.cached_property
    def key(self) -> str:
        return code_key(self.content)

    @property
    def symbol(self) -> str:
        return f"thunk_{digest(self.content)}"

    @property
    def source(self) -> str:
        return "" if self.define else self.content

    def stored(self) -> bytes | None:
        is_built_in = self.is_portable and self.define is not None
        return (is_built_in and prebuilt.read(self.content)) or super().stored()

    def compile(self) -> ObjectCode | Loaded:
        compiling = kernel_module("compiler.compiling")
        if compiling.numba.config.DISABLE_JIT:
            raise UnsupportedError(
                "kernels cannot be compiled while NUMBA_DISABLE_JIT is set; unset it"
            )
        if self.define is None:
            return compiling.generated_code(self.content, self.symbol)
        function = self.define()
        if self.shareable and (entry := compiling.object_code(function, self.symbol)):
            return entry
        compiled = compiling.in_process(function)
        return Loaded(compiled.address, compiled)

    def link(self, entry: ObjectCode) -> Loaded:
        return _link(self, entry)


def kernel_module(name: str) -> ModuleType:
    """Imports a module of `jit_kernels`. Most import Numba, which a warm start does without."""
    return importlib.import_module(f"{jit_kernels.__name__}.{name}")


@contextlib.contextmanager
def compile_errors(location: str) -> Iterator[None]:
    """Turns Numba's failure to compile a user's kernel into a `KernelError` at `location`."""
    try:
        yield
    except kernel_module("compiler.stub").UndeclaredWriteError as error:
        problem = "it writes to an argument; expected that argument in inplace=, or an output"
        raise KernelError(f"{location}: {problem}") from error
    except Exception as error:
        plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Numba colours its messages.
        raise KernelError(f"{location}: Numba cannot compile it: {plain}") from error


@functools.cache
def built_in(module: str, name: str, *parameters: Hashable) -> Routine:
    """Returns the routine of a function in `jit_kernels`, or of what it makes of `parameters`."""

    def define() -> Any:
        function = getattr(kernel_module(module), name)
        return function(*parameters) if parameters else function

    title, content = " ".join(map(str, (name, *parameters))), f"{module}.{name}{parameters}"
    return Routine(title, content, define, recipe=(built_in, (module, name, *parameters)))


def generated(name: str, source: str) -> Routine:
    """Returns the routine of printed loop IR, which `jit_kernels/compiler/direct.py` compiles."""
    return Routine(name, source, None, recipe=(generated, (name, source)))


def define_from(source: str, **names: object) -> Any:
    """Returns the function `kernel` of `source`, which imports as if it lay in `jit_kernels`."""
    filename = f"<kernel {digest(source)[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"__name__": jit_kernels.__name__, "__package__": jit_kernels.__name__, **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["kernel"]


def run_compile_worker() -> None:
    """Compiles the routines pickled on stdin, in a process that `compile_workers` has started."""
    for routine in pickle.load(sys.stdin.buffer):
        load([routine])


@functools.lru_cache(1)
def _linker(generation: int) -> llvm.LLJIT:
    """Returns the linker for one generation of routines: JITLink, which maps each in one piece.

    The default linker maps each section apart, and aborts the process if two lie 2 GiB apart. Where
    it is the only one, `Host.machine` has code use addresses of 64 bits.
    """
    return llvm.create_lljit_compiler(host().machine(), use_jit_link=system.HAS_JITLINK)


def _link(routine: Routine, entry: ObjectCode) -> Loaded:
    number, symbol = next(_links), routine.symbol
    linker = _linker(number // _LINKS_PER_LINKER)
    addresses = {name: system.symbol_address(name) for name in entry.externals}
    if missing := [name for name, address in addresses.items() if not address]:
        kernel_module("compiler.compiling").register_numba_symbols(missing)
    library = llvm.JITLibraryBuilder().add_object_img(entry.code).add_current_process()
    for name in entry.externals:
        if address := addresses[name] or llvm.address_of_symbol(name):
            library.import_symbol(name, address)
    for name in symbol, *entry.environments:
        library.export_symbol(name)
    try:
        linked = library.link(linker, str(number))
    except RuntimeError as error:
        raise UnsupportedError(f"{routine.name}: this process lacks a symbol: {error}") from error
    linked.linker = linker  # It must outlive its routines.
    for name in entry.environments:
        blank = kernel_module("compiler.compiling").BLANK_ENVIRONMENT
        ctypes.c_void_p.from_address(linked[name]).value = id(blank)
    return Loaded(linked[symbol], linked)
