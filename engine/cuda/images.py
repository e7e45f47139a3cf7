"""CUDA kernels as loadable code: a cubin from the cache or numba-cuda, or Python to simulate."""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.abi import WINDOW_ALIGNMENT, WORD
from ...jit_kernels.layouts import nvidia
from ...jit_kernels.layouts.arguments import ArgumentType
from ...jit_kernels.layouts.gpu import Window
from ...jit_kernels.layouts.host import ObjectCode
from ...jit_kernels.layouts.nvidia import DriverFunction
from ..native import routines
from ..native.allocation import allocate
from ..native.keys import code_key
from ..native.loader import Code, Loaded, address_of
from ..tasks.blocks import Word
from ..tasks.buffers import BufferSlice
from ..tasks.commands import ByValue, Launch
from .driver import Gpu

if TYPE_CHECKING:
    from ...jit_kernels.cuda.toolchain import PtxProgram
    from ..simulator.driver import SimulatedDriver
    from ..simulator.gpus import SimulatedKernel

#: A Python kernel and its decoder. The decoder takes a function that reads the launch's next
#: parameter, and returns a function that makes the kernel's arguments.
_Simulation = tuple[Callable[..., None], Callable[[Callable[..., Any]], Callable[[], Any]]]


@dataclass(frozen=True, eq=False)
class Image(ABC):
    """A kernel's code before it is loaded on a GPU. Images of equal `content` are the same code."""

    name: str
    content: str
    shareable: bool

    @abstractmethod
    def program(self, capability: tuple[int, int]) -> PtxProgram:
        """Compiles the kernel to PTX for a compute capability."""

    def cubin(self, capability: tuple[int, int]) -> tuple[str, bytes]:
        """Returns the kernel's symbol name and its cubin."""
        program = self.program(capability)
        return program.name, program.cubin(capability)

    @abstractmethod
    def simulation(self, simulator: SimulatedDriver) -> _Simulation: ...


@dataclass(frozen=True, eq=False)
class BuiltIn(Image):
    """A built-in or generated kernel, whose body `make_body(simd, device)` returns.

    Its parameters are the words `names`, and then `rest` more.
    """

    make_body: Callable[..., Callable[..., None]]
    names: tuple[str, ...]
    rest: int
    windows: tuple[Window, ...] = ()
    source: str = ""

    def program(self, capability: tuple[int, int]) -> PtxProgram:
        toolchain = routines.kernel_module("cuda.toolchain")
        return toolchain.built_in(self.make_body, self.names, self.rest, self.windows, capability)

    def simulation(self, simulator: SimulatedDriver) -> _Simulation:
        firsts = np.cumsum([0, *(window.words for window in self.windows)]).tolist()
        copy = allocate(WORD * firsts[-1] + 1)[: WORD * firsts[-1]].view(np.int64)
        starts, filled = [copy.ctypes.data + WORD * first for first in firsts[:-1]], list[range]()

        def check(address: int, size: int, is_read: bool) -> None:
            is_inlined = any(address in span and address + size <= span.stop for span in filled)
            if not (is_read and is_inlined and address % size == 0):
                simulator.check(address, size)

        simd = routines.kernel_module("cuda.simulated").Primitives(check)
        body = np.errstate(all="ignore")(self.make_body(simd, lambda function: function))
        head = collections.namedtuple("Arguments", self.names)  # type: ignore[misc]

        def decode(read: Callable[..., Any]) -> Callable[[], Any]:
            counts = len(self.names) + self.rest, 2 * len(self.windows), len(copy)
            words, spans, data = ([int(read(np.int64)) for _ in range(n)] for n in counts)
            places = list(zip(starts, spans[::2], spans[1::2], strict=True))
            for window, (start, address, size) in zip(self.windows, places, strict=True):
                for position in window.positions:
                    if 0 <= words[position] - address < size:
                        words[position] += start - address

            def arguments() -> tuple[tuple[int, ...], tuple[int, ...]]:
                copy[:], filled[:] = data, [range(start, start + size) for start, _, size in places]
                return head(*words[: len(self.names)]), tuple(words[len(self.names) :])

            return arguments

        return routines.kernel_module("cuda.cooperative").kernel_of(body), decode


def built_in(
    module: str, name: str, columns: np.dtype, rest: int = 1, *parameters: object
) -> BuiltIn:
    """Returns the image of kernel `name` in `jit_kernels.cuda.<module>`, made for `parameters`."""

    def make_body(simd: object, device: object) -> Callable[..., None]:
        return getattr(routines.kernel_module(f"cuda.{module}"), name)(simd, device, *parameters)

    return BuiltIn(
        name, f"{module}.{name}{parameters} {rest}", True, make_body, columns.names or (), rest
    )


def generated(name: str, source: str, names: Sequence[str], count: int, rest: int) -> BuiltIn:
    """Returns the image of the `kernel` that generated `source` defines.

    The first of its `count` parameter words are called `names`.
    """
    words = (*names, *(f"word{number}" for number in range(len(names), count)))
    content = f"{source} {count} {rest}"
    make_body = lambda *given: routines.define_from(source)(*given)  # noqa: E731
    return BuiltIn(name, content, True, make_body, words, rest, source=source)


@dataclass(frozen=True, eq=False)
class UserImage(Image):
    """A user's `@cuda.jit` kernel.

    Numba passes an array as two nulls, its count, item size, address, sizes and strides.
    """

    kernel: Any
    parameters: Sequence[ArgumentType | str | None]
    location: str

    def program(self, capability: tuple[int, int]) -> PtxProgram:
        toolchain = routines.kernel_module("cuda.toolchain")
        return toolchain.user_kernel(self.kernel, self.parameters, capability)

    def cubin(self, capability: tuple[int, int]) -> tuple[str, bytes]:
        with routines.compile_errors(self.location):
            return super().cubin(capability)

    def simulation(self, simulator: SimulatedDriver) -> _Simulation:
        def argument(parameter: Any, read: Callable[..., Any]) -> Callable[[], Any]:
            if parameter is None:
                read(np.int64)
                return lambda: None
            if parameter.is_scalar:
                return functools.partial(np.dtype(parameter.dtype).type, read(parameter.dtype))
            _, _, count, itemsize, address, *rest = (
                int(read(np.int64)) for _ in range(5 + 2 * parameter.rank)
            )

            def array() -> object:
                from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray

                if count:
                    simulator.check(address, count * itemsize, min(itemsize, WORD))
                memory: Any = (ctypes.c_char * (count * itemsize)).from_address(address)
                shape, strides = rest[: parameter.rank], rest[parameter.rank :]
                view: np.ndarray = np.ndarray(
                    shape, parameter.dtype, memory, 0, strides if count else None
                )
                view.flags.writeable = parameter.written
                return FakeCUDAArray(view)

            return array

        def decode(read: Callable[..., Any]) -> Callable[[], Any]:
            makers = [argument(parameter, read) for parameter in self.parameters]
            return lambda: [make() for make in makers]

        return self.kernel.py_func, decode


@dataclass(eq=False)
class GpuKernel(Code):
    """A kernel image on one GPU. Once loaded, its address is the driver's `CUfunction`."""

    image: Image
    gpu: Gpu

    def __post_init__(self) -> None:
        self.name, self.shareable = self.image.name, self.image.shareable

    @functools.cached_property
    def key(self) -> str:
        compiler = "simulated" if self.gpu.driver.simulator else _compiler_version()
        return code_key(f"{self.image.content} {self.gpu.capability} {compiler} {version('numba')}")

    @property
    def identity(self) -> Hashable:
        return self.image.content, self.gpu

    @property
    def source(self) -> str:
        return getattr(self.image, "source", "")

    def compile(self) -> ObjectCode | Loaded:
        if simulator := self.gpu.driver.simulator:
            return self._load(simulator.image_of(_simulated(self.image, simulator)), b"kernel")
        name, cubin = self.image.cubin(self.gpu.capability)
        return ObjectCode(name.encode() + b"\0" + cubin, [], [])

    def link(self, entry: ObjectCode) -> Loaded:
        name, _, cubin = entry.code.partition(b"\0")
        return self._load(cubin, name)

    def _load(self, code: bytes, name: bytes) -> Loaded:
        texts, driver = [ctypes.create_string_buffer(x) for x in (code, name)], self.gpu.driver
        code_at, name_at = map(ctypes.addressof, texts)
        with self.gpu.current():
            module = driver.get(DriverFunction.cuModuleLoadData, code_at)
            function = driver.get(DriverFunction.cuModuleGetFunction, module, name_at)
            if isinstance(self.image, UserImage):
                dynamic = nvidia.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                most = self._limits(function)[1]
                driver.call(DriverFunction.cuFuncSetAttribute, function, dynamic, most)
        return Loaded(function)

    def limits(self) -> tuple[int, int]:
        """Returns the most threads per block and the most dynamic shared bytes for a launch."""
        return self._limits(address_of(self))

    def _limits(self, function: int) -> tuple[int, int]:
        with self.gpu.current():
            threads, declared = (
                self.gpu.driver.get(DriverFunction.cuFuncGetAttribute, attribute, function)
                for attribute in (
                    nvidia.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                    nvidia.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                )
            )
        return threads, self.gpu.most_shared_bytes - declared


def arguments_of(launch: Launch) -> tuple[Code, list[Word | ByValue]]:
    """Returns a launch's kernel and parameters, extended with the tensors that it inlines."""
    function, windows = launch.function, []
    if not launch.inlined:
        return function, list(launch.arguments)
    assert isinstance(function, GpuKernel)
    assert isinstance(function.image, BuiltIn)
    spans: list[Word] = []
    data: list[Word | ByValue] = []
    for inlined in launch.inlined:
        moved = {tensor.upload.target.buffer for tensor in inlined.flow.moving}
        positions = tuple(
            position
            for position, word in enumerate(launch.arguments)
            if isinstance(word, BufferSlice) and word.buffer in moved
        )
        windows.append(
            Window(positions, max(inlined.flow.most_window_bytes, WINDOW_ALIGNMENT) // WORD)
        )
        spans += [inlined.target, inlined.source.size]
        data += [ByValue(inlined.source), *[0] * (windows[-1].words - 1)]
    content = f"{function.image.content} {windows}"
    image = replace(function.image, content=content, windows=tuple(windows))
    return GpuKernel(image, function.gpu), [*launch.arguments, *spans, *data]


@functools.cache
def _compiler_version() -> str:
    return importlib.metadata.version("numba-cuda")


def _simulated(image: Image, simulator: SimulatedDriver) -> SimulatedKernel:
    function, decode = image.simulation(simulator)
    launch = routines.kernel_module("cuda.simulated").launch

    def prepare(
        pointers: int, grid: tuple[int, ...], block: tuple[int, ...], shared: int
    ) -> Callable[[], None]:
        addresses = (ctypes.c_int64.from_address(pointers + i * WORD).value for i in range(2**20))

        def read(dtype: DTypeLike) -> np.generic:
            return np.frombuffer(
                ctypes.string_at(next(addresses), np.dtype(dtype).itemsize), dtype
            )[0]

        arguments = decode(read)
        return lambda: launch(function, grid, block, shared, arguments())

    return prepare
