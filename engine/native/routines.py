"""Native functions: described by content, then loaded from the cache or compiled by Numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import hashlib
import importlib
import importlib.metadata
import json
import linecache
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from ... import abi, jit_kernels
from ...errors import KernelError, UnsupportedError
from ...jit_kernels.layouts.host import ObjectCode, host
from . import cache
from .compile_workers import compiling_in_parallel

#: Held while a variant is built, and across a fork.
COMPILE_LOCK = threading.RLock()


@dataclass(frozen=True, eq=False)
class Routine:
    """A C function. Routines of equal `content` are the same code."""

    name: str
    content: str
    #: Gives the Numba source of the function. Only this may import Numba.
    define: Callable[[], Any] = field(repr=False)
    #: Whether `content` describes the code well enough for other processes to use it.
    shareable: bool = True
    #: The name and arguments of the function of this module that makes it, if one does.
    recipe: tuple[str, ...] = ()

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.content)


def key_of(content: str) -> str:
    return hashlib.sha256(f"{_toolchain()}\n{content}".encode()).hexdigest()


def kernel_module(name: str) -> Any:
    return importlib.import_module(f"{jit_kernels.__name__}.{name}")


@contextlib.contextmanager
def compile_errors(location: str) -> Iterator[None]:
    try:
        yield
    except kernel_module("compiler.stub").UndeclaredWriteError as error:
        problem = "it writes to an argument; expected that argument in inplace=, or an output"
        raise KernelError(f"{location}: {problem}") from error
    except Exception as error:
        plain = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # Numba colours its messages.
        raise KernelError(f"{location}: Numba cannot compile it: {plain}") from error


@functools.cache
def built_in(module: str, name: str, *parameters: str) -> Routine:
    """A function in `jit_kernels`, or what that function makes of `parameters`."""

    def define() -> Any:
        function = getattr(kernel_module(module), name)
        return function(*parameters) if parameters else function

    title, content = " ".join((name, *parameters)), f"{module}.{name}{parameters}"
    return Routine(title, content, define, recipe=("built_in", module, name, *parameters))


def generated(name: str, source: str) -> Routine:
    return Routine(name, source, lambda: define_from(source), recipe=("generated", name, source))


def define_from(source: str, **names: Any) -> Any:
    """The function `kernel` in `source`, which imports as if it lay in `jit_kernels`."""
    filename = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"__name__": jit_kernels.__name__, "__package__": jit_kernels.__name__, **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["kernel"]


# By key: the address, and the object that keeps it valid. Code is never unloaded.
_loaded: dict[str, tuple[int, Any]] = {}


def load(routines: Iterable[Routine]) -> None:
    """Makes sure that every routine has an address, with a progress bar if some must compile."""
    with COMPILE_LOCK:
        missing = [r for r in {r.key: r for r in routines}.values() if not _is_at_hand(r)]
        if not missing:
            return
        with compiling_in_parallel([routine.recipe for routine in missing if routine.recipe]):
            for routine in with_progress(missing):
                if not _is_at_hand(routine):
                    with uninterrupted():
                        _loaded[routine.key] = _compile(routine)


def assist() -> None:
    """The life of an assistant, which reads recipes from standard input."""
    makers: dict[str, Callable[..., Routine]] = {"built_in": built_in, "generated": generated}
    for maker, *arguments in json.load(sys.stdin):
        load([makers[maker](*arguments)])


def _is_at_hand(routine: Routine) -> bool:
    if routine.key not in _loaded and (entry := cache.read(routine.key)):
        _loaded[routine.key] = _link(routine, entry)
    return routine.key in _loaded


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a use of Numba, which an interrupt could leave half-imported or half-way.

    A first Ctrl-C takes effect afterwards, and a second at once. Garbage waits too: Numba makes so
    many objects that collecting them as it goes costs a tenth of its time.
    """
    pending: list[Any] = []
    handler, collects = signal.getsignal(signal.SIGINT), gc.isenabled()
    defers = callable(handler) and threading.current_thread() is threading.main_thread()

    def defer(*arguments: Any) -> None:
        pending.append(arguments)
        signal.signal(signal.SIGINT, handler)

    try:
        if defers:
            signal.signal(signal.SIGINT, defer)
        gc.disable()
        yield
    finally:
        if collects:
            gc.enable()
        if defers:
            signal.signal(signal.SIGINT, handler)
        if pending and callable(handler):
            handler(*pending[0])


def with_progress(routines: list[Any]) -> Iterator[Any]:
    if not routines or not (sys.stderr and sys.stderr.isatty()):
        yield from routines
        return
    from tqdm import tqdm

    with tqdm(routines, "Compiling", unit="kernel", hand_over=False) as progress:
        for routine in progress:
            progress.set_postfix_str(routine.name[:40])
            yield routine


def address_of(routine: Routine) -> int:
    if routine.key not in _loaded:
        load([routine])
    return _loaded[routine.key][0]


def _compile(routine: Routine) -> tuple[int, Any]:
    compiling = kernel_module("compiler.compiling")
    if compiling.numba.config.DISABLE_JIT:
        raise UnsupportedError("kernels cannot be compiled while NUMBA_DISABLE_JIT is set")
    function = routine.define()
    entry = compiling.object_code(function, _symbol(routine)) if routine.shareable else None
    if entry is None:
        compiled = compiling.in_process(function)
        return compiled.address, compiled
    linked = _link(routine, entry)
    cache.write(routine.key, entry)
    return linked


def _symbol(routine: Routine) -> str:
    return f"thunk_{routine.key}"


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.load_library_permanently("")
    return llvm.create_lljit_compiler(host().machine())


def _link(routine: Routine, entry: ObjectCode) -> tuple[int, Any]:
    linker, symbol = _linker(), _symbol(routine)
    if not all(map(llvm.address_of_symbol, entry.externals)):
        kernel_module("compiler.compiling").register_numba_symbols(entry.externals)
    library = llvm.JITLibraryBuilder().add_object_img(entry.code).add_current_process()
    for name in entry.externals:
        if address := llvm.address_of_symbol(name):
            library.import_symbol(name, address)
    for name in symbol, *entry.environments:
        library.export_symbol(name)
    try:
        linked = library.link(linker, symbol)
    except RuntimeError as error:
        raise UnsupportedError(f"{routine.name}: this process lacks a symbol: {error}") from error
    for name in entry.environments:
        blank = kernel_module("compiler.compiling").BLANK_ENVIRONMENT
        ctypes.c_void_p.from_address(linked[name]).value = id(blank)
    return linked[symbol], linked


@functools.cache
def _toolchain() -> str:
    """All that shapes a routine's code besides its own content."""
    sources = [Path(abi.__file__), *sorted(Path(jit_kernels.__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    versions = (
        sys.version,
        np.__version__,
        llvmlite.__version__,
        importlib.metadata.version("numba"),
    )
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return repr((digest, versions, host(), settings))


# Without these a child could inherit a compiler that another thread has left half-way.
_held_over_fork: list[Any] = []


def _lock_compilers() -> None:
    COMPILE_LOCK.acquire()
    _held_over_fork.append(COMPILE_LOCK)
    if lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        lock.acquire()
        _held_over_fork.append(lock)


def _unlock_compilers() -> None:
    while _held_over_fork[-1] is not COMPILE_LOCK:
        _held_over_fork.pop().release()
    _held_over_fork.pop().release()


os.register_at_fork(
    before=_lock_compilers, after_in_parent=_unlock_compilers, after_in_child=_unlock_compilers
)
