"""CUDA kernels as loadable code: PTX from the cache or numba-cuda, or Python to simulate."""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib.metadata
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...abi import WORD, DriverFunction
from ...jit_kernels.layouts.arguments import ArgumentType
from ...jit_kernels.layouts.host import ObjectCode
from ..native import cache, routines
from .driver import Gpu


@dataclass(frozen=True, eq=False)
class Image:
    """Images of equal `content` are the same code."""

    name: str
    content: str
    shareable: bool

    def ptx(self, capability: tuple[int, int]) -> str:
        raise NotImplementedError

    def simulation(
        self, simulator: Any
    ) -> tuple[Any, Callable[[Callable[..., Any]], Callable[[], Any]]]:
        """The Python kernel, and what decodes its parameters from a reader of each in turn."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class BuiltIn(Image):
    """`make_body(simd, device)` gives a body, whose words are `names` and then `rest` more."""

    make_body: Callable[..., Any]
    names: tuple[str, ...]
    rest: int

    def ptx(self, capability: tuple[int, int]) -> str:
        toolchain = routines.kernel_module("cuda.toolchain")
        return toolchain.built_in(self.make_body, self.names, self.rest, capability)

    def simulation(self, simulator: Any) -> Any:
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

    def simulation(self, simulator: Any) -> Any:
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


_functions: dict[tuple[str, Gpu], int] = {}


def load(images: Sequence[tuple[Image, Gpu]]) -> None:
    with routines.COMPILE_LOCK:
        missing = {
            (image.content, gpu): image
            for image, gpu in images
            if (image.content, gpu) not in _functions
        }
        for (content, gpu), image in zip(
            missing, routines.with_progress([*missing.values()]), strict=True
        ):
            with routines.uninterrupted():
                _functions[content, gpu] = _load(image, gpu)


def function_of(image: Image, gpu: Gpu) -> int:
    if (image.content, gpu) not in _functions:
        load([(image, gpu)])
    return _functions[image.content, gpu]


def _load(image: Image, gpu: Gpu) -> int:
    driver = gpu.driver
    if driver.simulator:
        code, entry = driver.simulator.image_of(_simulated(image, driver.simulator)), b"kernel"
    else:
        code = _cached_ptx(image, gpu.capability)
        [entry] = re.findall(rb"\.entry\s+([\w$]+)", code)
    buffers = [ctypes.create_string_buffer(text) for text in (code, entry)]
    with gpu.current():
        module = driver.get(DriverFunction.cuModuleLoadData, ctypes.addressof(buffers[0]))
        return driver.get(DriverFunction.cuModuleGetFunction, module, ctypes.addressof(buffers[1]))


def _cached_ptx(image: Image, capability: tuple[int, int]) -> bytes:
    key = routines.key_of(
        f"{image.content} {capability} {importlib.metadata.version('numba-cuda')}"
    )
    if entry := cache.read(key):
        return entry.code
    code = image.ptx(capability).encode()
    if image.shareable:
        cache.write(key, ObjectCode(code, [], []))
    return code


def _simulated(image: Image, simulator: Any) -> Any:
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
            try:
                FakeCUDAKernel(function, device=False)[grid, block, 0, shared](*arguments())
            finally:
                sys.setswitchinterval(interval)

        return run

    return prepare
