"""Random generators in a trace. Each draw is a task that asks NumPy's own generator."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ...members import Holder
from ..ir import constant
from ..ops.user import PythonCall, Returned
from ..shapes import TensorType
from ..tracing.recorder import graph, recorder, refusal
from ..tracing.storage import Storage
from ..tracing.tensor import Tensor

_HANDLE = TensorType(np.dtype(np.int64), (2,))


def is_generator(item: Any) -> bool:
    module: Any = sys.modules.get("numpy.random")
    kinds = (module.Generator, module.RandomState) if module else ()
    return issubclass(type(item), (random.Random, *kinds))


def global_generators() -> list[Any]:
    """Those behind the functions of `random` and `numpy.random`."""
    modules = map(sys.modules.get, ("random", "numpy.random"))
    return [module.random.__self__ for module in modules if module]


def handle_of(generator: Any) -> np.ndarray:
    """The addresses of the object and, for a Numba kernel, of its C interface."""
    bits = getattr(generator, "bit_generator", None)
    return np.array([id(generator), bits.ctypes.bit_generator.value if bits else 0], np.int64)


def generator_at(handle: np.ndarray) -> Any:
    return ctypes.cast(int(handle[0]), ctypes.py_object).value


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    bits = getattr(generator, "bit_generator", None)
    return bits.state if bits else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


@contextlib.contextmanager
def watching(generators: Iterable[Any], rewinds: bool) -> Iterator[dict[Any, Any]]:
    """Afterwards the dict has the old state of each that has moved. `rewinds` puts those back."""
    before = [(generator, state_of(generator)) for generator in generators]
    moved: dict[Any, Any] = {}
    try:
        yield moved
    finally:
        for generator, state in before:
            if pickle.dumps(state_of(generator)) != pickle.dumps(state):
                moved[generator] = state
                if rewinds:
                    set_state(generator, state)


class TracedGenerator(Holder):
    """A generator that tasks find by `handle`. `owner` keeps it alive, unless the caller does."""

    def __init__(self, handle: Tensor, kind: type, owner: object = None) -> None:
        self.handle, self.kind, self.owner = handle, kind, owner
        self.plain_type = kind

    def held(self) -> Iterable[Any]:
        return ()

    def example(self) -> Any:
        """One for trial runs."""
        return np.random.default_rng(0) if self.kind is np.random.Generator else self.kind(0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        if name in ("bit_generator", "spawn", "get_state", "getstate"):
            raise refusal(f".{name} of a traced generator is not supported; pass what it gives")
        from .python_tasks import draw

        return functools.partial(draw, self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise refusal("a traced generator cannot be copied; pass the copy as an argument")


def is_local(generator: Any) -> bool:
    """Whether the function has made it from constants, and every draw so far was traced once."""
    trace = recorder()
    is_outer = id(generator) in trace.outer or any(generator is g for g in global_generators())
    return not is_outer and id(generator) not in trace.promoted and state_of(generator) is not None


def as_traced(generator: Any) -> TracedGenerator:
    if isinstance(generator, TracedGenerator):
        return generator
    trace = recorder()
    if id(generator) not in trace.promoted:
        home = trace.scopes[trace.home_of(generator)] if is_local(generator) else trace.scopes[0]
        if is_local(generator):
            start = functools.partial(copy.deepcopy, copy.deepcopy(generator))
            with graph().region() as making:
                value = made_by(start, type(generator)).handle.value
            home.nodes += making.nodes
        else:
            value = constant(handle_of(generator))
        handle = Tensor(Storage(value, scope=home), scope=home)
        trace.promoted[id(generator)] = (
            generator,
            TracedGenerator(handle, type(generator), generator),
        )
    return trace.promoted[id(generator)][1]


def made_by(make: Callable[..., Any], kind: type, *seeds: Tensor) -> TracedGenerator:
    """A generator that a task makes anew each time that it runs."""
    latest = threading.local()

    def keep(*given: Any) -> np.ndarray:
        latest.generator = make(*(seed if seed.ndim else seed.item() for seed in given))
        return handle_of(latest.generator)

    op = PythonCall(
        title=f"new {kind.__name__}",
        function=keep,
        arguments=tuple(range(len(seeds))),
        keywords=(),
        updated=(),
        outputs=(_HANDLE,),
        returns=(Returned(_HANDLE.dtype, 1, False, ()),),
    )
    with recorder().call(op.title):
        handle = graph().add(op, *(seed.value for seed in seeds))
    return TracedGenerator(Tensor(Storage(handle)), kind)
