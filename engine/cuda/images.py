"""CUDA kernels as loadable code: PTX from the cache or numba-cuda, or Python to simulate."""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import importlib.metadata
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...abi import WORD, DriverFunction
from ...jit_kernels.layouts.arguments import ArgumentType
from ...jit_kernels.layouts.host import ObjectCode
from ..native import routines
from ..native.loader import Code, Loaded, key_of
from .driver import Gpu

if TYPE_CHECKING:
    from .simulator import SimulatedDriver, SimulatedKernel

#: A Python kernel, and its decoder. That takes a function which reads the launch's next parameter,
#: and gives a function that makes the kernel's arguments.
_Simulation = tuple[Callable[..., None], Callable[[Callable[..., Any]], Callable[[], Any]]]


@dataclass(frozen=True, eq=False)
class Image(ABC):
    """Images of equal `content` are the same code."""

    name: str
    content: str
    shareable: bool

    @abstractmethod
    def ptx(self, capability: tuple[int, int]) -> str: ...

    @abstractmethod
    def simulation(self, simulator: SimulatedDriver) -> _Simulation: ...


@dataclass(frozen=True, eq=False)
class BuiltIn(Image):
    """`make_body(simd, device)` gives a body, whose words are `names` and then `rest` more."""

    make_body: Callable[..., Any]
    names: tuple[str, ...]
    rest: int

    def ptx(self, capability: tuple[int, int]) -> str:
        toolchain = routines.kernel_module("cuda.toolchain")
        return toolchain.built_in(self.make_body, self.names, self.rest, capability)

    def simulation(self, simulator: SimulatedDriver) -> _Simulation:
        simd = routines.kernel_module("cuda.simulated").Primitives(simulator.check)
        body = np.errstate(all="ignore")(self.make_body(simd, lambda function: function))
        head = collections.namedtuple("Arguments", self.names)  # type: ignore[misc]

        def decode(read: Callable[..., Any]) -> Callable[[], Any]:
            words = [int(read(np.int64)) for _ in range(len(self.names) + self.rest)]
            return lambda: (head(*words[: len(self.names)]), tuple(words[len(self.names) :]))

        return routines.kernel_module("cuda.cooperative").kernel_of(body), decode


def built_in(module: str, name: str, columns: np.dtype, rest: int = 1, *parameters: Any) -> BuiltIn:
    """The body that a function in `jit_kernels.cuda` makes of `parameters`."""

    def make_body(simd: Any, device: Any) -> Any:
        return getattr(routines.kernel_module(f"cuda.{module}"), name)(simd, device, *parameters)

    return BuiltIn(
        name, f"{module}.{name}{parameters} {rest}", True, make_body, columns.names or (), rest
    )


@dataclass(frozen=True, eq=False)
class UserImage(Image):
    """Numba passes an array as two nulls, its count, item size, address, sizes and strides."""

    kernel: Any
    parameters: Sequence[ArgumentType | str | None]
    location: str

    def ptx(self, capability: tuple[int, int]) -> str:
        toolchain = routines.kernel_module("cuda.toolchain")
        with routines.compile_errors(self.location):
            return toolchain.user_kernel(self.kernel, self.parameters, capability)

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

            def array() -> Any:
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
class Function(Code):
    """An image as one GPU loads it. Its address is the driver's handle."""

    image: Image
    gpu: Gpu

    def __post_init__(self) -> None:
        self.name, self.shareable = self.image.name, self.image.shareable

    @functools.cached_property
    def key(self) -> str:
        compiler = "simulated" if self.gpu.driver.simulator else _compiler_version()
        return key_of(f"{self.image.content} {self.gpu.capability} {compiler}")

    @property
    def identity(self) -> Hashable:
        return self.image.content, self.gpu

    def compile(self) -> ObjectCode | Loaded:
        if simulator := self.gpu.driver.simulator:
            return self._load(simulator.image_of(_simulated(self.image, simulator)), b"kernel")
        return ObjectCode(self.image.ptx(self.gpu.capability).encode(), [], [])

    def link(self, entry: ObjectCode) -> Loaded:
        [name] = re.findall(rb"\.entry\s+([\w$]+)", entry.code)
        return self._load(entry.code, name)

    def _load(self, code: bytes, name: bytes) -> Loaded:
        texts = [ctypes.create_string_buffer(text) for text in (code, name)]
        code_at, name_at = map(ctypes.addressof, texts)
        with self.gpu.current():
            module = self.gpu.driver.get(DriverFunction.cuModuleLoadData, code_at)
            return Loaded(self.gpu.driver.get(DriverFunction.cuModuleGetFunction, module, name_at))


@functools.cache
def _compiler_version() -> str:
    return importlib.metadata.version("numba-cuda")


def _simulated(image: Image, simulator: SimulatedDriver) -> SimulatedKernel:
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    function, decode = image.simulation(simulator)

    def prepare(pointers: int, grid: Any, block: Any, shared: int) -> Callable[[], None]:
        addresses = (ctypes.c_int64.from_address(pointers + i * WORD).value for i in range(2**20))

        def read(dtype: Any) -> Any:
            return np.frombuffer(
                ctypes.string_at(next(addresses), np.dtype(dtype).itemsize), dtype
            )[0]

        arguments = decode(read)

        def run() -> None:
            # The simulator polls its threads, so each barrier costs a few of Python's time slices.
            interval = sys.getswitchinterval()
            sys.setswitchinterval(min(interval, 1e-3 / math.prod(block)))
            # On a kernel's thread, a finaliser would wait for the driver that waits for the kernel.
            collects = gc.isenabled()
            gc.disable()
            try:
                FakeCUDAKernel(function, device=False)[grid, block, 0, shared](*arguments())
            finally:
                if collects:
                    gc.enable()
                sys.setswitchinterval(interval)

        return run

    return prepare
